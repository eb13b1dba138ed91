//! `allhands bench`.

mod crew;
mod data;
mod launch;
mod machine;
mod memory;
mod operation;
mod options;
mod rank;
mod report;
mod table;
mod trial;

use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use allhands::{Error, ErrorKind, Result};
use launch::{Ids, Others};
use machine::Machine;
pub(crate) use options::Options;
use report::Report;

const POLL: Duration = Duration::from_millis(200);

enum News {
    Progress,
    Ended(usize, Result<Report>),
}

pub(crate) fn run(options: Options) -> Result<ExitCode> {
    options.validate()?;
    // Ranks that share a GPU wait for each other, so their streams must not share a hardware queue.
    const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if options.ranks_per_process() > 1 && env::var_os(QUEUES).is_none() {
        // Under MPS all processes draw on one supply of queues.
        let queues = (2 * options.ranks_per_process() + 2).min(32);
        // SAFETY: no other thread has been started.
        unsafe { env::set_var(QUEUES, queues.to_string()) };
    }
    let machine = Machine::find(&options)?;
    if let Some(process) = launch::inherited_index() {
        return match run_ranks(&options, machine, Ids::inherit()?, process, &mut Others::default())
        {
            Ok(_) => Ok(ExitCode::SUCCESS),
            // These reach every rank, and the first process prints them.
            Err(error) if error.rank().is_some() => Ok(ExitCode::FAILURE),
            Err(error) => Err(error),
        };
    }

    machine.check_memory(&options)?;
    let file = options.output_file.as_deref().map(report::create_fresh).transpose()?;
    let ids = Ids::new()?;
    let mut others = Others::start(options.procs, &ids)?;
    let report = run_ranks(&options, machine, ids, 0, &mut others)?;
    while !others.have_ended()? {
        thread::sleep(POLL / 20);
    }
    let json = format!("{:#}\n", report.to_json(&options));
    file.map_or(Ok(()), |file| report::write(file, &json))?;
    if options.json {
        report::write(io::stdout(), &json)?;
    }
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs this process's ranks on a thread each, and returns the first one's report.
fn run_ranks(
    options: &Options,
    machine: Machine,
    ids: Ids,
    process: usize,
    others: &mut Others,
) -> Result<Report> {
    let (sender, news) = mpsc::channel();
    let (shared, first) =
        (Arc::new((options.clone(), machine, ids)), process * options.ranks_per_process());
    for rank in first..first + options.ranks_per_process() {
        let (shared, sender) = (Arc::clone(&shared), sender.clone());
        let work = move || {
            let (options, machine, ids) = &*shared;
            // Waking the supervisor takes a core from a rank, so it is done only when needed.
            let on_progress = || _ = options.timeout > 0 && sender.send(News::Progress).is_ok();
            let _ =
                sender.send(News::Ended(rank, rank::run(options, machine, ids, rank, on_progress)));
        };
        thread::Builder::new()
            .spawn(work)
            .map_err(|error| Error::system("start a rank's thread", error))?;
    }
    drop(sender);

    let (mut report, mut last_progress, mut casualty) = (None, Instant::now(), None);
    loop {
        match news.recv_timeout(POLL) {
            Ok(News::Progress) => last_progress = Instant::now(),
            Ok(News::Ended(rank, outcome)) => {
                report = (rank == first).then_some(outcome?).or(report)
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => {
                return report.ok_or_else(|| Error::internal("a rank panicked"));
            }
            // A process's end is noted, and reported only if no rank can say more by the next poll.
            Err(mpsc::RecvTimeoutError::Timeout) => {
                std::mem::replace(&mut casualty, others.have_ended().err()).map_or(Ok(()), Err)?
            }
        }
        if options.timeout > 0 && last_progress.elapsed().as_secs() >= options.timeout {
            return Err(Error::new(
                ErrorKind::Remote,
                format!("no row was finished in the {} s that -T allows", options.timeout),
            ));
        }
    }
}
