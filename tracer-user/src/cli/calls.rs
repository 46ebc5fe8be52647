//! `stalltrace calls`.

use super::console::{say, to_stdout};
use super::record::{self, Files, TargetArgs};
use super::units;
use crate::recorder::{CallOptions, CallReport, DEFAULT_BUDGET, Options, Recording};
use crate::render;
use anyhow::Result;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Duration;

/// How many trees may wait for a slow reader.
const QUEUED_TREES: usize = 20_000;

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
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let files = args.output.as_deref().map(Files::create).transpose()?;
    let (reports, to_print) = sync_channel(QUEUED_TREES);
    let slower_than_ns =
        args.slower_than.unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX);
    let plain = Options {
        duration: args.duration,
        budget: (!args.exact).then(|| args.budget.unwrap_or(DEFAULT_BUDGET)),
        timeline: files.is_some(),
        follow_children: !args.no_children,
        ..Options::new(args.target.selector())
    };
    let calls = Some(CallOptions { patterns: args.function, slower_than_ns, reports });
    let options = Options { calls, ..plain.clone() };
    let mut recording = Recording::start(options, |started| record::announce(&plain, started))?;
    let printed = print(&to_print);
    let capture = recording.finish()?;
    if printed? == 0 {
        let which = args
            .slower_than
            .map(|least| format!(" that took {least:?} or longer"))
            .unwrap_or_default();
        say(format_args!("No call of those functions{which} was seen."));
    }
    if let Some(files) = files {
        files.announce(files.save(&capture))?;
    }
    record::end_with_command(&mut recording)
}

/// Prints reports until the recording is over, or the reader has left. Gives the count of trees.
fn print(reports: &Receiver<CallReport>) -> Result<u64> {
    let mut trees = 0;
    to_stdout(|out| {
        while let Ok(first) = reports.recv() {
            for report in std::iter::once(first).chain(reports.try_iter()) {
                match report {
                    CallReport::Tree(tree) => {
                        trees += 1;
                        render::calls::write(&tree, out)?;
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
    Ok(trees)
}
