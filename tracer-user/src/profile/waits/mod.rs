//! Time off the CPU: why threads waited, for which locks, and who ended it.

mod classify;
mod fit;
mod holders;
mod locks;
mod open;
mod patterns;
mod shares;
mod stackless;

pub use classify::Waiter;
pub use locks::MOST_LOCKS;
pub use open::Unfinished;

use super::longest::Longest;
use super::stacks::{LOST, NOT_SAMPLED};
use super::weights::{Key, Weight, Weights};
use crate::capture::{
    Cause, Deadlock, Dependency, Lock, LockId, LockKind, ProcessId, Span, StackId, ThreadId,
    WaitReason,
};
use crate::observation::OffCpu;
use holders::{Charges, Holders, Reported};
pub use holders::{Interval, Waker};
use locks::{Durations, Locks};
use rustc_hash::FxHashMap;
use stackless::{Stackless, StacklessSums};
use stalltrace_common::records::{LONG_WAIT_NS, Sum, WaitClass, wait_bucket};

const MOST_CAUSES_CACHED: usize = 100_000;
/// A database wakes its waiters to check for deadlocks. A wait that resumes within this goes on.
const RESUMED_WITHIN_NS: u64 = 20_000_000;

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

/// An epoch's part.
#[derive(Clone, Default)]
pub struct WaitSums {
    off_cpu: Weights,
    run_queue: Weights,
    wakers: Weights,
    holders: Charges,
    long_waits: Longest<Span>,
    stackless: StacklessSums,
    durations: FxHashMap<LockId, Durations>,
}

impl WaitSums {
    pub fn merge(&mut self, other: &WaitSums) {
        self.off_cpu.merge(&other.off_cpu, 1.0);
        self.run_queue.merge(&other.run_queue, 1.0);
        self.wakers.merge(&other.wakers, 1.0);
        self.holders.merge(&other.holders);
        self.long_waits.merge(&other.long_waits);
        self.stackless.merge(&other.stackless);
        for (lock, durations) in &other.durations {
            self.durations.entry(*lock).or_default().merge(durations);
        }
    }

    fn note_unseen(&mut self) {
        for weights in [&mut self.off_cpu, &mut self.run_queue, &mut self.wakers] {
            weights.estimated = true;
        }
        self.holders.note_missed_wakes();
    }

    /// Only locks keep the lengths of their waits.
    fn durations_of(&mut self, cause: Cause) -> Option<&mut Durations> {
        let Cause::Lock(lock) = cause else { return None };
        Some(self.durations.entry(lock).or_default())
    }

    /// The tables for a wait's time blocked and its time queued.
    fn tables(&mut self, waiter: &Waiter) -> (&mut Weights, &mut Weights) {
        match waiter.stack {
            NOT_SAMPLED => (&mut self.stackless.off_cpu, &mut self.stackless.run_queue),
            _ => (&mut self.off_cpu, &mut self.run_queue),
        }
    }
}

/// What one wait tells about later ones.
#[derive(Clone, Default)]
pub struct Waits {
    stackless: Stackless,
    locks: Locks,
    holders: Holders,
    causes: FxHashMap<(ProcessId, WaitClass, StackId), Cause>,
    pieces: FxHashMap<ThreadId, Pieces>,
}

pub struct WaitTables {
    pub off_cpu: Weights,
    pub run_queue: Weights,
    pub wakers: Weights,
    pub holders: Weights,
}

