//! Waits that have not ended. No wake-up tells who holds their locks, but an owner field may.

use super::book::{WaitSums, Waits};
use super::classify::Waiter;
use super::wake::{Interval, Reported, Waker};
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

/// Books them as if they had ended, and gives their cycles and their spans.
pub fn close(
    waits: &mut Waits,
    sums: &mut WaitSums,
    open: &[Unfinished],
    start_ns: u64,
) -> (Vec<Deadlock>, Vec<Span>) {
    let (mut blocked, mut spans) = (FxHashMap::default(), Vec::new());
    for Unfinished { waiter, interval: off_cpu, .. } in open {
        let (thread, cause) = (waiter.thread, waits.cause(waiter));
        let span_ns = (off_cpu.since_ns, off_cpu.woken_ns);
        waits.note_piece(thread, cause, span_ns, true);
        waits.add_whole(sums, waiter, *off_cpu);
        if off_cpu.is_still_blocked() && cause != Cause::None {
            let (since_ns, until_ns) = (start_ns + span_ns.0, start_ns + span_ns.1);
            let (stack, class) = (waiter.taken_stack(), waiter.class);
            let interval = Interval::new((since_ns, until_ns), 1, 0, start_ns);
            blocked.insert(thread, Reported { thread, cause, stack, class, interval });
            waits.holders.remember(blocked[&thread]);
            spans.push(Span { inferred: true, ..waiter.span(cause, span_ns) });
        }
    }
    let (Waits { locks, holders, .. }, mut waits_for) = (waits, FxHashMap::default());
    let mut oldest_first: Vec<&Unfinished> = open.iter().collect();
    oldest_first.sort_by_key(|wait| wait.interval.since_ns);
    for Unfinished { waiter, owners, blocker, .. } in oldest_first {
        let thread = waiter.thread;
        let Some(&wait @ Reported { cause: Cause::Lock(lock), .. }) = blocked.get(&thread) else {
            continue;
        };
        let is_old = wait.interval.length_ns() >= DEADLOCK_AGE_NS;
        // It is no more than a turn in the queue, which the lock's other waits speak for.
        if !is_old && locks.was_posted(lock) {
            continue;
        }
        let (kind, owner_at) = (locks.kind(lock), locks.owner_at(lock));
        let owner = owners.iter().find(|(at, _)| Some(*at) == owner_at).map(|(_, owner)| *owner);
        // A lock that is being passed on has no owner for a moment, so only one that is stuck tells.
        let is_stuck = is_old && owner_at.is_some();
        let has_readers = kind == LockKind::Rwlock && !waiter.class.has(WaitClass::SHARED);
        let blocker = blocker.filter(|_| kind.is_transactional());
        let stack_of = |owner| blocked.get(&owner).and_then(|wait| wait.stack);
        let (holder, stack) = match owner.or(blocker.map(|(root, _)| Owner::Thread(root))) {
            Some(Owner::Thread(owner)) => (Some(owner), stack_of(owner).unwrap_or(HOLDER_RUNNING)),
            Some(Owner::InParent) if is_stuck => (Some(thread), HOLDER_IN_PARENT),
            Some(Owner::Exited) if is_stuck => (Some(thread), HOLDER_EXITED),
            None if is_stuck && has_readers => (Some(thread), HELD_BY_READERS),
            _ => (None, HOLDER_UNKNOWN),
        };
        let request = blocker.map(|(_, request)| request).unwrap_or_default();
        holders.add_wait(&mut sums.charges, locks, wait, Waker { thread: holder, stack, request });
        if let Some(Owner::Thread(owner)) = owner.filter(|_| is_old) {
            let stuck = DeadlockedThread { thread, stack: waiter.stack, waits_for: lock };
            waits_for.insert(thread, (stuck, owner));
        }
    }
    (cycles(waits_for), spans)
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
        let edges = [[0, 1], [1, 2], [2, 1], [3, 2], [4, 9], [5, 5]].map(|edge| {
            let [thread, owner] = edge.map(ThreadId);
            (thread, (DeadlockedThread { thread, ..Default::default() }, owner))
        });
        let threads = |found: &Deadlock| Vec::from_iter(found.cycle.iter().map(|s| s.thread.0));
        let found = cycles(edges.into_iter().collect());
        assert_eq!(found.iter().map(threads).collect::<Vec<_>>(), [vec![1, 2], vec![5]]);
    }
}
