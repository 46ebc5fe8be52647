//! Takes in waits and wake-ups.

use super::Profile;
use super::waits::{Interval, Waiter, Waker};
use super::weights::Key;
use crate::capture::{Cause, Happening};
use crate::observation::{Extent, OpenWait, Wait, Wake};

impl Profile {
    pub(super) fn add_wait(&mut self, wait: &Wait) {
        let waiter = Waiter::new(&wait.waiter, &self.threads, &self.stacks);
        match wait.extent {
            Extent::Summed { at_ns, bucket, sum } => {
                let at_ns = self.since_start(at_ns);
                self.waits.add_sum(&mut self.epochs.current.waits, &waiter, &sum, bucket, at_ns);
            }
            Extent::Single(interval) => {
                let interval = interval.counted_from(self.start.at_ns);
                self.waits.add_interval(&mut self.epochs.current.waits, &waiter, interval);
            }
        }
    }

    pub(super) fn add_wake(&mut self, wake: &Wake) {
        let stack = self.stacks.id(wake.waker_stack);
        // The task that an interrupt happens to land on has no part in the wake-up.
        let waker = match self.stacks.interrupt_part(stack) {
            Some(stack) => Waker { thread: None, stack },
            None => Waker { thread: wake.waker, stack },
        };
        let Wake { since_ns, at_ns, gap_ns, .. } = *wake;
        let interval = Interval {
            since_ns,
            until_ns: at_ns.max(since_ns),
            gap_ns,
            start_ns: self.start.at_ns,
        };
        let waiter = Waiter::new(&wake.waiter, &self.threads, &self.stacks);
        let span = self.waits.add_wake(&mut self.epochs.current.waits, &waiter, interval, waker);
        self.timeline.add(span);
        self.show_wait(waiter.key(span.cause), span.start_ns, span.duration_ns);
    }

    /// Shows a wait that is still open at the end inside its traced calls.
    pub(super) fn show_open_wait(&mut self, open: &OpenWait) {
        let interval = open.interval.counted_from(self.start.at_ns);
        if self.calls.is_some() && interval.is_still_blocked() {
            let waiter = Waiter::new(&open.waiter, &self.threads, &self.stacks);
            let key = waiter.key(self.waits.cause(&waiter));
            if key.cause != Cause::None {
                self.show_wait(key, interval.since_ns, interval.woken_ns - interval.since_ns);
            }
        }
    }

    fn show_wait(
        &mut self,
        Key { thread, stack, cause, .. }: Key,
        start_ns: u64,
        duration_ns: u64,
    ) {
        if self.calls.is_some() {
            let what =
                Some(Happening::Wait { cause, awaited: self.waits.awaited(cause), duration_ns });
            self.with_calls(|calls, context| {
                calls.happened(thread, stack, start_ns + duration_ns, what, context)
            });
        }
    }
}
