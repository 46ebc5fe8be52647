//! Takes in the hits of uprobes.

use super::allocator::{Allocator, ColdCost, Counted};
use super::stacks::LOST;
use super::state::Profile;
use super::weights::Key;
use crate::capture::{Happening, StackId};
use crate::observation::{Call, Hits, ProbeSet};
use stalltrace_common::control::Probe;

impl Profile {
    /// Whether a hit is a call of the application's, or of the allocator's on the system.
    fn counts(&self, probe: Probe, stack: StackId) -> bool {
        match probe {
            Probe::Consolidate | Probe::Trim | Probe::Large | Probe::Huge => true,
            _ if probe.is_slow_path() => self.stacks.is_in_allocator(stack),
            _ => stack == LOST || !self.stacks.is_nested_call(stack),
        }
    }

    pub(super) fn add_hits(&mut self, hits: Hits) {
        let Hits { thread, probe, kind, count, value, tight, .. } = hits;
        let mut key = Key::plain(thread, self.stacks.id(hits.stack)).serving(hits.request);
        if probe.is_size_gate() {
            key.stack = self.stacks.entry_part(key.stack).map_or(key.stack, |(_, stack)| stack);
        }
        if probe.allocates() {
            self.blindness.note_call(self.threads.process_of(thread), key.stack, &self.stacks);
        }
        if self.counts(probe, key.stack) {
            let counted = Counted { key, probe, kind, count, value, tight };
            self.add_counted(counted, hits.window, hits.cpu, self.since_start(hits.at_ns));
        }
    }

    fn add_counted(&mut self, counted: Counted, window: u32, cpu: u16, at_ns: u64) {
        match window {
            0 => self.epochs.current.allocator.add_steady(counted, at_ns),
            _ => self.allocator.windows.add_hits(window, cpu, counted),
        }
    }

    pub(super) fn add_call(&mut self, call: &Call) {
        let Call { thread, probe, exit, .. } = *call;
        let (stack, at_ns) = (self.stacks.id(call.stack), self.since_start(call.at_ns));
        let key = Key::plain(thread, stack).serving(call.request);
        self.with_calls(|calls, context| calls.count(call, at_ns, context));
        if probe == Probe::Function {
            self.with_calls(|calls, context| calls.hit(call, stack, at_ns, context));
        } else if exit && probe.is_slow_path() {
            self.leave_slow_path(call, at_ns);
        } else if exit {
            self.allocator.lifetimes.leave(call, &mut self.allocator.survivors);
        } else if !self.counts(probe, stack) {
            // One entry point has called another, or the application has called the system.
        } else if probe.is_slow_path() {
            let sums = &mut self.epochs.current.allocator.slow_paths;
            self.allocator.slow_paths.enter(sums, key, call, at_ns);
        } else if self.calls.is_none() {
            let Allocator { lifetimes, survivors, .. } = &mut self.allocator;
            if let Some(temporary) = lifetimes.enter(key, call, at_ns, survivors) {
                self.add_counted(temporary, call.window, call.cpu, at_ns);
            }
        } else if call.window == 0 {
            let leaf = self.stacks.user_frames(stack).next().and_then(|frame| frame.function);
            let what = leaf.filter(|function| !function.name.is_empty()).map(|function| {
                let size_bytes = probe.allocates().then_some(call.size_bytes);
                Happening::Allocator { function: function.name.clone(), size_bytes }
            });
            self.with_calls(|calls, context| calls.happened(thread, stack, at_ns, what, context));
        }
    }

    fn leave_slow_path(&mut self, exit: &Call, at_ns: u64) -> Option<()> {
        let sums = &mut self.epochs.current.allocator.slow_paths;
        let span = self.allocator.slow_paths.leave(sums, exit, at_ns)?;
        self.timeline.add(span);
        let (stack, duration_ns) = (span.stack?, span.duration_ns);
        self.with_calls(|calls, context| {
            let what = Happening::SlowPath { name: exit.probe.name().to_owned(), duration_ns };
            calls.happened(exit.thread, stack, at_ns, Some(what), context);
        });
        Some(())
    }

    pub(super) fn note_windowed(&mut self, probe: Probe) {
        self.epochs.current.allocator.mark_estimated(probe);
        self.allocator.windows.note_windowed(probe);
        if probe.releases() {
            self.allocator.survivors.note_missed_releases();
        }
        self.with_calls(|calls, _| calls.note_windowed(probe));
    }

    /// Scales up the windows whose hits had all been observed by `until_ns`. At the end of the
    /// recording, `last_steady` has the probes that no longer needed windows.
    pub(super) fn settle_windows(&mut self, until_ns: u64, last_steady: Option<ProbeSet>) {
        let Allocator { windows, rates, bursts, .. } = &mut self.allocator;
        windows.cold = ColdCost { pair_ns: self.start.allocation_ns, spread: bursts.spread() };
        let sums = &mut self.epochs.current.allocator;
        let (start_ns, end_ns) = (self.start.at_ns, last_steady.map(|_| until_ns));
        let mut settled = windows.settle(start_ns, until_ns, end_ns);
        // Once probes are lost, the last window says nothing of the time after it.
        if let Some(steady) = last_steady.filter(|_| !self.blindness.has_lost_probes()) {
            settled.extend(windows.extend(start_ns, until_ns, |probe| !steady.has(probe)));
        }
        settled.iter().for_each(|window| sums.add_window(window, rates));
    }
}
