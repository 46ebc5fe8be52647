//! `stalltrace record`.

mod checkpoints;
mod files;
mod paths;
mod progress;
mod target;

pub use checkpoints::{Checkpoints, POLL};
pub use files::Files;
pub use paths::default_path;
pub use target::{Pids, TargetArgs, pids};

use super::console::{Usage, say, to_stdout};
use super::{names, units};
use crate::budget::DEFAULT_BUDGET;
use crate::collect::{Kinds, Options};
use crate::probes::kernel;
use crate::process::Selector;
use crate::recorder::{Recording, Started};
use crate::render;
use anyhow::Result;
use progress::ProgressLine;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// Allocations, slow paths and page faults
    #[value(aliases = ["allocs", "allocation", "allocations"])]
    Alloc,
    /// Blocked time, locks and the run queue
    #[value(alias = "waits")]
    Wait,
    /// CPU samples
    Cpu,
}

/// What one `--only` gives. Without a name of its own, clap would take it for that flag's values.
type KindList = Vec<Kind>;

#[derive(clap::Args)]
pub struct Args {
    /// Stop after this long, such as 30, 500ms or 1.5m [default: at Ctrl-C or the target's end]
    #[arg(short, long, value_parser = units::duration)]
    duration: Option<Duration>,
    /// Write the capture here, and the HTML report beside it. A name such as r.json or r.html
    /// is that report, with the capture beside it [default: NAME-DATE-TIME.stall]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Record only these kinds of event
    #[arg(long, value_name = "KINDS", value_parser = names::list::<Kind>())]
    only: Vec<KindList>,
    /// Aim to slow the target and other processes by no more than this, and estimate what does not fit [default: 2%]
    #[arg(long, value_name = "PERCENT", value_parser = budget, conflicts_with = "exact")]
    budget: Option<f64>,
    /// Record every event, whatever that costs. Without --no-children, this also slows the
    /// allocations of other processes that use the same libc
    #[arg(long)]
    exact: bool,
    /// Pair each allocation with its release, for the views temporary and live-bytes
    #[arg(long)]
    lifetimes: bool,
    /// Keep single waits and slow paths, for `report --format timeline`
    #[arg(long)]
    timeline: bool,
    /// Leave out the target's child processes
    #[arg(long)]
    no_children: bool,
    #[command(flatten)]
    shared: SharedArgs,
    /// Print the rare failures of the kernel programs
    #[arg(long)]
    verbose: bool,
    /// Use no knowledge of particular programs
    #[arg(long, hide = true)]
    without_tables: bool,
    #[command(flatten)]
    target: TargetArgs,
}

/// The flags that `watch` has too.
#[derive(clap::Args)]
pub struct SharedArgs {
    /// Read no statements or sessions from a database's memory
    #[arg(long)]
    no_statements: bool,
    /// Keep to the target, and do not record the processes that it waits for
    #[arg(long)]
    no_follow: bool,
    /// Look for debug files here too
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,
    /// Trace even on a kernel version whose BPF can deadlock the host
    #[arg(long)]
    allow_risky_kernel: bool,
}

impl SharedArgs {
    pub fn options(&self, selector: Selector) -> Options {
        Options {
            statements: !self.no_statements,
            follow_peers: !self.no_follow,
            debug_dirs: self.debug_dir.clone(),
            allow_risky_kernel: self.allow_risky_kernel,
            ..Options::new(selector)
        }
    }
}

pub fn budget(text: &str) -> Result<f64, String> {
    let share = Some(units::percent(text)?).filter(|share| (0.001..=1.0).contains(share));
    share.ok_or_else(|| "give a budget from 0.1% to 100%, or --exact for none".to_owned())
}

impl Args {
    fn options(&self) -> Result<Options> {
        let has = |kind| self.only.is_empty() || self.only.iter().any(|list| list.contains(&kind));
        if self.lifetimes && !has(Kind::Alloc) {
            return Err(
                Usage("--lifetimes needs allocations: add alloc to --only".to_owned()).into()
            );
        }
        Ok(Options {
            duration: self.duration,
            kinds: Kinds { alloc: has(Kind::Alloc), wait: has(Kind::Wait), cpu: has(Kind::Cpu) },
            budget: (!self.exact).then(|| self.budget.unwrap_or(DEFAULT_BUDGET)),
            lifetimes: self.lifetimes,
            timeline: self.timeline,
            follow_children: !self.no_children,
            verbose: self.verbose,
            without_tables: self.without_tables,
            ..self.shared.options(self.target.selector())
        })
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut options = args.options()?;
    let pids = options.selector.resolve()?;
    kernel::check_privilege()?;
    let mut files =
        Files::create(&args.output.unwrap_or_else(|| default_path(&options.selector, &pids)))?;
    options.timeline |= files.needs_timeline();
    let mut recording = Recording::start(options.clone(), |started| announce(&options, started))?;

    // A launched command has the terminal.
    let progress = ProgressLine::new(!matches!(options.selector, Selector::Command(_)));
    let mut checkpoints = Checkpoints::new(options.duration);
    while !recording.wait_until_over(POLL) {
        print_log(&recording);
        progress.show(&recording.progress(), options.duration);
        checkpoints.tend(&mut recording, &mut files);
    }
    let capture = recording.finish()?;
    // The files come first, since a terminal can block us.
    let saved = files.save(&capture);
    progress.close();
    print_log(&recording);
    if saved.capture.is_ok() {
        checkpoints.warn();
    }
    let file = files.file().filter(|_| saved.capture.is_ok());
    if !files.uses_stdout()
        && let Err(error) = to_stdout(|out| render::summary(&capture, file.as_deref(), out))
    {
        say(format_args!("warning: {error:#}"));
    }
    files.announce(saved)?;
    end_with_command(&mut recording)
}

pub fn print_log(recording: &Recording) {
    recording.log.try_iter().for_each(|message| say(format_args!("kernel: {message}")));
}

/// A launched command's exit status becomes ours, unless the recorder has failed.
pub fn end_with_command(recording: &mut Recording) -> Result<ExitCode> {
    if let Some(pid) = recording.running_command() {
        say(format_args!("Waiting for the command (pid {pid}), which is no longer traced."));
    }
    let status = recording.wait_for_command()?;
    recording.outcome()?;
    Ok(status.map_or(ExitCode::SUCCESS, ExitCode::from))
}

pub fn announce(options: &Options, started: &Started) {
    started.warnings.iter().for_each(|warning| say(format_args!("warning: {warning}")));
    let what = match (&options.selector, started.processes.first()) {
        (Selector::Command(words), _) => words[0].to_string_lossy().into_owned(),
        (Selector::All, _) | (_, None) => format!("all {} processes", started.processes.len()),
        (_, Some((pid, name))) => match started.processes.len() {
            1 => format!("{name} (pid {pid})"),
            count => format!("{name} (pid {pid}) and {} more", count - 1),
        },
    };
    let until =
        options.duration.map_or("until Ctrl-C or its end".to_owned(), |d| format!("for {d:?}"));
    let cost = options.budget.map_or("every event".to_owned(), |b| {
        format!("within {}% overhead", (b * 1e6).round() / 1e4)
    });
    say(format_args!("Tracing {what} {until}, {cost}."));
}
