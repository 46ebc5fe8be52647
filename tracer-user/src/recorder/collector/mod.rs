//! Sends each event and each sum to the part that keeps its kind.

mod hits;
mod samples;
mod waits;

use super::Options;
use super::allocator::{Allocator, Windows};
use super::calls::{Calls, Scene};
use super::ledger::{Key, Ledger};
use super::roster::Roster;
use super::sleepers::Sleepers;
use super::stacks::{Intake, Stacks};
use super::timeline::Timeline;
use super::waits::Waits;
use crate::binary::KernelSymbols;
use crate::capture::{Happening, ThreadId};
use crate::probes::{Costs, Event, Knob, Maps, Notice, Tables};
use crate::target::Tracker;
use stalltrace_common::control::Lane;
use stalltrace_common::records::Who;
use stalltrace_common::unwind::End;
use std::collections::BTreeSet;
use std::sync::Arc;

const MOST_WARNINGS: usize = 40;

pub struct Collector {
    pub maps: Arc<Maps>,
    pub start_ns: u64,
    pub roster: Roster,
    pub stacks: Stacks,
    pub intake: Intake,
    pub sleepers: Sleepers,
    pub allocator: Allocator,
    pub windows: Windows,
    pub waits: Waits,
    pub cpu: Ledger,
    pub page_faults: Ledger,
    pub timeline: Timeline,
    pub calls: Option<Calls>,
    pub costs: Costs,
    pub warnings: Vec<String>,
    /// The kernel met code in these that it did not know.
    pub stale_processes: BTreeSet<u32>,
    /// CPU samples lately, and those of them in a slow path that no probe was timing.
    pub recent_samples: [u32; 2],
}

impl Collector {
    pub fn new(options: &Options, maps: Arc<Maps>, symbols: KernelSymbols) -> Collector {
        let mut allocator = Allocator::default();
        allocator.lifetimes.keep_live = options.budget.is_none();
        Collector {
            maps,
            start_ns: 0,
            roster: Roster::new(),
            stacks: Stacks::new(),
            intake: Intake::new(symbols),
            sleepers: Sleepers::new(options.budget),
            allocator,
            windows: Windows::default(),
            waits: Waits::default(),
            cpu: Ledger::default(),
            page_faults: Ledger::default(),
            timeline: Timeline::new(options.timeline),
            calls: None,
            costs: Costs::default(),
            warnings: Vec::new(),
            stale_processes: BTreeSet::new(),
            recent_samples: [0; 2],
        }
    }

    pub fn warn(&mut self, warning: String) {
        if self.warnings.len() < MOST_WARNINGS && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn warn_all(&mut self, warnings: impl IntoIterator<Item = String>) {
        warnings.into_iter().for_each(|warning| self.warn(warning));
    }

    pub fn since_start(&self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.start_ns)
    }

    pub fn is_steady(&self, lane: Lane) -> bool {
        self.maps.knobs.get(Knob::steady(lane)) != 0
    }

    pub fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Window(window) => self.windows.add_window(window),
            Notice::Windowed(lane) => {
                self.allocator.mark_estimated(lane);
                if let Some(calls) = self.calls.as_mut().filter(|_| lane != Lane::Free) {
                    let calls_of = if lane.is_slow_path() {
                        format!("the slow path {lane:?}")
                    } else {
                        format!("{lane:?} and Free")
                    };
                    calls.note(format!("calls of {calls_of} broke the budget, and are not shown while they do. Raise --budget, or use --exact").to_lowercase());
                }
            }
            Notice::Costs(costs) => {
                self.page_faults.estimated = costs.faults_estimated;
                self.costs = *costs;
            }
            Notice::Warning(warning) => self.warn(warning),
            Notice::Interrupted => {
                self.allocator.note_missed_calls();
                self.warn("the tracer was stopped or starved for a while, and missed the allocator's calls meanwhile".to_owned());
            }
        }
    }

    fn thread(&mut self, tracker: &mut Tracker, who: Who) -> Option<ThreadId> {
        tracker.catch_up_past(who.born_ns);
        Some(self.roster.thread(tracker.process(who)?, who.tid))
    }

    pub fn event(&mut self, event: Event, tracker: &mut Tracker, tables: &Tables) -> Option<()> {
        match event {
            Event::StackBytes(bytes) => self.intake.add_bytes(bytes),
            Event::Stack(stack, addresses) => {
                if stack.end == End::UnknownCode as u32 {
                    tracker.catch_up_past(stack.at_ns);
                    self.stale_processes.insert(stack.who.pid);
                }
                let (seen, process) = (tables.space(stack.image), tracker.process(stack.who));
                self.intake.add(
                    (stack, addresses),
                    seen,
                    process,
                    &mut self.stacks,
                    &tracker.modules,
                );
            }
            Event::LongWait(wait) => self.long_wait(wait, tracker)?,
            Event::Wake(wake) => self.wake(wake, tracker)?,
            Event::CpuSample(sample) => self.cpu_sample(sample, tracker)?,
            Event::Entry(call) => self.call(call, false, tracker)?,
            Event::Exit(call) => self.call(call, true, tracker)?,
        }
        Some(())
    }

    /// Runs `work` if calls are being traced.
    pub fn with_calls(&mut self, tracker: &Tracker, work: impl FnOnce(&mut Calls, &mut Scene)) {
        let Collector { calls, stacks, roster, timeline, .. } = self;
        if let Some(calls) = calls {
            work(calls, &mut Scene { stacks, modules: &tracker.modules, roster, timeline });
        }
    }

    /// Shows something inside the traced calls that a thread is in.
    fn happened(
        &mut self,
        tracker: &Tracker,
        key: Key,
        at_ns: u64,
        what: impl FnOnce(&Self) -> Option<Happening>,
    ) {
        if self.calls.is_some() {
            let what = what(self);
            self.with_calls(tracker, |calls, scene| {
                calls.happened(key.thread, key.stack, at_ns, what, scene)
            });
        }
    }
}
