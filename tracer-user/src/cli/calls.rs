//! `stalltrace calls`.

use super::console::{say, to_stdout};
use super::record::{self, Files, TargetArgs};
use super::units;
use crate::budget::DEFAULT_BUDGET;
use crate::capture::{Aspect, BlindSpot, CallReport};
use crate::collect::{CallOptions, Options};
use crate::recorder::Recording;
use crate::render;
use anyhow::Result;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::Receiver;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    /// Trace the functions that match, such as flush, db::Pool::get or 'Exec*'
    #[arg(short, long, value_name = "PATTERN", required = true, num_args = 1..)]
    function: Vec<String>,
    /// Show only the outermost calls that took this long
    #[arg(long, value_name = "DURATION", value_parser = units::offset)]
    slower_than: Option<Duration>,
    /// Stop after this long [default: at Ctrl-C or the target's end]
    #[arg(short, long, value_parser = units::duration)]
    duration: Option<Duration>,
    /// Also write a capture, whose timeline shows the calls
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Disarm a function that slows the target by more than this [default: 2%]
    #[arg(long, value_name = "PERCENT", value_parser = record::budget, conflicts_with = "exact")]
    budget: Option<f64>,
    /// Disarm nothing, whatever that costs
    #[arg(long)]
    exact: bool,
    /// Leave out the target's child processes
    #[arg(long)]
    no_children: bool,
    /// Read no statements or sessions from a database's memory
    #[arg(long)]
    no_statements: bool,
    /// Print the rare failures of the kernel programs
    #[arg(long)]
    verbose: bool,
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let files = args.output.as_deref().map(Files::create).transpose()?;
    let steps =
        std::env::var_os("STALLTRACE_CALL_STEPS").and_then(|path| File::create_new(path).ok());
    let slower_than_ns =
        args.slower_than.unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX);
    let plain = Options {
        duration: args.duration,
        budget: (!args.exact).then(|| args.budget.unwrap_or(DEFAULT_BUDGET)),
        timeline: files.is_some(),
        follow_children: !args.no_children,
        statements: !args.no_statements,
        verbose: args.verbose,
        ..Options::new(args.target.selector())
    };
    let calls = Some(CallOptions {
        patterns: args.function,
        slower_than_ns,
        report_steps: steps.is_some(),
    });
    let options = Options { calls, ..plain.clone() };
    let mut recording = Recording::start(options, |started| record::announce(&plain, started))?;
    let printed = print(&recording.call_reports, steps);
    let capture = recording.finish()?;
    record::print_log(&recording);
    if let Printed { trees: 0, disarmed } = printed? {
        let which = args
            .slower_than
            .map(|least| format!(" that took {least:?} or longer"))
            .unwrap_or_default();
        let is_unarmed =
            |spot: &&BlindSpot| spot.aspect == Aspect::Allocations && spot.processes.is_empty();
        match (disarmed.is_empty(), capture.blind_spots.iter().find(is_unarmed)) {
            (_, Some(spot)) => {
                say(format_args!("Whether there was a call{which} is not known: {}.", spot.why))
            }
            (true, _) => say(format_args!("No call of those functions{which} was seen.")),
            (false, _) => say(format_args!(
                "Whether there was a call{which} is not known, since {} was disarmed. Raise --budget, or use --exact.",
                render::printable(&disarmed.join(", "))
            )),
        }
    }
    if let Some(files) = files {
        files.announce(files.save(&capture))?;
    }
    record::end_with_command(&mut recording)
}

#[derive(Default)]
struct Printed {
    trees: u64,
    disarmed: Vec<String>,
}

/// Prints reports until the recording is over, or the reader has left.
fn print(reports: &Receiver<CallReport>, mut steps: Option<File>) -> Result<Printed> {
    let mut printed = Printed::default();
    to_stdout(|out| {
        while let Ok(first) = reports.recv() {
            for report in std::iter::once(first).chain(reports.try_iter()) {
                match report {
                    CallReport::Tree(tree) => {
                        printed.trees += 1;
                        render::calls::write(&tree, out)?;
                    }
                    CallReport::Step(line) => {
                        steps.iter_mut().try_for_each(|file| writeln!(file, "{line}"))?
                    }
                    CallReport::Disarmed(names) => {
                        let note = "broke the budget, and was disarmed. Raise --budget to see it";
                        writeln!(out, "Note: {} {note}\n", render::printable(&names))?;
                        printed.disarmed.push(names);
                    }
                    CallReport::Note(note) => {
                        writeln!(out, "Note: {}\n", render::printable(&note))?
                    }
                }
            }
            out.flush()?;
        }
        Ok(())
    })?;
    Ok(printed)
}
