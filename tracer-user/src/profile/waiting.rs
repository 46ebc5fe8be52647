//! Takes in waits and wake-ups.

use super::calls::Calls;
use super::state::Profile;
use super::waits::{Interval, ShortWaits, Waiter, Waker};
use super::weights::Key;
use crate::capture::{Cause, Happening, LockKind, Request};
use crate::observation::{self, Extent, OffCpu, OpenWait, Wait, WaitSample, Wake};

/// In a watch, a longer wait would make the slices of its epoch coarse.
const LASTING_NS: u64 = 15_000_000_000;

impl Profile {
    pub(super) fn add_wait(&mut self, wait: &Wait) {
        let waiter = Waiter::new(&wait.waiter, &self.threads, &self.stacks);
        match wait.extent {
            Extent::Summed { at_ns, bucket, sum } | Extent::Windowed { at_ns, bucket, sum } => {
                let (waits, at_ns) = (ShortWaits::new(&sum, bucket), self.since_start(at_ns));
                if matches!(wait.extent, Extent::Windowed { .. }) && waiter.is_typical() {
                    self.wait_samples.add_windowed(&wait.waiter, waits, &self.threads);
                }
                self.waits.add_short(&mut self.epochs.current.waits, &waiter, waits, at_ns);
            }
            Extent::Single(interval) => {
                self.wait_samples.note_whole_wait(&wait.waiter);
                let interval = interval.counted_from(self.start.at_ns);
                let is_lasting = interval.running_ns - interval.since_ns > LASTING_NS;
                if is_lasting && self.start.keep_ns.is_some() {
                    self.epochs.current.lasting_waits.push((wait.waiter.clone(), interval));
                } else {
                    self.waits.add_whole(&mut self.epochs.current.waits, &waiter, interval);
                }
                // Its wake-up has shown it, unless no hook saw that.
                let is_past = |calls: &Calls| calls.is_past(wait.waiter.thread, interval.since_ns);
                if !self.calls.as_ref().is_none_or(is_past) {
                    self.show_blocked(&wait.waiter, interval);
                }
            }
        }
    }

    pub(super) fn add_wait_sample(&mut self, sample: &WaitSample) {
        if Waiter::new(&sample.waiter, &self.threads, &self.stacks).is_typical() {
            self.wait_samples.add_open(sample, &self.threads);
        }
    }

    /// The kind of lock that a wait is for, if some thread holds that.
    pub fn awaited_lock(&self, waiter: &observation::Waiter) -> Option<LockKind> {
        Waiter::new(waiter, &self.threads, &self.stacks).awaited_lock()
    }

    pub(super) fn add_wake(&mut self, wake: &Wake) {
        let stack = self.stacks.id(wake.waker_stack);
        // The task that an interrupt happens to land on has no part in the wake-up.
        let waker = match self.stacks.interrupt_part(stack) {
            Some(stack) => Waker { thread: None, stack, request: Request::default() },
            None => Waker { thread: wake.waker, stack, request: wake.waker_request },
        };
        let Wake { since_ns, at_ns, gap_ns, .. } = *wake;
        let since_ns =
            since_ns.max(self.start.keep_ns.map_or(0, |_| at_ns.saturating_sub(LASTING_NS)));
        let (until_ns, start_ns) = (at_ns.max(since_ns), self.start.at_ns);
        let interval = Interval::new((since_ns, until_ns), gap_ns, wake.window_weight, start_ns);
        let waiter = Waiter::new(&wake.waiter, &self.threads, &self.stacks);
        let span = self.waits.add_wake(&mut self.epochs.current.waits, &waiter, interval, waker);
        self.timeline.add(span);
        self.show_wait(waiter.key(span.cause), span.start_ns, span.duration_ns);
    }

    /// Shows a wait that is still open at the end inside its traced calls.
    pub(super) fn show_open_wait(&mut self, open: &OpenWait) {
        let interval = open.interval.counted_from(self.start.at_ns);
        if self.calls.is_some() && interval.is_still_blocked() {
            self.show_blocked(&open.waiter, interval);
        }
    }

    fn show_blocked(&mut self, waiter: &observation::Waiter, interval: OffCpu) {
        let waiter = Waiter::new(waiter, &self.threads, &self.stacks);
        let key = waiter.key(self.waits.cause(&waiter));
        if key.cause != Cause::None && interval.woken_ns > interval.since_ns {
            self.show_wait(key, interval.since_ns, interval.woken_ns - interval.since_ns);
        }
    }

    fn show_wait(&mut self, key: Key, start_ns: u64, duration_ns: u64) {
        let Key { thread, stack, cause, request, .. } = key;
        if self.calls.is_some() {
            let what =
                Some(Happening::Wait { cause, awaited: self.waits.awaited(cause), duration_ns });
            self.with_calls(|calls, context| {
                calls.happened(thread, stack, start_ns + duration_ns, what, context);
                calls.serve(thread, request);
            });
        }
    }
}
