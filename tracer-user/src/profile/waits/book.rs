//! Books each wait and each wake-up in the current epoch.

use super::charges::Charges;
use super::classify::{Waiter, classify};
use super::holders::Holders;
use super::locks::{Durations, Locks};
use super::stackless::{Classes, Stackless, Taken, Times};
use super::wake::{Interval, RESUMED_WITHIN_NS, Reported, Waker};
use crate::capture::{Cause, LockId, ProcessId, Span, StackId, ThreadId};
use crate::observation::OffCpu;
use crate::profile::estimate::Weight;
use crate::profile::longest::Longest;
use crate::profile::stacks::NOT_SAMPLED;
use crate::profile::weights::{Key, Weights};
use rustc_hash::FxHashMap;
use stalltrace_common::records::{LONG_WAIT_NS, Sum, WaitClass, wait_bucket};

const MOST_CAUSES_CACHED: usize = 100_000;

/// Waits that are alike, and were not reported on their own.
#[derive(Clone, Copy, Default)]
pub struct ShortWaits {
    pub blocked: Weight,
    pub queued: Weight,
    pub throttled: Weight,
    /// That of their lengths.
    pub bucket: u8,
    pub max_ns: u64,
    /// The odds against their stack being taken.
    pub stack_odds: f64,
}

impl ShortWaits {
    pub fn new(sum: &Sum, bucket: u8) -> ShortWaits {
        let [blocked, queued] = [sum.value, sum.queued_ns].map(|ns| Weight::seen(sum.count, ns));
        let stack_odds = sum.count_passed_over as f64 / sum.count.max(1) as f64;
        let throttled = Weight::seen(0, sum.throttled_ns);
        ShortWaits { blocked, queued, throttled, bucket, max_ns: sum.max, stack_odds }
    }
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

/// An epoch's part.
#[derive(Clone, Default)]
pub struct WaitSums {
    pub(super) times: Times,
    pub(super) stackless: Stackless,
    pub(super) wakers: Weights,
    pub(super) charges: Charges,
    pub(super) long_waits: Longest<Span>,
    pub(super) durations: FxHashMap<LockId, Durations>,
}

impl WaitSums {
    pub fn merge(&mut self, other: &WaitSums) {
        self.times.merge(&other.times);
        self.stackless.merge(&other.stackless);
        self.wakers.merge(&other.wakers);
        self.charges.merge(&other.charges);
        self.long_waits.merge(&other.long_waits);
        for (lock, durations) in &other.durations {
            self.durations.entry(*lock).or_default().merge(durations);
        }
    }

    /// Some waits and wake-ups went by while the hooks were away.
    pub fn note_unhooked(&mut self) {
        for weights in [&mut self.times.off_cpu, &mut self.times.run_queue, &mut self.wakers] {
            weights.estimated = true;
        }
        self.charges.note_gap(u64::MAX);
    }

    /// Only locks keep the lengths of their waits.
    fn add_durations(&mut self, cause: Cause, bucket: u8, count: f64, max_ns: u64) {
        if let Cause::Lock(lock) = cause {
            self.durations.entry(lock).or_default().add(bucket, count, max_ns);
        }
    }

