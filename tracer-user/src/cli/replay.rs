//! `stalltrace replay`, a hidden command for tests and bug reports.

use super::format::emit;
use super::report::create_output;
use crate::{capture, recorder};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// The file that STALLTRACE_JOURNAL named
    journal: PathBuf,
    /// Write the capture here
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let output = create_output(Some(&args.output), [&args.journal])?;
    let capture = recorder::replay(&args.journal)?;
    emit(output.as_ref(), |out| capture::write(&capture, out))?;
    Ok(ExitCode::SUCCESS)
}
