//! Hits of uprobes, and the kernel's sums.

use super::Collector;
use crate::binary::ElfAddress;
use crate::capture::{Happening, StackId};
use crate::recorder::allocator::{Hits, PATHS, What};
use crate::recorder::ledger::{Key, Weight};
use crate::recorder::stacks::LOST;
use crate::recorder::waits::{Waiter, Waits};
use crate::target::Tracker;
use stalltrace_common::control::Lane;
use stalltrace_common::events::Call;
use stalltrace_common::records::{Sum, SumKey, sum_kind};

/// Roughly what one of our programs takes, with its stack.
const PROGRAM_NS: f64 = 800.0;

impl Collector {
    /// Whether a probe's hit is a call of the application's, or of the allocator's on the system.
    fn counts(&self, lane: Lane, stack: StackId) -> bool {
        match lane {
            Lane::Consolidate | Lane::Trim => true,
            _ if lane.is_slow_path() => self.stacks.is_in_allocator(stack),
            _ => stack == LOST || !self.stacks.is_nested_call(stack),
        }
    }

    /// Takes the entry of a probed function, or its exit.
    pub(super) fn call(&mut self, call: &Call, exit: bool, tracker: &mut Tracker) -> Option<()> {
        let lane = *Lane::UPROBES.get(usize::from(call.lane))?;
        let key = Key::plain(self.thread(tracker, call.who)?, self.intake.stack(call.stack));
        let (at_ns, traps_ns) = (self.since_start(call.at_ns), self.costs.traps_ns[lane as usize]);
        let process = tracker.process(call.who)?.serial;
        self.with_calls(tracker, |calls, scene| calls.count(key.thread, call, at_ns, scene));
        if lane == Lane::Function {
            let cost_ns = f64::from(traps_ns[usize::from(exit)]) + PROGRAM_NS;
            self.with_calls(tracker, |calls, scene| {
                calls.hit(key.thread, key.stack, (call, at_ns), cost_ns, scene)
            });
        } else if exit && lane.is_slow_path() {
            let span = self.allocator.slow_paths.leave(key.thread, lane, call, at_ns, traps_ns)?;
            self.timeline.add(span);
            let name = PATHS.iter().find(|(own, _)| *own == lane)?.1;
            self.happened(tracker, Key { stack: span.stack?, ..key }, at_ns, |_| {
                Some(Happening::SlowPath { name: name.to_owned(), duration_ns: span.duration_ns })
            });
        } else if exit {
            self.allocator.lifetimes.leave(process, key.thread, call);
        } else if !self.counts(lane, key.stack) {
            return None;
        } else if lane.is_slow_path() {
            self.allocator.slow_paths.enter(key, lane, call, at_ns);
        } else if self.calls.is_none() {
            let temporary = self.allocator.lifetimes.enter(process, key, lane, call, at_ns)?;
            self.add_hits(temporary, call.window, call.cpu, at_ns);
        } else if call.window == 0 {
            self.happened(tracker, key, at_ns, |collector| {
                let (place, _) = collector.stacks.leaf(key.stack)?;
                let function = tracker
                    .modules
                    .get(place.module)
                    .binary()?
                    .function_at(ElfAddress(place.address))?;
                let size_bytes = lane.allocates().then_some(call.size_bytes);
                Some(Happening::Allocator { function: function.name?.to_owned(), size_bytes })
            });
        }
        Some(())
    }

    fn add_hits(&mut self, hits: Hits, window: u32, cpu: u16, at_ns: u64) {
        match window {
            0 => self.allocator.add_steady(hits, at_ns),
            _ => self.windows.add_hits(window, cpu, hits),
        }
    }

    /// Takes a sum that was gathered around `at_ns` from the start.
    pub fn sum(
        &mut self,
        key: &SumKey,
        sum: &Sum,
        at_ns: u64,
        tracker: &mut Tracker,
    ) -> Option<()> {
        let stack = self.intake.stack(key.stack);
        let what = match key.kind {
            sum_kind::WAIT => {
                let add = |waits: &mut Waits, waiter: &Waiter| {
                    waits.add_sum(waiter, sum, key.bucket, at_ns)
                };
                return self.with_waiter(tracker, key.who, (key.class, stack), add);
            }
            sum_kind::PAGE_FAULT => {
                let key = Key::plain(self.thread(tracker, key.who)?, stack);
                let weight = Weight { count: sum.value as f64, ..Weight::seen(sum.count, 0) };
                return (!self.stacks.is_probe_cost(stack))
                    .then(|| self.page_faults.add(key, at_ns, weight));
            }
            sum_kind::ALLOCATION => What::Allocation(key.bucket),
            sum_kind::FREE => What::Free,
            sum_kind::REUSE => What::Reuse,
            _ => What::SlowPath,
        };
        let lane = *Lane::UPROBES
            .get(key.class.call as usize)
            .filter(|lane| self.counts(**lane, stack))?;
        let hits = Hits {
            key: Key::plain(self.thread(tracker, key.who)?, stack),
            lane,
            what,
            count: sum.count,
            value: sum.value,
        };
        self.add_hits(hits, key.window, key.cpu, at_ns);
        Some(())
    }

    /// Scales up the windows whose hits had all been summed by `drained_ns`.
    pub fn settle_windows(&mut self, drained_ns: u64, end_ns: Option<u64>) {
        while let Some(window) = self.windows.settle(self.start_ns, drained_ns, end_ns) {
            self.allocator.add_window(&window);
        }
        if let Some(end_ns) = end_ns {
            let tail = self.windows.tail(self.start_ns, end_ns, |lane| !self.is_steady(lane));
            self.allocator.add_window(&tail);
        }
    }
}