    /// The tables and the key for a wait. If it has a stack, it is a sample for those that have none.
    fn place(
        &mut self,
        key: Key,
        class: StackId,
        taken: Taken,
        sample: Option<Weight>,
    ) -> (&mut Times, Key) {
        if let Some(sample) = sample.filter(|sample| !sample.is_zero()) {
            self.stackless.add_sample((class, taken, Key { label: None, ..key }), sample);
        }
        let by_class = Key { stack: class, cause: Cause::None, ..key };
        match (key.stack, taken) {
            (NOT_SAMPLED, Taken::Whole) => (&mut self.stackless.whole, by_class),
            (NOT_SAMPLED, _) => (&mut self.stackless.short, by_class),
            _ => (&mut self.times, key),
        }
    }
}

/// What one wait tells about later ones.
#[derive(Clone, Default)]
pub struct Waits {
    pub(super) classes: Classes,
    pub(super) locks: Locks,
    pub(super) holders: Holders,
    causes: FxHashMap<(ProcessId, WaitClass, StackId), Cause>,
    pieces: FxHashMap<ThreadId, Pieces>,
}

impl Waits {
    /// For a wait without a stack: that of the like waits which had one.
    pub fn cause(&mut self, waiter: &Waiter) -> Cause {
        if waiter.class.has(WaitClass::PREEMPTED) {
            return Cause::None;
        }
        if waiter.taken_stack().is_none()
            && let Some(cause) = self.classes.usual_cause(waiter, &self.locks)
        {
            return cause;
        }
        if self.causes.len() >= MOST_CAUSES_CACHED {
            self.causes.clear();
        }
        let key = (waiter.process, waiter.class, waiter.stack);
        *self.causes.entry(key).or_insert_with(|| match classify(waiter) {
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

    pub fn add_short(
        &mut self,
        sums: &mut WaitSums,
        waiter: &Waiter,
        waits: ShortWaits,
        at_ns: u64,
    ) {
        let ShortWaits { blocked, queued, throttled, bucket, max_ns, stack_odds } = waits;
        let (cause, is_preemption) = (self.cause(waiter), waiter.class.has(WaitClass::PREEMPTED));
        if !blocked.is_zero() {
            sums.add_durations(cause, bucket, blocked.count, max_ns);
        }
        let (taken, others) =
            if stack_odds > 0.0 { (Taken::ByChance, stack_odds) } else { (Taken::Surely, 1.0) };
        let sample =
            waiter.taken_stack().map(|_| match if is_preemption { queued } else { blocked } {
                // A part of unattributed time has the variance of the samples behind it.
                part if part.inferred > 0.0 => part.times(others),
                seen => seen.standing_for(others),
            });
        if waiter.stack != NOT_SAMPLED && taken == Taken::ByChance {
            sums.times.off_cpu.estimated |= blocked.value > 0.0;
            sums.times.run_queue.estimated = true;
        }
        let (times, key) =
            sums.place(waiter.key(cause), self.classes.note(waiter, cause), taken, sample);
        if !is_preemption {
            times.off_cpu.add(key, at_ns, blocked);
        }
        let key = Key::plain(key.thread, key.stack).serving(key.request);
        times.run_queue.add(key, at_ns, queued);
        times.run_queue.add(key.because(Cause::Throttled), at_ns, throttled);
    }

    /// Takes a wait that was reported on its own, and gives its cause.
    pub fn add_whole(&mut self, sums: &mut WaitSums, waiter: &Waiter, interval: OffCpu) -> Cause {
        let OffCpu { since_ns, woken_ns, running_ns, throttled_ns } = interval;
        let (cause, blocked_ns) = (self.cause(waiter), woken_ns - since_ns);
        if blocked_ns >= LONG_WAIT_NS {
            let span = waiter.span(cause, (since_ns, woken_ns));
            span.stack.into_iter().for_each(|stack| sums.long_waits.add(stack, blocked_ns, span));
            sums.charges.note_long_wait(cause, (since_ns, woken_ns));
        }
        let earlier = self.pieces.get(&waiter.thread).filter(|p| Cause::Lock(p.lock) == cause);
        let earlier =
            earlier.and_then(|p| Some((p.began_ns, p.resumed_ns.filter(|ns| *ns <= since_ns)?)));
        // The earlier pieces have turned out to be the first part of this wait.
        if let Some((began_ns, resumed_ns)) = earlier {
            sums.add_durations(cause, wait_bucket(resumed_ns - began_ns), -1.0, 0);
        }
        if blocked_ns > 0 {
            let whole_ns = earlier.map_or(blocked_ns, |(began_ns, _)| woken_ns - began_ns);
            sums.add_durations(cause, wait_bucket(whole_ns), 1.0, whole_ns);
        }
        let sample = waiter.taken_stack().map(|_| Weight::seen(1, blocked_ns).standing_for(1.0));
        let class = self.classes.note(waiter, cause);
        let (Times { off_cpu, run_queue }, key) =
            sums.place(waiter.key(cause), class, Taken::Whole, sample);
        off_cpu.spread(key, (since_ns, woken_ns), Weight::seen(0, blocked_ns));
        off_cpu.add(key, since_ns, Weight::seen((earlier.is_none() && blocked_ns > 0).into(), 0));
        let (key, queued) =
            (Key::plain(key.thread, key.stack).serving(key.request), (woken_ns, running_ns));
        run_queue.add(key, woken_ns, Weight::seen((running_ns > woken_ns).into(), 0));
        run_queue.spread(key, queued, Weight::seen(0, running_ns - woken_ns - throttled_ns));
        run_queue.spread(key.because(Cause::Throttled), queued, Weight::seen(0, throttled_ns));
        cause
    }

    /// Takes a sampled wake-up, and gives the wait's span.
    pub fn add_wake(
        &mut self,
        sums: &mut WaitSums,
        waiter: &Waiter,
        interval: Interval,
        by: Waker,
    ) -> Span {
        let (thread, cause) = (waiter.thread, self.cause(waiter));
        let key = Key::plain(by.thread.unwrap_or(thread), by.stack).because(cause);
        sums.wakers.spread(
            key.serving(by.request),
            interval.span_ns(),
            interval.weigh(interval.weight_ns()),
        );
        sums.wakers.estimated |= interval.is_sampled();
        if let Cause::Lock(lock) = cause {
            self.locks.note_wake(lock, waiter, by);
        }
        self.note_piece(thread, cause, interval.span_ns(), by.thread.is_some());
        let stack = waiter.taken_stack();
        if !matches!(cause, Cause::Lock(lock) if !self.locks.may_be_idle(lock))
            && let Some(stack) = stack.or_else(|| self.classes.usual_stack(waiter))
        {
            self.holders.add_dependency(&mut sums.charges, stack, interval, by);
        }
        let wait = Reported { thread, cause, stack, class: waiter.class, interval };
        self.holders.remember(wait);
        self.holders.add_wait(&mut sums.charges, &self.locks, wait, by);
        Span { waker: by.thread, ..waiter.span(cause, interval.span_ns()) }
    }

    pub(super) fn note_piece(
        &mut self,
        thread: ThreadId,
        cause: Cause,
        span_ns: (u64, u64),
        released: bool,
    ) {
        if let Cause::Lock(lock) = cause
            && self.locks.kind(lock).is_transactional()
        {
            let is_resumed = |ns: u64| span_ns.0.saturating_sub(ns) < RESUMED_WITHIN_NS;
            let earlier = self.pieces.get(&thread).filter(|pieces| pieces.lock == lock);
            let earlier = earlier.filter(|pieces| pieces.paused_ns.is_some_and(is_resumed));
            let (began_ns, resumed_ns) =
                earlier.map_or((span_ns.0, None), |p| (p.began_ns, p.paused_ns));
            let paused_ns = (!released).then_some(span_ns.1);
            self.pieces.insert(thread, Pieces { lock, began_ns, resumed_ns, paused_ns });
        }
    }

    pub fn end_epoch(&mut self, sums: &mut WaitSums) {
        self.holders.flush(&mut sums.charges);
    }
}
