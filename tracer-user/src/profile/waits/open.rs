//! Waits that have not ended. No wake-up tells who holds their locks, but an owner field may.

use super::classify::Waiter;
use super::holders::{Interval, Reported, Waker};
use super::{WaitSums, Waits, is_taken};
use crate::capture::{Cause, Deadlock, DeadlockedThread, LockKind, Request, Span, ThreadId};
use crate::observation::{OffCpu, Owner};
use crate::profile::stacks::{
    HELD_BY_READERS, HOLDER_EXITED, HOLDER_IN_PARENT, HOLDER_RUNNING, HOLDER_UNKNOWN,
};
use rustc_hash::FxHashMap;
use stalltrace_common::records::WaitClass;

/// Threads are read one after another, so a cycle of younger waits may never have existed.
const DEADLOCK_AGE_NS: u64 = 100_000_000;

/// An open wait. Its times count from the start of the recording.
pub struct Unfinished<'a> {
    pub waiter: Waiter<'a>,
    pub interval: OffCpu,
    pub owners: &'a [(u64, Owner)],
    /// The root of the tree that it waits in, if its server tells that.
    pub blocker: Option<(ThreadId, Request)>,
}

impl Waits {
    pub(super) fn close(
        &mut self,
        sums: &mut WaitSums,
        open: &[Unfinished],
        start_ns: u64,
    ) -> (Vec<Deadlock>, Vec<Span>) {
        let mut blocked: FxHashMap<ThreadId, Reported> = FxHashMap::default();
        let mut spans = Vec::new();
        for Unfinished { waiter, interval: off_cpu, .. } in open {
            let (thread, stack) =
                (waiter.thread, Some(waiter.stack).filter(|stack| is_taken(*stack)));
            if let Cause::Lock(lock) = self.cause(waiter)
                && self.locks.kind(lock).is_transactional()
            {
                self.note_piece(thread, lock, (off_cpu.since_ns, off_cpu.woken_ns), true);
            }
            let cause = self.add_interval(sums, waiter, *off_cpu);
            if off_cpu.is_still_blocked() && cause != Cause::None {
                let (since_ns, until_ns) =
                    (start_ns + off_cpu.since_ns, start_ns + off_cpu.woken_ns);
                let interval = Interval { since_ns, until_ns, gap_ns: 1, times: 1, start_ns };
                blocked.insert(thread, Reported { thread, cause, stack, interval });
                self.holders.remember(blocked[&thread]);
                let (start_ns, duration_ns) = (off_cpu.since_ns, until_ns - since_ns);
                spans.push(Span {
                    thread,
                    start_ns,
                    duration_ns,
                    cause,
                    stack,
                    waker: None,
                    inferred: true,
                });
            }
        }
        let mut waits_for: FxHashMap<ThreadId, (DeadlockedThread, ThreadId)> = FxHashMap::default();
        let mut oldest_first: Vec<&Unfinished> = open.iter().collect();
        oldest_first.sort_by_key(|wait| wait.interval.since_ns);
        for Unfinished { waiter, interval: off_cpu, owners, blocker } in oldest_first {
            let Some(&wait @ Reported { cause: Cause::Lock(lock), .. }) =
                blocked.get(&waiter.thread)
            else {
                continue;
            };
            let age_ns = off_cpu.woken_ns - off_cpu.since_ns;
            // It is no more than a turn in the queue, which the lock's other waits speak for.
            if age_ns < DEADLOCK_AGE_NS && self.locks.was_posted(lock) {
                continue;
            }
            let owner_at = self.locks.owner_at(lock);
            let owner =
                owners.iter().find(|(at, _)| Some(*at) == owner_at).map(|(_, owner)| *owner);
            // A lock that is being passed on has no owner for a moment, so only one that is stuck tells.
            let is_stuck = age_ns >= DEADLOCK_AGE_NS && owner_at.is_some();
            let blocker = blocker.filter(|_| self.locks.kind(lock).is_transactional());
            let request = blocker.map(|(_, request)| request).unwrap_or_default();
            let (holder, stack) = match owner.or(blocker.map(|(root, _)| Owner::Thread(root))) {
                Some(Owner::Thread(owner)) => (
                    Some(owner),
                    blocked.get(&owner).and_then(|wait| wait.stack).unwrap_or(HOLDER_RUNNING),
                ),
                Some(Owner::InParent) if is_stuck => (Some(waiter.thread), HOLDER_IN_PARENT),
                Some(Owner::Exited) if is_stuck => (Some(waiter.thread), HOLDER_EXITED),
                None if is_stuck
                    && self.locks.kind(lock) == LockKind::Rwlock
                    && !waiter.class.has(WaitClass::SHARED) =>
                {
                    (Some(waiter.thread), HELD_BY_READERS)
                }
                _ => (None, HOLDER_UNKNOWN),
            };
            self.holders.add_lock_wait(
                &mut sums.holders,
                &self.locks,
                wait,
                Waker { thread: holder, stack, request },
            );
            if let Some(Owner::Thread(owner)) = owner.filter(|_| age_ns >= DEADLOCK_AGE_NS) {
                let stuck = DeadlockedThread {
                    thread: waiter.thread,
                    stack: waiter.stack,
                    waits_for: lock,
                };
                waits_for.insert(waiter.thread, (stuck, owner));
            }
        }
        (cycles(waits_for), spans)
    }
}

fn cycles(mut waits_for: FxHashMap<ThreadId, (DeadlockedThread, ThreadId)>) -> Vec<Deadlock> {
    let mut found = Vec::new();
    while let Some(mut next) = waits_for.keys().min().copied() {
        let mut path = Vec::new();
        while let Some((stuck, owner)) = waits_for.remove(&next) {
            path.push(stuck);
            next = owner;
        }
        if let Some(first) = path.iter().position(|stuck| stuck.thread == next) {
            found.push(Deadlock { cycle: path.split_off(first) });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_leaves_out_those_who_only_queue_behind_it() {
        let edge = |(thread, owner)| {
            (
                ThreadId(thread),
                (
                    DeadlockedThread { thread: ThreadId(thread), ..Default::default() },
                    ThreadId(owner),
                ),
            )
        };
        let found = cycles(
            [(0, 1), (1, 2), (2, 1), (3, 2), (4, 9), (5, 5)].map(edge).into_iter().collect(),
        );
        let threads = |deadlock: &Deadlock| {
            deadlock.cycle.iter().map(|stuck| stuck.thread.0).collect::<Vec<_>>()
        };
        assert_eq!(found.iter().map(threads).collect::<Vec<_>>(), [vec![1, 2], vec![5]]);
    }
}
