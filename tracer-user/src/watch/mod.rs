//! `stalltrace watch`: a recording without end, which saves each stall. `docs/watch.md` has the rules.

mod delays;
mod directory;
mod exits;
mod history;
mod judge;
mod manifest;
mod metrics;
mod profiles;
mod reporter;
mod saved_causes;
mod server;
mod snapshot;
mod stacks;
#[cfg(test)]
mod tests;

use crate::collect::Options;
use crate::process::{Selector, procfs};
use crate::recorder::{self, Signals, Started};
use crate::sys;
use anyhow::Result;
use directory::Directory;
use history::History;
use metrics::Metrics;
use profiles::Profiles;
use reporter::Reporter;
use server::Order;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::Receiver;

/// The time between two checks of the latest seconds: as a rule, and while a new kind of stall is under way.
const CHECK_GAPS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(2)];
/// Checks are spaced to take no more than this share of the budget, up to the longest gap.
const SHARE_FOR_CHECKS: f64 = 0.25;
const LONGEST_CHECK_GAP: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);
/// Even a recording whose tables are full lasts this long, since a start has its cost.
const SHORTEST_RECORDING: Duration = Duration::from_secs(120);
/// A recording's tables grow for as long as it lasts, so it lasts only this long for each 5 minutes that
/// are kept.
const USUAL_RECORDING: Duration = Duration::from_secs(240);
/// After a start that failed.
const RETRY: Duration = Duration::from_secs(5);

pub struct Settings {
    pub options: Options,
    pub directory: PathBuf,
    pub most_bytes: u64,
    pub listen: Option<SocketAddr>,
    /// No recording lasts longer.
    pub renew_after: Duration,
}

/// Where the watch prints its lines.
pub struct Console {
    pub announce: fn(&Options, &Started),
    /// One for each episode and each save.
    pub tell: fn(&str),
    pub warn: fn(&str),
}

impl Console {
    fn warn_of(&self, error: &anyhow::Error) {
        (self.warn)(&format!("warning: {error:#}"));
    }
}

/// What wakes the watch, besides the time.
struct Inputs {
    ends: Signals,
    save: Signal,
    orders: Option<Receiver<Order>>,
}

enum Input {
    Time,
    End(i32),
    Save,
    Order(Order),
}

impl Inputs {
    async fn next(&mut self, within: Duration) -> Input {
        tokio::select! {
            biased;
            signal = self.ends.next() => Input::End(signal),
            _ = self.save.recv() => Input::Save,
            Some(order) = async { self.orders.as_mut()?.recv().await } => Input::Order(order),
            () = tokio::time::sleep(within) => Input::Time,
        }
    }
}

/// Why a recording is left.
enum Outcome {
    Stopped(i32),
    TargetEnded,
}

struct Watch<'a> {
    settings: &'a Settings,
    origin: Instant,
    /// When a recording last failed to start beside another, as for want of memory.
    refused: Option<Instant>,
    inputs: Inputs,
    reporter: Reporter<'a>,
    profiles: Profiles,
}

/// How long each recording of a watch lasts.
pub fn renewal_period(keep: Duration) -> Duration {
    USUAL_RECORDING.mul_f64((keep.as_secs_f64() / 300.0).max(1.0))
}

/// Whether a recording of this age is to give way to a new one.
pub fn is_due_for_renewal(age: Duration, is_crowded: bool, renew_after: Duration) -> bool {
    age >= if is_crowded { SHORTEST_RECORDING.min(renew_after) } else { renew_after }
}

/// Gives the exit status of a launched command that ended by itself.
pub fn run(settings: &Settings, console: &Console) -> Result<Option<u8>> {
    let Settings { options, .. } = settings;
    let (directory, metrics) =
        (Directory::open(&settings.directory, settings.most_bytes)?, Metrics::new()?);
    let listen = |address| {
        server::start(address, metrics.registry.clone(), options.keep.unwrap_or_default())
    };
    let (address, orders) = settings.listen.map(listen).transpose()?.unzip();
    address
        .into_iter()
        .for_each(|address| (console.warn)(&format!("Listening on http://{address}")));
    let runtime = recorder::runtime()?;
    let inputs = runtime.block_on(async {
        anyhow::Ok(Inputs {
            ends: Signals::listen()?,
            save: signal(SignalKind::user_defined1())?,
            orders,
        })
    })?;
    let (reporter, profiles) =
        (Reporter::new(directory, metrics, console), Profiles::new(options.budget.unwrap_or(1.0)));
    let mut watch =
        Watch { settings, origin: Instant::now(), refused: None, inputs, reporter, profiles };
    let mut history = watch.open()?;
    let (mut command, mut options) = (history.recording.take_command(), options.clone());
    command.iter().for_each(|command| options.selector = Selector::Pids(vec![command.pid()]));
    let signal = runtime.block_on(watch.follow(history, options))?;
    let status = command.as_mut().map(|command| recorder::wait_for(command, signal)).transpose()?;
    Ok(status.filter(|_| signal.is_none()))
}

