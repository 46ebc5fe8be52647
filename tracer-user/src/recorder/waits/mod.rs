//! Time off the CPU: why threads waited, for which locks, and who ended it.

mod classify;
mod holders;
mod locks;
mod open;
mod shares;
mod signs;
mod stackless;

pub use classify::Waiter;
pub use open::OpenWait;

use super::ledger::{Key, Ledger, Weight};
use super::stacks::{LOST, NOT_SAMPLED};
use crate::capture::{
    Cause, Deadlock, Lock, LockId, LockKind, Span, StackId, ThreadId, WaitReason,
};
use crate::target::Serial;
use holders::{Holders, Reported};
pub use holders::{Interval, Waker};
use locks::Locks;
use rustc_hash::FxHashMap;
use stackless::Stackless;
use stalltrace_common::records::{Sum, WaitClass, wait_bucket};

const MOST_CAUSES_CACHED: usize = 100_000;
/// A database wakes its waiters to check for deadlocks. A wait that resumes within this goes on.
const RESUMED_WITHIN_NS: u64 = 20_000_000;

/// One spell off the CPU. Times count from the start of the recording.
#[derive(Clone, Copy)]
pub struct Spell {
    pub since_ns: u64,
    pub woken_ns: u64,
    pub running_ns: u64,
    pub throttled_ns: u64,
}

/// A thread's latest wait for a database's lock, which may have been slept in several pieces.
#[derive(Clone, Copy)]
struct Pieces {
    lock: LockId,
    began_ns: u64,
    /// When the piece before the latest ended, if there is one.
    resumed_ns: Option<u64>,
    /// When the latest ended, if that was not by a release.
    paused_ns: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Waits {
    off_cpu: Ledger,
    run_queue: Ledger,
    wakers: Ledger,
    stackless: Stackless,
    locks: Locks,
    holders: Holders,
    causes: FxHashMap<(Serial, WaitClass, StackId), Cause>,
    pieces: FxHashMap<ThreadId, Pieces>,
}

pub struct Summary {
    pub off_cpu: Ledger,
    pub run_queue: Ledger,
    pub wakers: Ledger,
    pub holders: Ledger,
    pub locks: Vec<Lock>,
    pub deadlocks: Vec<Deadlock>,
}

fn is_taken(stack: StackId) -> bool {
    stack != NOT_SAMPLED && stack != LOST
}

impl Waits {
    /// For a wait without a stack: that of the like waits which had one.
    pub fn cause(&mut self, waiter: &Waiter) -> Cause {
        if waiter.class.has(WaitClass::PREEMPTED) {
            return Cause::None;
        }
        if let Some(cause) = self.stackless.usual_cause(waiter).filter(|_| !is_taken(waiter.stack))
        {
            return cause;
        }
        if self.causes.len() >= MOST_CAUSES_CACHED {
            self.causes.clear();
        }
        let key = (waiter.process.serial, waiter.class, waiter.stack);
        *self.causes.entry(key).or_insert_with(|| match classify::classify(waiter) {
            Ok(lock) => Cause::Lock(self.locks.intern(lock, waiter)),
            Err(reason) => Cause::Wait(reason),
        })
    }

    /// Completes "waits for".
    pub fn awaited(&self, cause: Cause) -> String {
        match cause {
            Cause::Lock(lock) => self.locks.describe(lock),
            Cause::Wait(reason) => reason.awaited().to_owned(),
            _ => "a CPU".to_owned(),
        }
    }

