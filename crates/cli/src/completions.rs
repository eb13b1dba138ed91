//! `allhands completions`.

use std::process::ExitCode;

use allhands::Result;
use clap_complete::Shell;

use crate::{NAME, output};

/// Print a shell's script for completing this command
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(allhands completions bash)
  allhands completions zsh > \"${fpath[1]}/_allhands\"
  allhands completions fish > ~/.config/fish/completions/allhands.fish")]
pub(crate) struct Options {
    /// The shell
    shell: Shell,
}

pub(crate) fn run(options: &Options, mut command: clap::Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, NAME, &mut script);
    output::print(String::from_utf8_lossy(&script)).map(|()| ExitCode::SUCCESS)
}
