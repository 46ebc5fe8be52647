//! Who held a lock while others waited for it.
//!
//! Whoever wakes a waiter is releasing the lock, and has held it since the release before. So a
//! wait is cut at every release of its lock, and each piece goes to the release that ends it.
//! One slow holder then gets the time of all who queued behind it, not only of the first.
//! This needs no owner field. Of an rwlock's readers only the last wakes anybody, so it is the holder.

use super::charges::{Charges, Hold, Overlap};
use super::locks::Locks;
use super::wake::{Interval, RESUMED_WITHIN_NS, Reported, Waker};
use crate::capture::{Cause, LockId, LockKind, StackId, ThreadId};
use crate::profile::stacks::HOLDER_UNKNOWN;
use crate::profile::weights::Key;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::WaitClass;
use std::collections::VecDeque;

/// A lock with a longer queue keeps more, since its last waiter spans a release for each of the others.
const FEWEST_RELEASES_KEPT: usize = 256;
const WAITS_KEPT: usize = 64;
const MOST_STACKS_KEPT: usize = 20_000;
const UNCLAIMED_KEPT: usize = 1024;

#[derive(Clone)]
struct Release {
    hold: Hold,
    /// From the release before.
    interval: Interval,
    /// The waiting that spanned all of that and is not yet charged, of short and of long waits. Adding it up
    /// here keeps a queue of n threads from taking n² charges.
    pending_ns: [u64; 2],
}

impl Release {
    fn flush(&mut self, charges: &mut Charges) {
        for (is_long, ns) in [false, true].into_iter().zip(std::mem::take(&mut self.pending_ns)) {
            charges.add(&self.hold, Interval { is_long, ..self.interval }, ns);
        }
    }
}

#[derive(Clone, Default)]
struct History {
    releases: VecDeque<Release>,
    /// The most releases that one wait has spanned.
    longest_queue: usize,
    /// Waiting that ended without a release, and belongs to the next one.
    unclaimed: Vec<(ThreadId, Interval)>,
}

impl History {
    /// Charges the parts of a wait up to the last known release, and gives the rest.
    fn cut(&mut self, charges: &mut Charges, wait: Interval) -> Interval {
        let until = |at_ns| self.releases.partition_point(|r| r.interval.until_ns <= at_ns);
        let (spanned, mut rest) = (until(wait.since_ns)..until(wait.until_ns), wait);
        self.longest_queue = self.longest_queue.max(spanned.len());
        for Release { hold, interval, pending_ns } in self.releases.range_mut(spanned) {
            let piece = wait.within(interval.since_ns, interval.until_ns);
            if wait.since_ns <= interval.since_ns {
                pending_ns[usize::from(wait.is_long)] += piece.weight_ns();
            } else {
                charges.add_piece(hold, piece);
            }
            rest.since_ns = interval.until_ns;
        }
        rest
    }

    fn push(&mut self, charges: &mut Charges, hold: Hold, wait: Interval, threads: usize) {
        let since_ns = self.releases.back().map_or(0, |last| last.interval.until_ns);
        if since_ns < wait.until_ns {
            let kept = (2 * self.longest_queue).min(threads).max(FEWEST_RELEASES_KEPT);
            let old = self.releases.drain(..self.releases.len().saturating_sub(kept - 1));
            old.for_each(|mut release| release.flush(charges));
            let interval = Interval { since_ns, ..wait };
            self.releases.push_back(Release { hold, interval, pending_ns: [0; 2] });
        }
    }
}

fn add_unknown(charges: &mut Charges, lock: LockId, (thread, piece): (ThreadId, Interval)) {
    let holder = Key::plain(thread, HOLDER_UNKNOWN).because(Cause::Lock(lock));
    charges.add_piece(&Hold { holder, overlaps: Vec::new() }, piece);
}

#[derive(Clone, Default)]
pub struct Holders {
    histories: FxHashMap<LockId, History>,
    /// The locks whose releases may have waiting that is not yet charged.
    pending: FxHashSet<LockId>,
    recent_waits: FxHashMap<ThreadId, VecDeque<Reported>>,
    /// By a waker's stack and a class: where it waited before such a wake-up. Only that stands in
    /// for a missing stack, since the other waits of the class may be those of idle threads.
    taken: FxHashMap<(StackId, WaitClass), StackId>,
    /// For each thread's latest wait for one of many locks of a name: its end, and who caused most of it.
    causes: FxHashMap<ThreadId, (LockId, u64, Hold)>,
}

impl Holders {
    /// Notes a thread's wait, in case that thread holds a lock meanwhile.
    pub fn remember(&mut self, wait: Reported) {
        let recent = self.recent_waits.entry(wait.thread).or_default();
        recent.drain(..recent.len().saturating_sub(WAITS_KEPT - 1));
        recent.push_back(wait);
    }

