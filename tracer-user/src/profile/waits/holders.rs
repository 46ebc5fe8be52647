//! Who held a lock while others waited for it.
//!
//! Whoever wakes a waiter is releasing the lock, and has held it since the release before. So a
//! wait is cut at every release of its lock, and each piece goes to the release that ends it.
//! One slow holder then gets the time of all who queued behind it, not only of the first.
//! This needs no owner field. Of an rwlock's readers only the last wakes anybody, so it is the holder.
//!
//! Past the budget, a wake-up is reported only if its wait spans an instant of a grid that all
//! threads share. For each instant we then know every waiter and the next release, and each lock's
//! holders are scaled to its exact waiting time.
//!
//! The instants are at most 200 ms apart for locks, and for waits longer than that. Shorter waits of
//! other kinds may get a grid of up to 8 s, so they are undercounted in what a holder waited for.

use super::fit;
use super::locks::Locks;
use crate::capture::{Cause, Dependency, HolderWait, LockId, LockKind, Request, StackId, ThreadId};
use crate::profile::stacks::HOLDER_UNKNOWN;
use crate::profile::weights::{Key, Weight, Weights};
use rustc_hash::FxHashMap;
use stalltrace_common::records::WIDEST_LOCK_GAP_NS;
use std::collections::VecDeque;

const RELEASES_KEPT: usize = 512;
const WAITS_KEPT: usize = 64;
const UNCLAIMED_KEPT: usize = 1024;
const MOST_DEPENDENCIES: usize = 20_000;
/// A lock that was waited for less than this many sampling gaps may well have had no sample.
const MISSABLE_GAPS: f64 = 8.0;

/// A wait as the kernel sampled it: it counts `gap_ns` for each multiple of that which it spans.
#[derive(Clone, Copy)]
pub struct Interval {
    pub since_ns: u64,
    pub until_ns: u64,
    pub gap_ns: u64,
    /// In a window of the hooks, the like waits that it stands for. Otherwise 1.
    pub times: u64,
    /// The start of the recording, on the same clock.
    pub start_ns: u64,
}

impl Interval {
    pub fn is_sampled(&self) -> bool {
        self.gap_ns > 1 || self.times > 1
    }

    /// From the start of the recording.
    pub fn span_ns(&self) -> (u64, u64) {
        (self.since_ns.saturating_sub(self.start_ns), self.until_ns.saturating_sub(self.start_ns))
    }

    pub fn weight_ns(&self) -> u64 {
        (self.until_ns / self.gap_ns).saturating_sub(self.since_ns / self.gap_ns)
            * self.gap_ns
            * self.times
    }

    fn within(&self, from_ns: u64, to_ns: u64) -> Interval {
        Interval {
            since_ns: self.since_ns.max(from_ns),
            until_ns: self.until_ns.min(to_ns),
            ..*self
        }
    }
}

#[derive(Clone, Copy)]
pub struct Waker {
    /// `None` for an interrupt, such as a timeout's, and for a task that is not traced.
    pub thread: Option<ThreadId>,
    pub stack: StackId,
    pub request: Request,
}

#[derive(Clone, Copy)]
pub struct Reported {
    pub thread: ThreadId,
    pub cause: Cause,
    pub stack: Option<StackId>,
    pub interval: Interval,
}

#[derive(Clone)]
struct Release {
    at_ns: u64,
    holder: Key,
    /// The shares of its hold for which the holder was itself blocked.
    blocked: Vec<(Cause, Option<StackId>, f64)>,
}

#[derive(Clone, Default)]
struct History {
    releases: VecDeque<Release>,
    /// Waiting that ended without a release, and belongs to the next one.
    unclaimed: Vec<(ThreadId, Interval)>,
}

/// An epoch's part: the waiting that each holder caused, and what it was itself blocked on.
#[derive(Clone, Default)]
pub struct Charges {
    widest_gap_ns: u64,
    weights: Weights,
    blocked: FxHashMap<(Cause, Cause, Option<StackId>), f64>,
    /// For other waits than a lock's: by the waiter's stack, the waker's, and what that was blocked on.
    dependencies: FxHashMap<(StackId, StackId, Cause, Option<StackId>), f64>,
}

impl Charges {
    pub fn merge(&mut self, other: &Charges) {
        self.widest_gap_ns = self.widest_gap_ns.max(other.widest_gap_ns);
        self.weights.merge(&other.weights, 1.0);
        other.dependencies.iter().for_each(|(key, ns)| self.depend(*key, *ns));
        other.blocked.iter().for_each(|(key, ns)| *self.blocked.entry(*key).or_default() += ns);
    }

    fn depend(&mut self, key: (StackId, StackId, Cause, Option<StackId>), wait_ns: f64) {
        if self.dependencies.len() < MOST_DEPENDENCIES || self.dependencies.contains_key(&key) {
            *self.dependencies.entry(key).or_default() += wait_ns;
        }
    }

