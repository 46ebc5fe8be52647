//! Events of the scheduler.

use super::Collector;
use crate::capture::{Cause, Happening, StackId};
use crate::recorder::ledger::Key;
use crate::recorder::waits::{Interval, Spell, Waiter, Waits, Waker};
use crate::target::Tracker;
use stalltrace_common::events::{LongWait, Wake};
use stalltrace_common::records::{Thread, WaitClass, Who};

impl Collector {
    /// The class and the stack of one wait, from the kernel or from the watch on sleepers.
    pub fn wait_stack(
        &self,
        who: Who,
        since_ns: u64,
        class: WaitClass,
        stack: u64,
    ) -> (WaitClass, StackId) {
        self.sleepers.caught(who, since_ns).unwrap_or((class, self.intake.stack(stack)))
    }

    /// Runs `work` on the waits with all that is known of one waiter.
    pub(super) fn with_waiter<T>(
        &mut self,
        tracker: &mut Tracker,
        who: Who,
        wait: (WaitClass, StackId),
        work: impl FnOnce(&mut Waits, &Waiter) -> T,
    ) -> Option<T> {
        tracker.catch_up_past(who.born_ns);
        Some(work(
            &mut self.waits,
            &Waiter::new(who, wait, tracker, &mut self.roster, &self.stacks)?,
        ))
    }

    pub(super) fn long_wait(&mut self, wait: &LongWait, tracker: &mut Tracker) -> Option<()> {
        if !wait.class.may_be_lock() {
            self.sleepers.note_long_wait();
        }
        let [since_ns, woken_ns, running_ns] =
            [wait.since_ns, wait.woken_ns, wait.running_ns].map(|ns| self.since_start(ns));
        let spell = Spell {
            since_ns,
            woken_ns,
            running_ns,
            throttled_ns: wait.throttled_ns.min(running_ns - woken_ns),
        };
        let taken = self.wait_stack(wait.who, wait.since_ns, wait.class, wait.stack);
        self.with_waiter(tracker, wait.who, taken, |waits, waiter| waits.add_spell(waiter, spell))
            .map(drop)
    }

    pub(super) fn wake(&mut self, wake: &Wake, tracker: &mut Tracker) -> Option<()> {
        let stack = self.intake.stack(wake.waker_stack);
        // The task that an interrupt happens to land on has no part in the wake-up.
        let waker = match self.stacks.interrupt_part(stack, &tracker.modules) {
            Some(stack) => Waker { thread: None, stack },
            None => Waker { thread: self.thread(tracker, wake.waker), stack },
        };
        let (since_ns, until_ns, gap_ns, start_ns) =
            (wake.since_ns, wake.at_ns, wake.gap_ns, self.start_ns);
        let interval = Interval { since_ns, until_ns: until_ns.max(since_ns), gap_ns, start_ns };
        let taken = self.wait_stack(wake.who, since_ns, wake.class, wake.stack);
        let span = self.with_waiter(tracker, wake.who, taken, |waits, waiter| {
            waits.add_wake(waiter, interval, waker)
        })?;
        self.timeline.add(span);
        let key = Key { thread: span.thread, stack: taken.1, cause: span.cause };
        self.show_wait(tracker, key, span.start_ns, span.duration_ns);
        Some(())
    }

    fn show_wait(&mut self, tracker: &Tracker, key: Key, start_ns: u64, duration_ns: u64) {
        self.happened(tracker, key, start_ns + duration_ns, |collector| {
            Some(Happening::Wait {
                cause: key.cause,
                awaited: collector.waits.awaited(key.cause),
                duration_ns,
            })
        });
    }

    /// Shows a wait that is still open at the end inside its traced calls.
    pub fn show_open_wait(&mut self, thread: &Thread, end_ns: u64, tracker: &mut Tracker) {
        let taken = self.wait_stack(thread.who, thread.since_ns, thread.class, thread.stack);
        let key = self.with_waiter(tracker, thread.who, taken, |waits, waiter| Key {
            thread: waiter.thread,
            stack: waiter.stack,
            cause: waits.cause(waiter),
        });
        if let Some(key) =
            key.filter(|key| key.cause != Cause::None && thread.woken_ns < thread.since_ns)
        {
            self.show_wait(
                tracker,
                key,
                self.since_start(thread.since_ns),
                end_ns.saturating_sub(thread.since_ns),
            );
        }
    }
}