    /// Takes the kernel's sum of short waits.
    pub fn add_sum(&mut self, waiter: &Waiter, sum: &Sum, bucket: u8, at_ns: u64) {
        let mut key = Key { thread: waiter.thread, stack: waiter.stack, cause: self.cause(waiter) };
        let (off_cpu, run_queue) = if waiter.stack == NOT_SAMPLED {
            let class = self.stackless.class(waiter, false, key.cause);
            class.durations.add(bucket, sum.count, sum.max);
            key = Key::plain(key.thread, class.id);
            (&mut self.stackless.off_cpu, &mut self.stackless.run_queue)
        } else {
            self.off_cpu.estimated |= sum.value_passed_over > 0;
            self.run_queue.estimated |= sum.count_passed_over > 0;
            self.stackless.add_example(waiter, false, key, sum);
            self.locks.add_durations(key.cause, bucket, sum.count, sum.max);
            (&mut self.off_cpu, &mut self.run_queue)
        };
        if !waiter.class.has(WaitClass::PREEMPTED) {
            off_cpu.add(key, at_ns, Weight::seen(sum.count, sum.value));
        }
        run_queue.add(
            Key { cause: Cause::None, ..key },
            at_ns,
            Weight::seen(sum.count, sum.queued_ns),
        );
        if sum.throttled_ns > 0 {
            run_queue.add(
                Key { cause: Cause::Throttled, ..key },
                at_ns,
                Weight::seen(0, sum.throttled_ns),
            );
        }
    }

    /// Takes a spell that was reported on its own, and gives its cause.
    pub fn add_spell(&mut self, waiter: &Waiter, spell: Spell) -> Cause {
        let Spell { since_ns, woken_ns, running_ns, throttled_ns } = spell;
        let (cause, blocked_ns) = (self.cause(waiter), woken_ns - since_ns);
        let mut key = Key { thread: waiter.thread, stack: waiter.stack, cause };
        let earlier =
            self.pieces.get(&key.thread).filter(|pieces| Cause::Lock(pieces.lock) == cause);
        let earlier =
            earlier.and_then(|p| Some((p.began_ns, p.resumed_ns.filter(|ns| *ns <= since_ns)?)));
        let whole_ns = earlier.map_or(blocked_ns, |(began_ns, _)| woken_ns - began_ns);
        let (off_cpu, run_queue) = if waiter.stack == NOT_SAMPLED {
            let class = self.stackless.class(waiter, true, cause);
            key = Key::plain(key.thread, class.id);
            (&mut self.stackless.off_cpu, &mut self.stackless.run_queue)
        } else {
            self.stackless.add_example(
                waiter,
                true,
                key,
                &Sum { count: 1, value: blocked_ns, ..Sum::default() },
            );
            (&mut self.off_cpu, &mut self.run_queue)
        };
        if let Some((began_ns, resumed_ns)) = earlier {
            self.locks.take_back(cause, wait_bucket(resumed_ns - began_ns));
        }
        if blocked_ns > 0 {
            self.locks.add_durations(cause, wait_bucket(whole_ns), 1, whole_ns);
            off_cpu.spread(key, since_ns, woken_ns, Weight::seen(0, blocked_ns));
            off_cpu.add(key, since_ns, Weight::seen(earlier.is_none().into(), 0));
        }
        if running_ns > woken_ns {
            let queued = Key { cause: Cause::None, ..key };
            run_queue.add(queued, woken_ns, Weight::seen(1, 0));
            run_queue.spread(
                queued,
                woken_ns,
                running_ns,
                Weight::seen(0, running_ns - woken_ns - throttled_ns),
            );
        }
        if throttled_ns > 0 {
            let throttled = Key { cause: Cause::Throttled, ..key };
            run_queue.spread(throttled, woken_ns, running_ns, Weight::seen(0, throttled_ns));
        }
        cause
    }

