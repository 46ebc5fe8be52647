//! Commands, messages and exit status.

mod calls;
mod check;
mod console;
mod diff;
mod filter;
mod format;
mod hints;
mod manual;
mod moment;
mod names;
mod record;
mod replay;
mod report;
mod top;
pub mod units;
mod watch;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use console::{Usage, say, to_stdout};

const EXAMPLES: &str = "\
Examples:
  sudo stalltrace -p 812 -d 10        Record a running process for 10 s
  sudo stalltrace -- ./server         Start a command and record it
  sudo stalltrace watch -p 812 --dir stalls
  stalltrace report db.stall --view lock-wait
  stalltrace diff before.stall after.stall

With a flag in place of a command, stalltrace means `stalltrace record`.
Exit status: 0 done, 1 failed, 2 wrong usage, 3 `diff --fail-over` exceeded.";

/// Find allocator stalls and lock waits in a running process, with eBPF
#[derive(Parser)]
#[command(name = "stalltrace", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace processes, then write a capture and an HTML report, and print a summary
    Record(record::Args),
    /// Show a capture as a summary, a flame graph or data for other tools
    Report(report::Args),
    /// Show what changed between two captures
    Diff(diff::Args),
    /// Show the calls of chosen functions as timed trees, with their allocations and waits
    Calls(calls::Args),
    /// Keep tracing at a low cost, and save a capture of each stall
    Watch(watch::Args),
    /// Show allocation sites, locks and slow paths live
    Top(top::Args),
    /// Say what can be traced on this kernel and in a process, and how to mend what cannot
    Check(check::Args),
    /// Print the completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print the manual page, as roff
    Man,
    #[command(name = crate::probes::watchdog::COMMAND, hide = true)]
    Watchdog,
    /// Make the capture of a recording again, from its journal
    #[command(hide = true)]
    Replay(replay::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Record(args) => record::run(args),
            Self::Calls(args) => calls::run(args),
            Self::Watch(args) => watch::run(args),
            Self::Top(args) => top::run(args),
            Self::Check(args) => check::run(args),
            Self::Watchdog => Ok(crate::probes::watchdog::serve().map(|()| ExitCode::SUCCESS)?),
            Self::Replay(args) => replay::run(args),
            Self::Report(args) => report::run(args),
            Self::Diff(args) => diff::run(args),
            Self::Completions(args) => manual::completions(args, Cli::command()),
            Self::Man => manual::man(Cli::command()),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let cli = match Cli::try_parse_from(with_default_command(std::env::args_os().collect())) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let typed: Vec<_> = std::env::args_os()
                .skip(1)
                .map(|word| word.to_string_lossy().into_owned())
                .collect();
            if let Some(meant) = hints::meant(&typed).filter(|_| error.use_stderr()) {
                say(format_args!("\nDid you mean: stalltrace {meant}"));
            }
            return ExitCode::from(if error.use_stderr() { 2 } else { 0 });
        }
    };
    cli.command.run().unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
    })
}

/// Makes `stalltrace -p PID` mean `stalltrace record -p PID`.
fn with_default_command(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let is_record_flag = |first: &OsString| {
        first.as_encoded_bytes().starts_with(b"-")
            && !["-h", "--help", "-V", "--version"].iter().any(|own| first == own)
    };
    if arguments.get(1).is_some_and(is_record_flag) {
        arguments.insert(1, "record".into());
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_tree_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_leading_flag_means_record() {
        for (typed, meant) in [
            ("st -p 1", "st record -p 1"),
            ("st -- ls -l", "st record -- ls -l"),
            ("st --help", "st --help"),
            ("st -V", "st -V"),
            ("st report -o x", "st report -o x"),
            ("st", "st"),
        ] {
            let words = |line: &str| line.split(' ').map(OsString::from).collect::<Vec<_>>();
            assert_eq!(with_default_command(words(typed)), words(meant));
        }
    }
}
