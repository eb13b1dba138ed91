//! The benchmark's processes. The first starts the others as copies of itself.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use allhands::{Error, ErrorKind, Result, UniqueId};

/// Tells a copy which process it is. The ids are secrets, so they come on its standard input.
const PROCESS_VARIABLE: &str = "ALLHANDS_BENCH_PROCESS";

/// How long the others get to end by themselves. Killing a process whose kernels are running can
/// take down its neighbours under MPS.
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Ids {
    pub(super) crew: UniqueId,
    pub(super) timed: UniqueId,
}

/// This process's index, if another started it.
pub(super) fn inherited_index() -> Option<usize> {
    env::var(PROCESS_VARIABLE).ok()?.parse().ok()
}

impl Ids {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { crew: UniqueId::loopback()?, timed: UniqueId::loopback()? })
    }

    pub(super) fn inherit() -> Result<Self> {
        let read = || {
            let mut bytes = [0; UniqueId::BYTES];
            io::stdin()
                .read_exact(&mut bytes)
                .map_err(|error| Error::system("read a unique id", error))?;
            UniqueId::from_bytes(&bytes)
        };
        Ok(Self { crew: read()?, timed: read()? })
    }
}

/// Processes 1 and up. None outlives this.
#[derive(Default)]
pub(super) struct Others(Vec<Child>);

impl Others {
    pub(super) fn start(processes: usize, ids: &Ids) -> Result<Self> {
        let mut others = Self::default();
        for index in 1..processes {
            let mut start = || {
                let mut command = Command::new(env::current_exe()?);
                command
                    .args(env::args_os().skip(1))
                    .env(PROCESS_VARIABLE, index.to_string())
                    .stdin(Stdio::piped());
                let mut child = command.spawn()?;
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