    /// Some wake-ups went by while the hooks were away.
    pub fn note_missed_wakes(&mut self) {
        self.widest_gap_ns = WIDEST_LOCK_GAP_NS;
    }

    pub fn dependencies(&self) -> Vec<Dependency> {
        let mut all: Vec<_> = self.dependencies.iter().filter(|(_, ns)| **ns >= 1.0).collect();
        all.sort_by_key(|(key, _)| **key);
        let dependency = |(&(waiter, waker, cause, stack), ns): (_, &f64)| Dependency {
            waiter,
            waker,
            blocked: HolderWait { cause, stack, wait_ns: *ns as u64 },
        };
        all.into_iter().map(dependency).collect()
    }

    fn add(&mut self, release: &Release, piece: Interval) {
        let ((from_ns, to_ns), weight_ns) = (piece.span_ns(), piece.weight_ns());
        if weight_ns > 0 {
            self.weights.spread(
                release.holder,
                from_ns,
                to_ns,
                Weight { count: 0.0, ..Weight::seen(1, weight_ns) },
            );
            for (cause, stack, share) in &release.blocked {
                *self.blocked.entry((release.holder.cause, *cause, *stack)).or_default() +=
                    share * weight_ns as f64;
            }
        }
    }

    fn add_unknown(&mut self, lock: LockId, (thread, piece): (ThreadId, Interval)) {
        let holder = Key { cause: Cause::Lock(lock), ..Key::plain(thread, HOLDER_UNKNOWN) };
        self.add(&Release { at_ns: 0, holder, blocked: Vec::new() }, piece);
    }
}

#[derive(Clone, Default)]
pub struct Holders {
    histories: FxHashMap<LockId, History>,
    recent_waits: FxHashMap<ThreadId, VecDeque<Reported>>,
    /// For each thread's latest wait for one of many locks of a name: its end, and who caused most of it.
    causes: FxHashMap<ThreadId, (LockId, u64, Release)>,
}

impl Holders {
    /// Notes a thread's wait, in case that thread holds a lock meanwhile.
    pub fn remember(&mut self, wait: Reported) {
        let recent = self.recent_waits.entry(wait.thread).or_default();
        recent.drain(..recent.len().saturating_sub(WAITS_KEPT - 1));
        recent.push_back(wait);
    }

    /// Notes what the thread that ended a wait at `stack` was doing meanwhile.
    pub fn add_dependency(
        &self,
        charges: &mut Charges,
        stack: StackId,
        interval: Interval,
        waker: Waker,
    ) {
        let Some(thread) = waker.thread else { return };
        let mut shares = blocked_shares(self.recent_waits.get(&thread), interval, |_| true);
        shares.push((Cause::None, None, 1.0 - shares.iter().map(|(.., share)| share).sum::<f64>()));
        for (cause, blocked_at, share) in shares {
            charges.depend(
                (stack, waker.stack, cause, blocked_at),
                share * interval.weight_ns() as f64,
            );
        }
    }

    pub fn add_lock_wait(
        &mut self,
        charges: &mut Charges,
        locks: &Locks,
        wait: Reported,
        waker: Waker,
    ) {
        charges.widest_gap_ns =
            charges.widest_gap_ns.max(wait.interval.gap_ns).min(WIDEST_LOCK_GAP_NS);
        let lock = match wait.cause {
            Cause::Lock(lock) if locks.kind(lock) != LockKind::Semaphore => locks.canonical(lock),
            _ => return,
        };
        let History { releases, unclaimed } = self.histories.entry(lock).or_default();
        let mut rest = wait.interval;
        let first = releases.partition_point(|release| release.at_ns <= rest.since_ns);
        for release in releases.range(first..).take_while(|r| r.at_ns <= wait.interval.until_ns) {
            charges.add(release, rest.within(0, release.at_ns));
            rest.since_ns = release.at_ns;
        }
        let Some(holder) = waker.thread else {
            if unclaimed.len() >= UNCLAIMED_KEPT {
                charges.add_unknown(lock, unclaimed.remove(0));
            }
            return unclaimed.push((wait.thread, rest));
        };
        // Among locks that share a name, a release ends only the wait of the thread that it wakes.
        let single = locks.is_single(lock);
        let mut pieces = vec![rest];
        while let Some(at) =
            unclaimed.iter().rposition(|(thread, _)| single || *thread == wait.thread)
        {
            let (thread, piece) = unclaimed.remove(at);
            let since_ns = pieces.iter().map(|piece| piece.since_ns).min().unwrap_or(0);
            // Of a wait in short pieces, only those that span an instant of the grid are seen.
            // The widest gap stands for no grid at all.
            let gap_ns = if rest.gap_ns == u64::MAX { 0 } else { rest.gap_ns };
            if since_ns.saturating_sub(piece.until_ns) < super::RESUMED_WITHIN_NS + gap_ns {
                pieces.push(piece);
            } else {
                charges.add_unknown(lock, (thread, piece));
            }
        }
        // While the holder itself waited for another lock of this name, that one's holder is the cause.
        let upstream = self.causes.get(&holder).filter(|(own, ..)| *own == lock).cloned();
        let held_from_ns = upstream.as_ref().map_or(0, |(_, until_ns, _)| *until_ns);
        let whole =
            Interval { since_ns: pieces.iter().map(|p| p.since_ns).min().unwrap_or(0), ..rest };
        let hold = whole.within(held_from_ns, u64::MAX);
        let release = Release {
            at_ns: rest.until_ns,
            holder: Key {
                cause: Cause::Lock(lock),
                request: waker.request,
                ..Key::plain(holder, waker.stack)
            },
            blocked: blocked_shares(self.recent_waits.get(&holder), hold, |cause| match cause {
                // It waited for this lock before it held it.
                Cause::Lock(other) => locks.canonical(other) != lock,
                _ => true,
            }),
        };
        for piece in pieces {
            upstream
                .iter()
                .for_each(|(.., cause)| charges.add(cause, piece.within(0, held_from_ns)));
            charges.add(&release, piece.within(held_from_ns, u64::MAX));
        }
        if !single {
            let is_upstream = held_from_ns > whole.since_ns.midpoint(whole.until_ns);
            let cause =
                upstream.filter(|_| is_upstream).map_or(release.clone(), |(.., cause)| cause);
            self.causes.insert(wait.thread, (lock, rest.until_ns, cause));
        }
        if single && releases.back().is_none_or(|last| last.at_ns < release.at_ns) {
            releases.drain(..releases.len().saturating_sub(RELEASES_KEPT - 1));
            releases.push_back(release);
        }
    }