    /// The reported waits of a thread during an interval, at whose end it woke another from `stack`.
    fn overlaps(&mut self, thread: ThreadId, stack: StackId, interval: Interval) -> Vec<Overlap> {
        let waits = self.recent_waits.get(&thread).into_iter().flatten().rev();
        let mut overlaps: Vec<Overlap> = Vec::new();
        for wait in waits.take_while(|wait| wait.interval.until_ns > interval.since_ns) {
            let both = interval.within(wait.interval.since_ns, wait.interval.until_ns);
            let like = (stack, wait.class);
            if both.length_ns() > 0 && self.taken.len() < MOST_STACKS_KEPT {
                self.taken.extend(wait.stack.map(|own| (like, own)));
            }
            let blocked = (wait.cause, wait.stack.or_else(|| self.taken.get(&like).copied()));
            let share = both.weight_ns() as f64 / interval.weight_ns().max(1) as f64;
            let new = Overlap { blocked, share, sampled: share / wait.interval.chance() };
            match overlaps.iter_mut().find(|known| known.blocked == blocked) {
                Some(sum) => {
                    (sum.share, sum.sampled) = (sum.share + share, sum.sampled + new.sampled)
                }
                None => overlaps.extend((share > 0.0).then_some(new)),
            }
        }
        overlaps
    }

    /// Notes what the thread that ended a wait at `stack` was doing meanwhile.
    pub fn add_dependency(
        &mut self,
        charges: &mut Charges,
        stack: StackId,
        wait: Interval,
        by: Waker,
    ) {
        let Some(thread) = by.thread else { return };
        let (wait_ns, mut rest) = (wait.weight_ns() as f64, 1.0);
        for Overlap { blocked, share, .. } in self.overlaps(thread, by.stack, wait) {
            charges.add_dependency((stack, by.stack, blocked), share * wait_ns);
            rest -= share;
        }
        charges.add_dependency((stack, by.stack, (Cause::None, None)), rest * wait_ns);
    }

    pub fn add_wait(&mut self, charges: &mut Charges, locks: &Locks, wait: Reported, by: Waker) {
        charges.note_gap(wait.interval.gap_ns);
        let lock = match wait.cause {
            Cause::Lock(lock) if locks.kind(lock) != LockKind::Semaphore => locks.canonical(lock),
            _ => return,
        };
        self.pending.insert(lock);
        let history = self.histories.entry(lock).or_default();
        let (rest, unclaimed) = (history.cut(charges, wait.interval), &mut history.unclaimed);
        let Some(holder) = by.thread else {
            if unclaimed.len() >= UNCLAIMED_KEPT {
                add_unknown(charges, lock, unclaimed.remove(0));
            }
            return unclaimed.push((wait.thread, rest));
        };
        // Among locks that share a name, a release ends only the wait of the thread that it wakes.
        let is_single = locks.is_single(lock);
        let claimed = unclaimed.extract_if(.., |(thread, _)| is_single || *thread == wait.thread);
        // Of a wait in short pieces, only those that span an instant of the grid are seen.
        // The widest gap stands for no grid at all.
        let slack_ns = RESUMED_WITHIN_NS + if rest.gap_ns == u64::MAX { 0 } else { rest.gap_ns };
        let (mut pieces, mut whole) = (vec![rest], rest);
        for (thread, piece) in claimed.collect::<Vec<_>>().into_iter().rev() {
            if whole.since_ns.saturating_sub(piece.until_ns) < slack_ns {
                whole.since_ns = whole.since_ns.min(piece.since_ns);
                pieces.push(piece);
            } else {
                add_unknown(charges, lock, (thread, piece));
            }
        }
        // While the holder itself waited for another lock of this name, that one's holder is the cause.
        let upstream = self.causes.get(&holder).filter(|(own, ..)| *own == lock).cloned();
        let held_from_ns = upstream.as_ref().map_or(0, |(_, until_ns, _)| *until_ns);
        let hold = Hold {
            holder: Key::plain(holder, by.stack).because(Cause::Lock(lock)).serving(by.request),
            overlaps: self.overlaps(holder, by.stack, whole.within(held_from_ns, u64::MAX)),
        };
        for piece in pieces {
            if let Some((.., cause)) = &upstream {
                charges.add_piece(cause, piece.within(0, held_from_ns));
            }
            charges.add_piece(&hold, piece.within(held_from_ns, u64::MAX));
        }
        if is_single {
            let threads = self.recent_waits.len();
            self.histories.entry(lock).or_default().push(charges, hold, rest, threads);
        } else {
            let is_upstream = held_from_ns > whole.since_ns.midpoint(whole.until_ns);
            let cause = upstream.filter(|_| is_upstream).map_or(hold, |(.., cause)| cause);
            self.causes.insert(wait.thread, (lock, rest.until_ns, cause));
        }
    }

    /// At the end of an epoch.
    pub fn flush(&mut self, charges: &mut Charges) {
        for lock in self.pending.drain() {
            let releases = self.histories.get_mut(&lock).into_iter().flat_map(|h| &mut h.releases);
            releases.filter(|r| r.pending_ns != [0; 2]).for_each(|release| release.flush(charges));
        }
    }

    /// No release will come for the waiting that is still unclaimed.
    pub fn finish(mut self, charges: &mut Charges) {
        self.flush(charges);
        for (lock, history) in self.histories {
            history.unclaimed.into_iter().for_each(|piece| add_unknown(charges, lock, piece));
        }
    }
}