    /// Takes a sampled wake-up, and gives the wait's span.
    pub fn add_wake(&mut self, waiter: &Waiter, interval: Interval, waker: Waker) -> Span {
        let (thread, cause) = (waiter.thread, self.cause(waiter));
        let stack = Some(waiter.stack).filter(|stack| is_taken(*stack));
        let (from_ns, to_ns) = interval.span_ns();
        let key = Key { thread: waker.thread.unwrap_or(thread), stack: waker.stack, cause };
        let weight = Weight { count: 0.0, ..Weight::seen(1, interval.weight_ns()) };
        self.wakers.spread(key, from_ns, to_ns, weight);
        self.wakers.estimated |= interval.is_sampled();
        if let Cause::Lock(lock) = cause {
            self.locks.note_wake(lock, waiter, waker);
            if self.locks.is_database_lock(lock) {
                self.note_piece(thread, lock, (from_ns, to_ns), waker.thread.is_some());
            }
        }
        self.holders.add(&self.locks, Reported { thread, cause, stack, interval }, waker);
        Span {
            thread,
            start_ns: from_ns,
            duration_ns: to_ns - from_ns,
            cause,
            stack,
            waker: waker.thread,
            inferred: false,
        }
    }

    fn note_piece(
        &mut self,
        thread: ThreadId,
        lock: LockId,
        (from_ns, to_ns): (u64, u64),
        released: bool,
    ) {
        let earlier = self.pieces.get(&thread).filter(|pieces| pieces.lock == lock);
        let resumed_ns = earlier
            .and_then(|p| p.paused_ns)
            .filter(|ns| from_ns.saturating_sub(*ns) < RESUMED_WITHIN_NS);
        let began_ns =
            earlier.filter(|_| resumed_ns.is_some()).map_or(from_ns, |pieces| pieces.began_ns);
        self.pieces.insert(
            thread,
            Pieces { lock, began_ns, resumed_ns, paused_ns: (!released).then_some(to_ns) },
        );
    }

    /// Ends the waits that are still open, and numbers the locks afresh, in `spans` too.
    pub fn summarize(mut self, open: &[OpenWait], spans: Option<&mut Vec<Span>>) -> Summary {
        let (mut deadlocks, open_spans) = self.close(open);
        self.stackless.share_out(&mut self.off_cpu, &mut self.run_queue, &mut self.locks);
        let mut waited_ns: FxHashMap<LockId, f64> = FxHashMap::default();
        for (key, _, weight) in self.off_cpu.rows() {
            if let Cause::Lock(lock) = key.cause {
                *waited_ns.entry(self.locks.canonical(lock)).or_default() += weight.value;
            }
        }
        let holders = self.holders.settle(&mut self.locks, &waited_ns, &self.off_cpu);
        // A semaphore that nobody posts is a place to idle in.
        waited_ns.retain(|lock, _| {
            self.locks.kind(*lock) != LockKind::Semaphore || self.locks.was_posted(*lock)
        });
        let (mut locks, new_ids) = self.locks.list(waited_ns.keys().copied());
        let renumber = |cause: Cause| match cause {
            Cause::Lock(lock) => {
                new_ids[lock.0 as usize].map_or(Cause::Wait(WaitReason::Condition), Cause::Lock)
            }
            other => other,
        };
        let renumbered = |ledger: &Ledger| {
            ledger.map(|key, weight| Some((Key { cause: renumber(key.cause), ..key }, weight)))
        };
        for wait in locks.iter_mut().flat_map(|lock| &mut lock.holder_waits) {
            wait.cause = renumber(wait.cause);
        }
        for stuck in deadlocks.iter_mut().flat_map(|deadlock| &mut deadlock.cycle) {
            stuck.waits_for = new_ids[stuck.waits_for.0 as usize].unwrap_or_default();
        }
        if let Some(spans) = spans {
            spans.extend(open_spans);
            spans.iter_mut().for_each(|span| span.cause = renumber(span.cause));
        }
        let holders = renumbered(&holders)
            .map(|key, weight| matches!(key.cause, Cause::Lock(_)).then_some((key, weight)));
        let (off_cpu, wakers) = (renumbered(&self.off_cpu), renumbered(&self.wakers));
        Summary { off_cpu, run_queue: self.run_queue, wakers, holders, locks, deadlocks }
    }
}
