//! Makes the capture's tables and lists of waits from an epoch.

use super::book::{WaitSums, Waits};
use super::open::{self, Unfinished};
use super::stackless::Times;
use crate::capture::{Cause, Deadlock, Dependency, Lock, Span, WaitReason};
use crate::profile::capacity::fit_to_slices;
use crate::profile::weights::Weights;
use std::ops::Range;

pub struct WaitSummary {
    pub off_cpu: Weights,
    pub run_queue: Weights,
    pub wakers: Weights,
    pub holders: Weights,
    pub locks: Vec<Lock>,
    pub deadlocks: Vec<Deadlock>,
    pub dependencies: Vec<Dependency>,
    pub long_waits: Vec<Span>,
}

/// Ends the waits that are still open, and numbers the locks afresh, in the `timeline` too.
pub fn summarize(
    (mut waits, mut sums): (Waits, WaitSums),
    (open, start_ns): (&[Unfinished], u64),
    (span_ns, slice_ns): (&Range<u64>, u64),
    cpu: &mut Weights,
    timeline: &mut Option<Vec<Span>>,
) -> WaitSummary {
    let (mut deadlocks, open_spans) = open::close(&mut waits, &mut sums, open, start_ns);
    let Waits { classes, mut locks, holders, .. } = waits;
    let WaitSums { mut times, stackless, mut wakers, mut charges, long_waits, durations } = sums;
    holders.finish(&mut charges);
    classes.attribute(&stackless, &mut times, &mut locks);
    let Times { mut off_cpu, mut run_queue } = times;
    fit_to_slices([&mut off_cpu, &mut run_queue, cpu], slice_ns, span_ns);

    let waited_ns = off_cpu.totals(|key| locks.of(key.cause));
    let mut holders = charges.holders(&off_cpu, &locks, &waited_ns);
    let blocked_ns = off_cpu.totals(|key| Some(key.thread));
    let length_ns = (span_ns.end - span_ns.start) as f64;
    let awake_ns = |thread| (length_ns - blocked_ns.get(&thread).unwrap_or(&0.0)).max(0.0);
    for (lock, wait) in charges.holder_waits((&holders, &off_cpu), &locks, awake_ns) {
        locks.add_holder_wait(lock, wait);
    }

    let (mut locks, new_ids) = locks.list(waited_ns.into_keys(), &durations);
    let renumber = |cause: Cause| match cause {
        Cause::Lock(lock) => {
            new_ids[lock.0 as usize].map_or(Cause::Wait(WaitReason::Condition), Cause::Lock)
        }
        other => other,
    };
    for (table, only_locks) in [(&mut off_cpu, false), (&mut wakers, false), (&mut holders, true)] {
        for (key, at_ns, weight) in table.extract(|key, _| renumber(key.cause) != key.cause) {
            let cause = renumber(key.cause);
            if !only_locks || matches!(cause, Cause::Lock(_)) {
                table.add(key.because(cause), at_ns, weight);
            }
        }
    }
    for stuck in deadlocks.iter_mut().flat_map(|deadlock| &mut deadlock.cycle) {
        stuck.waits_for = new_ids[stuck.waits_for.0 as usize].unwrap_or_default();
    }
    if let Some(spans) = timeline {
        spans.extend(open_spans);
        spans.sort_by_key(|span| (span.start_ns, span.thread));
    }
    let (mut dependencies, mut long_waits) = (charges.dependencies(), long_waits.list());
    let spans = long_waits.iter_mut().chain(timeline.iter_mut().flatten());
    let blocked = dependencies.iter_mut().map(|dependency| &mut dependency.blocked);
    let blocked = blocked.chain(locks.iter_mut().flat_map(|lock| &mut lock.holder_waits));
    let causes = spans.map(|span| &mut span.cause).chain(blocked.map(|wait| &mut wait.cause));
    causes.for_each(|cause| *cause = renumber(*cause));
    WaitSummary { off_cpu, run_queue, wakers, holders, locks, deadlocks, dependencies, long_waits }
}