    /// The holders' weights, scaled so that each lock has the time that was waited for it.
    pub fn settle(
        self,
        mut charges: Charges,
        locks: &mut Locks,
        waited_ns: &FxHashMap<LockId, f64>,
        off_cpu: &Weights,
    ) -> Weights {
        for (lock, history) in self.histories {
            history.unclaimed.into_iter().for_each(|piece| charges.add_unknown(lock, piece));
        }
        let lock_of =
            |cause| if let Cause::Lock(lock) = cause { Some(locks.canonical(lock)) } else { None };
        let mut seen_ns: FxHashMap<LockId, f64> = FxHashMap::default();
        for (key, _, weight) in charges.weights.rows() {
            lock_of(key.cause)
                .into_iter()
                .for_each(|lock| *seen_ns.entry(lock).or_default() += weight.value);
        }
        let factor = |cause| {
            lock_of(cause).and_then(|lock| Some(waited_ns.get(&lock)? / seen_ns.get(&lock)?))
        };
        let mut weights = fit::to_waits(charges.weights, off_cpu, lock_of);
        weights.estimated = charges.widest_gap_ns > 1;
        let missable_ns = MISSABLE_GAPS * charges.widest_gap_ns as f64;
        for (key, at_ns, weight) in off_cpu.rows() {
            let unseen =
                |lock: &LockId| !seen_ns.contains_key(lock) && waited_ns[lock] > missable_ns;
            if lock_of(key.cause)
                .filter(unseen)
                .is_some_and(|lock| locks.kind(lock) != LockKind::Semaphore)
            {
                weights.add(
                    Key { cause: key.cause, ..Key::plain(key.thread, HOLDER_UNKNOWN) },
                    at_ns,
                    Weight { count: 0.0, ..weight },
                );
            }
        }
        let scale = |((lock, cause, stack), ns): (_, f64)| {
            Some((
                lock_of(lock)?,
                HolderWait { cause, stack, wait_ns: (ns * factor(lock)?) as u64 },
            ))
        };
        let mut waits: Vec<_> = charges.blocked.into_iter().filter_map(scale).collect();
        waits.sort_by_key(|(_, wait)| std::cmp::Reverse(wait.wait_ns));
        waits.into_iter().for_each(|(lock, wait)| locks.add_holder_wait(lock, wait));
        weights
    }
}

/// What a holder was blocked on during a hold, as shares of it.
fn blocked_shares(
    waits: Option<&VecDeque<Reported>>,
    hold: Interval,
    counts: impl Fn(Cause) -> bool,
) -> Vec<(Cause, Option<StackId>, f64)> {
    let mut shares: Vec<(Cause, Option<StackId>, f64)> = Vec::new();
    let during =
        waits.into_iter().flatten().rev().take_while(|wait| wait.interval.until_ns > hold.since_ns);
    for wait in during.filter(|wait| counts(wait.cause) && hold.weight_ns() > 0) {
        let overlap_ns = hold.within(wait.interval.since_ns, wait.interval.until_ns).weight_ns();
        let share = overlap_ns as f64 / hold.weight_ns() as f64;
        match shares
            .iter_mut()
            .find(|(cause, stack, _)| (*cause, *stack) == (wait.cause, wait.stack))
        {
            Some((.., sum)) => *sum += share,
            None => shares.extend((share > 0.0).then_some((wait.cause, wait.stack, share))),
        }
    }
    shares
}
