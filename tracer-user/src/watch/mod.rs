//! `stalltrace watch`: a recording without end, which saves each stall. `docs/watch.md` has the rules.

mod delays;
mod directory;
mod exits;
mod judge;
mod keeper;
mod ledger;
mod look;
mod metrics;
mod profiles;
mod server;
mod stacks;
#[cfg(test)]
mod tests;
mod troubles;
mod window;

use crate::collect::Options;
use crate::process::{Selector, procfs};
use crate::recorder::{self, Signals, Started};
use crate::sys;
use anyhow::Result;
use directory::Directory;
use keeper::Keeper;
use metrics::Metrics;
use profiles::Profiles;
use server::Order;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc::Receiver;
use window::Window;

/// Between two looks: as a rule, and while there is reason to look soon.
const LOOK_GAPS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(2)];
/// Looks are spaced to take no more than this share of the budget, but never further than this.
const SHARE_FOR_LOOKS: f64 = 0.25;
const LONGEST_LOOK_GAP: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);
/// A new recording takes a second of a CPU, so tables that fill at once do not bring one at once.
const SHORTEST_RECORDING: Duration = Duration::from_secs(300);
/// None lasts longer than this, which is out of step with jobs that come by the hour.
pub const LONGEST_RECORDING: Duration = Duration::from_secs(47 * 60);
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

/// Where lines go.
pub struct Voice {
    pub announce: fn(&Options, &Started),
    /// One for each episode and each save.
    pub tell: fn(&str),
    pub warn: fn(&str),
}

impl Voice {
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
    Old,
}

struct Watch<'a> {
    settings: &'a Settings,
    origin: Instant,
    inputs: Inputs,
    keeper: Keeper<'a>,
    profiles: Profiles,
}

/// Whether a recording of this age is to give way to a new one.
pub fn is_worn(age: Duration, is_crowded: bool, renew_after: Duration) -> bool {
    age >= if is_crowded { SHORTEST_RECORDING.min(renew_after) } else { renew_after }
}

/// Gives the exit status of a launched command that ended by itself.
pub fn run(settings: &Settings, voice: &Voice) -> Result<Option<u8>> {
    let Settings { options, .. } = settings;
    let (directory, metrics) =
        (Directory::open(&settings.directory, settings.most_bytes)?, Metrics::new()?);
    let listen = |address| {
        server::start(address, metrics.registry.clone(), options.keep.unwrap_or_default())
    };
    let (address, orders) = settings.listen.map(listen).transpose()?.unzip();
    address.into_iter().for_each(|address| (voice.warn)(&format!("Listening on http://{address}")));
    let runtime = recorder::runtime()?;
    let inputs = runtime.block_on(async {
        anyhow::Ok(Inputs {
            ends: Signals::listen()?,
            save: signal(SignalKind::user_defined1())?,
            orders,
        })
    })?;
    let (keeper, profiles) =
        (Keeper::new(directory, metrics, voice), Profiles::new(options.budget.unwrap_or(1.0)));
    let mut watch = Watch { settings, origin: Instant::now(), inputs, keeper, profiles };
    let mut window = watch.open()?;
    let (mut command, mut options) = (window.recording.take_command(), options.clone());
    command.iter().for_each(|command| options.selector = Selector::Pids(vec![command.pid()]));
    let signal = runtime.block_on(watch.follow(window, options))?;
    let status = command.as_mut().map(|command| recorder::wait_for(command, signal)).transpose()?;
    Ok(status.filter(|_| signal.is_none()))
}

impl Watch<'_> {
    fn open(&self) -> Result<Window> {
        let options = &self.settings.options;
        Window::open(options, self.origin, |started| (self.keeper.voice.announce)(options, started))
    }

    /// Gives the signal that ended the watch, if one did.
    async fn follow(&mut self, mut window: Window, mut options: Options) -> Result<Option<i32>> {
        let may_return =
            matches!(options.selector, Selector::Name(_) | Selector::Cgroup(_) | Selector::All);
        loop {
            self.keeper.metrics.set_up(true);
            let failure = match self.watch(&mut window).await? {
                Outcome::Stopped(signal) => {
                    return self.keeper.finish(&mut window).map(|()| Some(signal));
                }
                Outcome::TargetEnded => {
                    self.keeper.note_end(&mut window)?;
                    window.recording.outcome()?;
                    if !may_return {
                        return Ok(None);
                    }
                    drop(window);
                    None
                }
                Outcome::Old => {
                    if let Selector::Pids(pids) = &mut options.selector {
                        pids.retain(|pid| !procfs::has_ended(*pid));
                    }
                    match window.renew(&options) {
                        Ok(new) => {
                            window = new;
                            continue;
                        }
                        Err(error) if may_return => Some(error),
                        Err(error) => return Err(error),
                    }
                }
            };
            window = match self.await_return(failure).await {
                Ok(new) => new,
                Err(signal) => return Ok(Some(signal)),
            };
        }
    }

    async fn watch(&mut self, window: &mut Window) -> Result<Outcome> {
        let (began, mut due) = (Instant::now(), Instant::now() + LOOK_GAPS[1]);
        let Settings { options, renew_after, .. } = self.settings;
        let cpus = options.budget.unwrap_or(1.0) * SHARE_FOR_LOOKS * sys::online_cpu_count() as f64;
        // A longer gap would let time leave the window unjudged.
        let longest_gap =
            (options.keep.unwrap_or_default() / 2).clamp(LOOK_GAPS[0], LONGEST_LOOK_GAP);
        let mut last_cost = Duration::ZERO;
        loop {
            match self.inputs.next(due.saturating_duration_since(Instant::now()).min(POLL)).await {
                Input::End(signal) => return Ok(Outcome::Stopped(signal)),
                Input::Save => _ = self.keeper.save_all(window, "asked for by SIGUSR1")?,
                Input::Order(order) => self.profiles.serve(order, window),
                Input::Time => {}
            }
            if window.recording.is_over() {
                // The recorder may have heard of a signal before us.
                return Ok(window
                    .recording
                    .signal()
                    .map_or(Outcome::TargetEnded, Outcome::Stopped));
            }
            if Instant::now() < due {
                continue;
            }
            let before_ns = sys::process_cpu_ns();
            self.keeper.look(window)?;
            // One dear look says little: the first reads the symbols, and another has saved a capture.
            let cost = Duration::from_nanos(sys::process_cpu_ns() - before_ns);
            let usual = std::mem::replace(&mut last_cost, cost).min(cost);
            let is_alert = self.keeper.is_alert();
            let gap = if is_alert {
                LOOK_GAPS[1]
            } else {
                usual.div_f64(cpus).clamp(LOOK_GAPS[0], longest_gap)
            };
            due = Instant::now() + gap;
            if !is_alert && is_worn(began.elapsed(), window.recording.is_crowded(), *renew_after) {
                return Ok(Outcome::Old);
            }
        }
    }

    /// Fails with the signal that ends the watch meanwhile. An order that is dropped gets its refusal.
    async fn await_return(&mut self, failure: Option<anyhow::Error>) -> Result<Window, i32> {
        let warn = self.keeper.voice.warn;
        self.keeper.metrics.set_up(false);
        failure.iter().for_each(|error| self.keeper.voice.warn_of(error));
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
                    Ok(window) => return Ok(window),
                    Err(error) => {
                        self.keeper.voice.warn_of(&error);
                        due = Instant::now() + RETRY;
                    }
                },
            }
        }
    }
}
