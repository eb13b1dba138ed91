//! The `allhands` command.

mod bench;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

/// Collective communication for GPUs and CPUs
#[derive(Parser)]
#[command(name = "allhands", version)]
enum Command {
    /// Time a collective and check its results, with the flags and the table of nccl-tests
    #[command(after_help = "Example:\n  allhands bench all_reduce -b 8 -e 128m -f 2 -g 4")]
    Bench(bench::Options),
}

const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Bench(options)) => bench::run(options),
        Err(error)
            if !error.use_stderr()
                || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            error.exit()
        }
        Err(error) => {
            let text = error.to_string();
            let reason = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error:");
            eprintln!(
                "allhands: {} (see --help)",
                reason.split_whitespace().collect::<Vec<_>>().join(" ")
            );
            return ExitCode::from(BAD_USAGE);
        }
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("allhands: {error}");
        let is_usage = error.kind() == allhands::ErrorKind::InvalidArgument;
        if is_usage { ExitCode::from(BAD_USAGE) } else { ExitCode::FAILURE }
    })
}
