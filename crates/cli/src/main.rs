//! The `allhands` command.

use std::env;
use std::process::ExitCode;

use allhands_cli::Program;

fn main() -> ExitCode {
    Program::current().main(env::args_os().skip(1).collect()).into()
}
