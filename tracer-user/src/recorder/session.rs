//! One recording: observations go to the profile, and what that learns of costs goes to the budget.

use super::ends::{Ends, Reading};
use super::journal::Journal;
use crate::budget::{CpuPeriod, FunctionBudget};
use crate::capture::CallReport;
use crate::collect::{Collector, NewCode, Options, Sink};
use crate::observation::{Block, Observation, Place, Waiter};
use crate::profile::{Profile, Recent, Settled, Unsymbolized};
use crate::sys;
use anyhow::Result;
use std::sync::mpsc::SyncSender;

/// What a capture is to hold.
#[derive(Clone, Copy)]
pub enum Extent {
    All {
        known_locations: usize,
    },
    /// For a watch.
    Since(u64),
}

/// A capture, and what it takes to name its frames.
pub struct Reply {
    pub capture: Unsymbolized,
    pub new_code: NewCode,
    pub ends: Ends,
    /// Only with the last capture.
    pub journal: Option<Journal>,
    /// Only for the latest part of what a watch keeps.
    pub settled: Option<Settled>,
}

pub struct Session {
    pub collector: Collector,
    pub output: Output,
    ends: Ends,
    cpu_period: CpuPeriod,
    function_budget: FunctionBudget<Place>,
}

/// Where observations go.
pub struct Output {
    pub profile: Profile,
    journal: Option<Journal>,
    call_reports: Option<SyncSender<CallReport>>,
    /// Trees that a slow reader had no room for.
    unsent: u64,
}

impl Sink for Output {
    fn take(&mut self, observation: Observation) {
        self.journal.iter_mut().for_each(|journal| journal.add(&observation));
        self.profile.observe(observation);
        self.profile.take_call_reports().into_iter().for_each(|report| self.send(report));
    }

    fn awaited_lock(&self, waiter: &Waiter) -> Option<crate::capture::LockKind> {
        self.profile.awaited_lock(waiter)
    }

    fn is_memory_growing(&self) -> bool {
        self.profile.is_memory_growing()
    }

    fn blocks_due(&self, at_ns: u64) -> Vec<(Block, u64)> {
        self.profile.blocks_due(at_ns)
    }
}

impl Output {
    fn send(&mut self, report: CallReport) {
        let Some(reports) = &self.call_reports else { return };
        if self.unsent > 0 {
            let note = format!(
                "{} trees were not printed, because the output was not being read",
                self.unsent
            );
            self.unsent *= u64::from(reports.try_send(CallReport::Note(note)).is_err());
        }
        self.unsent += u64::from(reports.try_send(report).is_err());
    }
}

impl Session {
    pub fn start(
        options: Options,
        command_pid: Option<u32>,
        call_reports: SyncSender<CallReport>,
    ) -> Result<Session> {
        let (journal, call_reports) = (Journal::if_asked_for()?, Some(call_reports));
        let mut output = Output { profile: Profile::default(), journal, call_reports, unsent: 0 };
        let (cpu_period, function_budget) =
            (options.cpu_period(), FunctionBudget::new(options.budget));
        let began = Reading::now();
        let collector = Collector::start(options.clone(), command_pid, &mut output)?;
        let ends = Ends::new(began, Reading::now(), &options);
        Ok(Session { collector, output, ends, cpu_period, function_budget })
    }

    pub fn wake(&mut self) {
        self.collector.note_wake();
        self.collector.read_events(&mut self.output);
        if let Some(since_ns) = self.output.profile.take_burst(sys::now_ns()) {
            self.collector.follow_burst(since_ns);
        }
    }

    /// Does what is due, and gives the time of the next tick.
    pub fn tick(&mut self, now_ns: u64) -> Result<u64> {
        self.collector.take_turn(now_ns, &mut self.output)?;
        if let Some(share) = self.ends.take_reserve(now_ns) {
            self.collector.reserve(share);
        }
        let (costs_ns, at_ns) =
            (self.output.profile.take_function_costs(), self.collector.since_start(now_ns));
        let costly = self.function_budget.account(at_ns, costs_ns);
        if !costly.is_empty() {
            self.collector.disarm_functions(costly, now_ns, &mut self.output)?;
        }
        if self.collector.tend(now_ns, &mut self.output)? {
            let counts = self.output.profile.take_sample_counts();
            if let Some(period_ns) = self.cpu_period.adapt(counts.all, counts.slow) {
                self.collector.set_cpu_period(period_ns);
            }
        }
        Ok(self.collector.next_tick_ns(now_ns))
    }

    /// Stops the probes, and observes all that is left.
    pub fn stop(&mut self) {
        self.ends.note_stop();
        self.collector.stop(&mut self.output);
        self.output.call_reports = None;
    }

    pub fn capture(&mut self, extent: Extent, last: bool) -> Result<Reply> {
        self.collector.snapshot(&mut self.output)?;
        self.output.journal.iter_mut().filter(|_| !last).for_each(Journal::note_capture);
        self.collector.choose_priority(true);
        let (capture, new_code, settled) = match extent {
            Extent::All { known_locations } => {
                (self.output.profile.capture(), self.collector.new_code(known_locations), None)
            }
            Extent::Since(from_ns) => {
                let Recent { capture, code, settled } = self.output.profile.recent(from_ns);
                (capture, self.collector.with_modules(code), Some(settled))
            }
        };
        self.collector.choose_priority(last);
        let journal = self.output.journal.take_if(|_| last);
        Ok(Reply { capture, new_code, ends: self.ends, settled, journal })
    }
}