pub struct WaitLists {
    pub locks: Vec<Lock>,
    pub deadlocks: Vec<Deadlock>,
    pub dependencies: Vec<Dependency>,
    pub long_waits: Vec<Span>,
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
        if let Some(cause) =
            self.stackless.usual_cause(waiter, &self.locks).filter(|_| !is_taken(waiter.stack))
        {
            return cause;
        }
        if self.causes.len() >= MOST_CAUSES_CACHED {
            self.causes.clear();
        }
        let key = (waiter.process, waiter.class, waiter.stack);
        *self.causes.entry(key).or_insert_with(|| match classify::classify(waiter) {
            Ok(lock) => Cause::Lock(self.locks.intern(lock, waiter)),
            Err(reason) => Cause::Wait(reason),
        })
    }

    pub fn has_merged_locks(&self) -> bool {
        self.locks.has_merged()
    }

    /// Completes "waits for".
    pub fn awaited(&self, cause: Cause) -> String {
        match cause {
            Cause::Lock(lock) => self.locks.describe(lock),
            Cause::Wait(reason) => reason.awaited().to_owned(),
            _ => "a CPU".to_owned(),
        }
    }

    /// Takes a sum of short waits. If it is a share of unseen time, `glimpses` is how many of those
    /// are behind it.
    pub fn add_sum(
        &mut self,
        sums: &mut WaitSums,
        waiter: &Waiter,
        (sum, bucket): (&Sum, u8),
        at_ns: u64,
        glimpses: Option<u32>,
    ) {
        if glimpses.is_some() {
            sums.note_unseen();
        }
        let weight = |count, value| match glimpses {
            Some(observations) => Weight { observations, ..Weight::seen(count, value).inferred() },
            None => Weight::seen(count, value),
        };
        let mut key = waiter.key(self.cause(waiter));
        let durations = if waiter.stack == NOT_SAMPLED {
            key = self.stackless.key(waiter, false, key.cause);
            Some(sums.stackless.durations.entry(key.stack).or_default())
        } else {
            sums.off_cpu.estimated |= sum.value_passed_over > 0;
            sums.run_queue.estimated |= sum.count_passed_over > 0;
            self.stackless.add_example(&mut sums.stackless, waiter, false, key.cause, sum);
            sums.durations_of(key.cause)
        };
        durations
            .into_iter()
            .for_each(|durations| durations.add(bucket, sum.count as i64, sum.max));
        let (off_cpu, run_queue) = sums.tables(waiter);
        if !waiter.class.has(WaitClass::PREEMPTED) {
            off_cpu.add(key, at_ns, weight(sum.count, sum.value));
        }
        run_queue.add(
            Key::plain(key.thread, key.stack).serving(key.request),
            at_ns,
            weight(sum.count, sum.queued_ns),
        );
        if sum.throttled_ns > 0 {
            run_queue.add(
                Key { cause: Cause::Throttled, label: None, ..key },
                at_ns,
                weight(0, sum.throttled_ns),
            );
        }
    }

    /// Takes a wait that was reported on its own, and gives its cause.
    pub fn add_interval(
        &mut self,
        sums: &mut WaitSums,
        waiter: &Waiter,
        interval: OffCpu,
    ) -> Cause {
        let OffCpu { since_ns, woken_ns, running_ns, throttled_ns } = interval;
        let (cause, blocked_ns) = (self.cause(waiter), woken_ns - since_ns);
        let mut key = waiter.key(cause);
        if blocked_ns >= LONG_WAIT_NS && is_taken(key.stack) {
            let (thread, stack) = (key.thread, Some(key.stack));
            let span = Span {
                thread,
                start_ns: since_ns,
                duration_ns: blocked_ns,
                cause,
                stack,
                ..Span::default()
            };
            sums.long_waits.add(key.stack, blocked_ns, span);
        }
        let earlier =
            self.pieces.get(&key.thread).filter(|pieces| Cause::Lock(pieces.lock) == cause);
        let earlier =
            earlier.and_then(|p| Some((p.began_ns, p.resumed_ns.filter(|ns| *ns <= since_ns)?)));
        let whole_ns = earlier.map_or(blocked_ns, |(began_ns, _)| woken_ns - began_ns);
        if waiter.stack == NOT_SAMPLED {
            key = self.stackless.key(waiter, true, cause);
        } else {
            let sum = Sum { count: 1, value: blocked_ns, ..Sum::default() };
            self.stackless.add_example(&mut sums.stackless, waiter, true, cause, &sum);
        }
        if let Some(durations) = sums.durations_of(cause) {
            // The earlier pieces have turned out to be the first part of this wait.
            if let Some((began_ns, resumed_ns)) = earlier {
                durations.add(wait_bucket(resumed_ns - began_ns), -1, 0);
            }
            if blocked_ns > 0 {
                durations.add(wait_bucket(whole_ns), 1, whole_ns);
            }
        }
        let (off_cpu, run_queue) = sums.tables(waiter);
        if blocked_ns > 0 {
            off_cpu.spread(key, since_ns, woken_ns, Weight::seen(0, blocked_ns));
            off_cpu.add(key, since_ns, Weight::seen(earlier.is_none().into(), 0));
        }
        if running_ns > woken_ns {
            let queued = Key::plain(key.thread, key.stack).serving(key.request);
            run_queue.add(queued, woken_ns, Weight::seen(1, 0));
            run_queue.spread(
                queued,
                woken_ns,
                running_ns,
                Weight::seen(0, running_ns - woken_ns - throttled_ns),
            );
        }
        if throttled_ns > 0 {
            let throttled = Key { cause: Cause::Throttled, label: None, ..key };
            run_queue.spread(throttled, woken_ns, running_ns, Weight::seen(0, throttled_ns));
        }
        cause
    }

    /// Takes a sampled wake-up, and gives the wait's span.
    pub fn add_wake(
        &mut self,
        sums: &mut WaitSums,
        waiter: &Waiter,
        interval: Interval,
        waker: Waker,
    ) -> Span {
        let (thread, cause) = (waiter.thread, self.cause(waiter));
        let stack = Some(waiter.stack).filter(|stack| is_taken(*stack));
        let (from_ns, to_ns) = interval.span_ns();
        let key = Key {
            cause,
            request: waker.request,
            ..Key::plain(waker.thread.unwrap_or(thread), waker.stack)
        };
        let weight = Weight { count: 0.0, ..Weight::seen(1, interval.weight_ns()) };
        sums.wakers.spread(key, from_ns, to_ns, weight);
        sums.wakers.estimated |= interval.is_sampled();
        if let Cause::Lock(lock) = cause {
            self.locks.note_wake(lock, waiter, waker);
            if self.locks.kind(lock).is_transactional() {
                self.note_piece(thread, lock, (from_ns, to_ns), waker.thread.is_some());
            }
        }
        let likely_stack = stack.or_else(|| self.stackless.usual_stack(waiter));
        if !matches!(cause, Cause::Lock(lock) if !self.locks.may_be_idle(lock))
            && let Some(stack) = likely_stack
        {
            self.holders.add_dependency(&mut sums.holders, stack, interval, waker);
        }
        let wait = Reported { thread, cause, stack: likely_stack, interval };
        self.holders.remember(wait);
        self.holders.add_lock_wait(&mut sums.holders, &self.locks, wait, waker);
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
    pub fn summarize(
        mut self,
        mut sums: WaitSums,
        open: &[Unfinished],
        start_ns: u64,
        spans: Option<&mut Vec<Span>>,
    ) -> (WaitTables, WaitLists) {
        let (mut deadlocks, open_spans) = self.close(&mut sums, open, start_ns);
        self.stackless.share_out(&mut sums, &mut self.locks);
        let mut dependencies = sums.holders.dependencies();
        let mut waited_ns: FxHashMap<LockId, f64> = FxHashMap::default();
        for (key, _, weight) in sums.off_cpu.rows() {
            if let Cause::Lock(lock) = key.cause {
                *waited_ns.entry(self.locks.canonical(lock)).or_default() += weight.value;
            }
        }
        let holders = self.holders.settle(sums.holders, &mut self.locks, &waited_ns, &sums.off_cpu);
        // A semaphore that nobody posts is a place to idle in.
        waited_ns.retain(|lock, _| {
            self.locks.kind(*lock) != LockKind::Semaphore || self.locks.was_posted(*lock)
        });
        let (mut locks, new_ids) = self.locks.list(waited_ns.keys().copied(), &sums.durations);
        let renumber = |cause: Cause| match cause {
            Cause::Lock(lock) => {
                new_ids[lock.0 as usize].map_or(Cause::Wait(WaitReason::Condition), Cause::Lock)
            }
            other => other,
        };
        let renumbered = |weights: &Weights| {
            weights.map(|key, weight| Some((Key { cause: renumber(key.cause), ..key }, weight)))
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
        let (off_cpu, wakers) = (renumbered(&sums.off_cpu), renumbered(&sums.wakers));
        dependencies.iter_mut().for_each(|d| d.blocked.cause = renumber(d.blocked.cause));
        let mut long_waits = sums.long_waits.list();
        long_waits.iter_mut().for_each(|span| span.cause = renumber(span.cause));
        let tables = WaitTables { off_cpu, run_queue: sums.run_queue, wakers, holders };
        (tables, WaitLists { locks, deadlocks, dependencies, long_waits })
    }
}
