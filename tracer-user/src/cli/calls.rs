//! `stalltrace calls`.

use super::console::{say, to_stdout};
use super::record::{self, Checkpoints, Files, POLL, TargetArgs};
use super::units;
use crate::budget::DEFAULT_BUDGET;
use crate::capture::{Aspect, BlindSpot, CallEvent, CallReport, CallTree};
use crate::collect::{CallOptions, Options};
use crate::recorder::Recording;
use crate::render;
use anyhow::Result;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::RecvTimeoutError;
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
    /// Also write a capture, whose timeline shows the calls, and a report, as `record -o` does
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
    let mut files = args.output.as_deref().map(Files::create).transpose()?;
    let steps =
        std::env::var_os("STALLTRACE_CALL_STEPS").and_then(|path| File::create_new(path).ok());
    let slower_than_ns =
        args.slower_than.unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX);
    let plain = Options {
        duration: args.duration,
        budget: (!args.exact).then(|| args.budget.unwrap_or(DEFAULT_BUDGET)),
        timeline: files.is_some(),
        follow_children: !args.no_children,
        follow_peers: false,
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
    let mut checkpoints = Checkpoints::new(args.duration);
    let mut tend = |recording: &mut Recording| {
        files.iter_mut().for_each(|files| checkpoints.tend(recording, files))
    };
    let printed = print(&mut recording, steps, &mut tend);
    // The terminal may have gone at a logout, and the capture is still wanted.
    while printed.is_err() && args.output.is_some() && !recording.wait_until_over(POLL) {
        recording.call_reports.try_iter().for_each(drop);
        tend(&mut recording);
    }
    let capture = recording.finish()?;
    let saved = files.as_mut().map(|files| files.save(&capture));
    record::print_log(&recording);
    let printed = match printed {
        Err(error) if files.is_some() => {
            say(format_args!("warning: {error:#}"));
            None
        }
        printed => Some(printed?),
    };
    if let Some(printed) = printed.filter(|printed| printed.calls == 0) {
        let which = args
            .slower_than
            .map(|least| format!(" that took {least:?} or longer"))
            .unwrap_or_default();
        let is_unarmed =
            |spot: &&BlindSpot| spot.aspect == Aspect::Allocations && spot.processes.is_empty();
        match (capture.blind_spots.iter().find(is_unarmed), printed.doubt()) {
            (Some(spot), _) => {
                say(format_args!("Whether there was a call{which} is not known: {}.", spot.why))
            }
            (None, Some(why)) => {
                say(format_args!("Whether there was a call{which} is not known, since {why}."))
            }
            (None, None) => say(format_args!("No call of those functions{which} was seen.")),
        }
    }
    if let Some((files, saved)) = files.zip(saved) {
        if saved.capture.is_ok() {
            checkpoints.warn();
        }
        files.announce(saved)?;
    }
    record::end_with_command(&mut recording)
}

#[derive(Default)]
struct Printed {
    calls: u64,
    gaps: u64,
    was_interrupted: bool,
    disarmed: Vec<String>,
}

impl Printed {
    fn count(&mut self, tree: &CallTree) {
        match tree.lines.iter().all(|line| line.event == CallEvent::Gap) {
            true => self.gaps += 1,
            false => self.calls += 1,
        }
    }

    /// Why a call may have gone unseen.
    fn doubt(&self) -> Option<String> {
        let names = self.disarmed.join(", ");
        let names = render::printable(&names);
        match self.disarmed.is_empty() {
            true if self.was_interrupted => Some("the tracer was stopped or starved".to_owned()),
            true => (self.gaps > 0).then(|| "events were lost".to_owned()),
            false => Some(format!("{names} was disarmed. Raise --budget, or use --exact")),
        }
    }
}

/// Prints reports until the recording is over, or the reader has left. It calls `meanwhile` between them.
fn print(
    recording: &mut Recording,
    mut steps: Option<File>,
    mut meanwhile: impl FnMut(&mut Recording),
) -> Result<Printed> {
    let mut printed = Printed::default();
    to_stdout(|out| {
        loop {
            let reports = &recording.call_reports;
            let first = match reports.recv_timeout(POLL) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                first => first.ok(),
            };
            for report in first.into_iter().chain(reports.try_iter()) {
                print_one(report, &mut printed, &mut steps, out)?;
            }
            out.flush()?;
            meanwhile(recording);
        }
    })?;
    Ok(printed)
}

fn print_one(
    report: CallReport,
    printed: &mut Printed,
    steps: &mut Option<File>,
    out: &mut dyn Write,
) -> io::Result<()> {
    match report {
        CallReport::Tree(tree) => {
            printed.count(&tree);
            render::calls::write(&tree, out)
        }
        CallReport::Step(line) => steps.iter_mut().try_for_each(|file| writeln!(file, "{line}")),
        CallReport::Disarmed(names) => {
            let note = "broke the budget, and was disarmed. Raise --budget to see it";
            writeln!(out, "Note: {} {note}\n", render::printable(&names))?;
            printed.disarmed.push(names);
            Ok(())
        }
        CallReport::Interrupted => {
            printed.was_interrupted = true;
            writeln!(
                out,
                "Note: the tracer was stopped or starved, and missed any calls meanwhile\n"
            )
        }
        CallReport::Note(note) => writeln!(out, "Note: {}\n", render::printable(&note)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::CallLine;

    #[test]
    fn a_gap_is_no_call_and_no_all_clear() {
        let mut printed = Printed::default();
        assert_eq!(printed.doubt(), None);
        printed.count(&CallTree {
            pid: 1,
            tid: 1,
            thread_name: String::new(),
            session: None,
            statement: None,
            lines: vec![CallLine { at_ns: 0, depth: 0, event: CallEvent::Gap }],
        });
        assert_eq!((printed.calls, printed.doubt().unwrap()), (0, "events were lost".into()));
    }
}
