//! Takes in waits and wake-ups.

use super::Profile;
use super::waits::{Interval, Waiter, Waker};
use super::weights::Key;
use crate::capture::{Cause, Happening, LockKind, Request};
use crate::observation::{self, Extent, Glimpse, OpenWait, Wait, Wake};
use stalltrace_common::records::{LONG_WAIT_NS, WaitClass};

/// In a rolling window, a longer wait would make the slices of its epoch coarse.
const LASTING_NS: u64 = 15_000_000_000;

impl Profile {
    pub(super) fn add_wait(&mut self, wait: &Wait) {
        let waiter = Waiter::new(&wait.waiter, &self.threads, &self.stacks);
        match wait.extent {
            Extent::Summed { at_ns, bucket, sum } | Extent::Windowed { at_ns, bucket, sum } => {
                if matches!(wait.extent, Extent::Windowed { .. }) && self.is_typical(&wait.waiter) {
                    self.unseen.add_windowed(&wait.waiter, bucket, &sum, &self.threads);
                }
                let at_ns = self.since_start(at_ns);
                self.waits.add_sum(
                    &mut self.epochs.current.waits,
                    &waiter,
                    (&sum, bucket),
                    at_ns,
                    None,
                );
            }
            Extent::Single(interval) => {
                self.unseen.note_long_wait(&wait.waiter);
                let interval = interval.counted_from(self.start.at_ns);
                if self.start.keep_ns.is_some()
                    && interval.running_ns - interval.since_ns > LASTING_NS
                {
                    self.epochs.current.lasting_waits.push((wait.waiter.clone(), interval));
                } else {
                    self.waits.add_interval(&mut self.epochs.current.waits, &waiter, interval);
                }
            }
        }
    }

    pub(super) fn add_glimpse(&mut self, glimpse: &Glimpse) {
        if self.is_typical(&glimpse.waiter) {
            self.unseen.add_glimpse(glimpse, &self.threads);
        }
    }

    /// A wait inside our own probes is no example of what its thread does at other times.
    fn is_typical(&self, waiter: &observation::Waiter) -> bool {
        let stack = Waiter::new(waiter, &self.threads, &self.stacks).stack;
        !waiter.class.has(WaitClass::WHILE_PATCHING) && !self.stacks.is_in_uprobe(stack)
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
        let since_ns = match self.start.keep_ns {
            Some(_) => since_ns.max(at_ns.saturating_sub(LASTING_NS)),
            None => since_ns,
        };
        let interval = Interval {
            since_ns,
            until_ns: at_ns.max(since_ns),
            gap_ns,
            // Long waits are watched for outside the windows too.
            times: if at_ns.saturating_sub(since_ns) < LONG_WAIT_NS {
                wake.window_weight.max(1)
            } else {
                1
            },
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
        Key { thread, stack, cause, request, .. }: Key,
        start_ns: u64,
        duration_ns: u64,
    ) {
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
