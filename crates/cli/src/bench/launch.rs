//! The benchmark's processes. A launcher starts them, or the first starts copies of itself.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use allhands::{Error, ErrorKind, Launcher, Result, UniqueId};

use crate::Program;

/// Tells a copy which process it is. The ids are secrets, so they come on its standard input.
const PROCESS_VARIABLE: &str = "ALLHANDS_BENCH_PROCESS";

/// How long the others get to end by themselves. Killing a process whose kernels are running can
/// take down its neighbours under MPS.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
pub(super) struct Ids {
    pub(super) crew: UniqueId,
    pub(super) timed: UniqueId,
}

/// The processes, as far as the rest of the benchmark needs to know them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Team {
    pub(super) launcher: Option<&'static str>,
    pub(super) size: usize,
    /// Those that are known to be on this machine.
    pub(super) local_size: usize,
    /// This process's.
    pub(super) index: usize,
}

/// What started this process.
pub(super) enum Origin {
    User,
    FirstProcess,
    Launcher(Launcher),
}

impl Origin {
    /// With `--procs`, a launcher's variables are ignored.
    pub(super) fn find(procs: Option<usize>) -> Result<(Self, Team)> {
        let size = procs.unwrap_or(1);
        let local = Team { launcher: None, size, local_size: size, index: 0 };
        if let Some(index) = env::var(PROCESS_VARIABLE).ok().and_then(|text| text.parse().ok()) {
            return Ok((Self::FirstProcess, Team { index, ..local }));
        }
        let launcher = if procs.is_none() { Launcher::detect()? } else { None };
        Ok(launcher.map_or((Self::User, local), |launcher| {
            let team = Team {
                launcher: Some(launcher.name()),
                size: launcher.size(),
                local_size: launcher.local_size(),
                index: launcher.rank(),
            };
            (Self::Launcher(launcher), team)
        }))
    }

    pub(super) fn ids(&mut self) -> Result<Ids> {
        let mut next = || match self {
            Self::User => UniqueId::loopback(),
            Self::Launcher(launcher) => launcher.share_id(),
            Self::FirstProcess => {
                let mut bytes = [0; UniqueId::BYTES];
                let read = io::stdin().read_exact(&mut bytes);
                read.map_err(|error| Error::system("read a unique id", error))?;
                UniqueId::from_bytes(&bytes)
            }
        };
        Ok(Ids { crew: next()?, timed: next()? })
    }
}

/// Processes 1 and up, where this one started them. None outlives this.
#[derive(Default)]
pub(super) struct Others(Vec<Child>);

impl Others {
    pub(super) fn start(
        processes: usize,
        ids: &Ids,
        program: &Program,
        arguments: &[OsString],
    ) -> Result<Self> {
        let mut others = Self::default();
        for index in 1..processes {
            let mut start = || {
                let mut command = Command::new(&program.executable);
                command.args(&program.leading_arguments).args(arguments);
                let mut child = command
                    .env(PROCESS_VARIABLE, index.to_string())
                    .stdin(Stdio::piped())
                    .spawn()?;
                let mut input = child.stdin.take().expect("it is piped");
                others.0.push(child);
                input.write_all(&[ids.crew.to_bytes(), ids.timed.to_bytes()].concat())
            };
            start().map_err(|error| Error::system(format_args!("start process {index}"), error))?;
        }
        Ok(others)
    }

    /// Whether all have ended well. Fails if one has ended badly.
    pub(super) fn have_ended(&mut self) -> Result<bool> {
        let mut all = true;
        for (index, child) in (1..).zip(&mut self.0) {
            match child.try_wait().map_err(|error| Error::system("wait for a process", error))? {
                Some(status) if !status.success() => {
                    return Err(Error::new(
                        ErrorKind::Remote,
                        format!("process {index} ended with {status}"),
                    ));
                }
                status => all &= status.is_some(),
            }
        }
        Ok(all)
    }
}

impl Drop for Others {
    fn drop(&mut self) {
        let start = Instant::now();
        for child in &mut self.0 {
            while matches!(child.try_wait(), Ok(None)) && start.elapsed() < GRACE {
                thread::sleep(Duration::from_millis(10));
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