impl Watch<'_> {
    fn open(&self) -> Result<History> {
        let options = &self.settings.options;
        History::open(options, self.origin, |started| {
            (self.reporter.console.announce)(options, started)
        })
    }

    /// Gives the signal that ended the watch, if one did.
    async fn follow(&mut self, mut history: History, mut options: Options) -> Result<Option<i32>> {
        let may_return =
            matches!(options.selector, Selector::Name(_) | Selector::Cgroup(_) | Selector::All);
        loop {
            self.reporter.metrics.set_up(true);
            match self.watch(&mut history, &mut options).await? {
                Outcome::Stopped(signal) => {
                    return self.reporter.finish(&mut history).map(|()| Some(signal));
                }
                Outcome::TargetEnded => {
                    self.reporter.note_end(&mut history)?;
                    history.recording.outcome()?;
                    if !may_return {
                        return Ok(None);
                    }
                    drop(history);
                }
            }
            history = match self.await_return().await {
                Ok(new) => new,
                Err(signal) => return Ok(Some(signal)),
            };
        }
    }

    async fn watch(&mut self, history: &mut History, options: &mut Options) -> Result<Outcome> {
        let mut due = Instant::now() + CHECK_GAPS[1];
        let cpus =
            options.budget.unwrap_or(1.0) * SHARE_FOR_CHECKS * sys::online_cpu_count() as f64;
        // A longer gap would let time leave the history unjudged.
        let longest_gap =
            (options.keep.unwrap_or_default() / 2).clamp(CHECK_GAPS[0], LONGEST_CHECK_GAP);
        let mut last_cost = Duration::ZERO;
        loop {
            match self.inputs.next(due.saturating_duration_since(Instant::now()).min(POLL)).await {
                Input::End(signal) => return Ok(Outcome::Stopped(signal)),
                Input::Save => _ = self.reporter.save_all(history, "asked for by SIGUSR1")?,
                Input::Order(order) => self.profiles.serve(order, history),
                Input::Time => {}
            }
            if history.recording.is_over() {
                // The recorder may have heard of a signal before us.
                return Ok(history
                    .recording
                    .signal()
                    .map_or(Outcome::TargetEnded, Outcome::Stopped));
            }
            if Instant::now() < due {
                continue;
            }
            let before_ns = sys::process_cpu_ns();
            self.reporter.check(history)?;
            // The cheaper of the last two checks counts, since one may have read symbols or saved a capture.
            let cost = Duration::from_nanos(sys::process_cpu_ns() - before_ns);
            let usual = std::mem::replace(&mut last_cost, cost).min(cost);
            let is_urgent = self.reporter.is_urgent();
            let gap = if is_urgent {
                CHECK_GAPS[1]
            } else {
                usual.div_f64(cpus).clamp(CHECK_GAPS[0], longest_gap)
            };
            due = Instant::now() + gap;
            if self.renew(history, options)? {
                due = due.min(Instant::now() + CHECK_GAPS[0]);
            }
        }
    }

    /// Takes the next step towards a new recording. True while two are running.
    fn renew(&mut self, history: &mut History, options: &mut Options) -> Result<bool> {
        let age = Duration::from_nanos(history.now_ns() - history.start_ns);
        let is_crowded = history.recording.is_crowded();
        match history.successor_start_ns() {
            Some(start_ns) if self.reporter.needs_nothing_before(start_ns) => {
                history.hand_over()?
            }
            None if self.refused.is_some_and(|at| at.elapsed() < SHORTEST_RECORDING) => {}
            None if is_due_for_renewal(age, is_crowded, self.settings.renew_after) => {
                if let Selector::Pids(pids) = &mut options.selector {
                    pids.retain(|pid| !procfs::has_ended(*pid));
                }
                if let Err(error) = history.start_successor(options) {
                    self.refused = Some(Instant::now());
                    let error =
                        error.context("the watch cannot renew itself, and goes on as it is");
                    self.reporter.console.warn_of(&error);
                }
            }
            _ => {}
        }
        Ok(history.successor_start_ns().is_some())
    }

    /// Fails with the signal that ends the watch meanwhile. An order that is dropped gets its refusal.
    async fn await_return(&mut self) -> Result<History, i32> {
        let warn = self.reporter.console.warn;
        self.reporter.metrics.set_up(false);
        warn("Waiting for the target to come back.");
        let mut due = Instant::now() + POLL;
        loop {
            match self.inputs.next(due.saturating_duration_since(Instant::now())).await {
                Input::End(signal) => return Err(signal),
                Input::Save => warn("There is nothing to save while the target is away."),
                Input::Order(_) => {}
                Input::Time if self.settings.options.selector.resolve().is_err() => {
                    due = Instant::now() + POLL
                }
                Input::Time => match self.open() {
                    Ok(history) => return Ok(history),
                    Err(error) => {
                        self.reporter.console.warn_of(&error);
                        due = Instant::now() + RETRY;
                    }
                },
            }
        }
    }
}
