//! `long-wait` and `hang`: a wait inside the work that no other finding knows.

use super::edges::Edges;
use super::facts::{Culprit, Kind};
use super::judge::{Judge, timed};
use super::thresholds::{MOSTLY, NEARLY_ALL, UNEXPLAINED};
use super::{Evidence, Finding, chain};
use crate::analysis::load::Topic;
use crate::analysis::{View, heaviest_first, share};
use crate::capture::{LockKind, Sample, WaitReason};
use crate::programs::{Problem, fact, is_listed};
use rustc_hash::FxHashSet;

/// The libraries' functions that wait for the result of a task.
const FUTURES: &[&str] = &[
    "std::__atomic_futex_unsigned_base::*",
    "std::__future_base::*::wait*",
    "std::__1::__assoc_sub_state::*",
];

pub fn infer(judge: &Judge, edges: &mut Edges) {
    infer_turns(judge, edges);
    infer_unsignalled(judge, edges);
}

/// A condition that nobody signals is behind the other work of its process, if that is stuck too. No wake-up
/// can show it.
fn infer_unsignalled(judge: &Judge, edges: &mut Edges) {
    let is_unended = |topic| {
        let waits: u64 = judge.waits_of(topic).map(|sample| sample.count).sum();
        waits.max(1) <= judge.blocked_throughout(topic)
    };
    let mut parts = judge.parts();
    parts.retain(|(topic, _)| topic.holds_up() && is_unended(*topic));
    for &(topic, ns) in &parts {
        if !matches!(topic, Topic::Wait(_, WaitReason::Condition))
            || !edges.of_part(topic).is_empty()
        {
            continue;
        }
        let is_stuck_outside = |other: &Topic| {
            !matches!(other, Topic::Wait(_, WaitReason::Condition | WaitReason::Sleep))
                && judge.process_of(*other) == judge.process_of(topic)
        };
        if let Some(stuck) = parts.iter().map(|own| own.0).find(is_stuck_outside) {
            edges.infer(topic, stuck, ns);
        }
    }
}

/// Where threads wake each other, as at a pool, those that wait are behind whatever the others are at. Few of
/// the wakers' own waits may have been sampled.
fn infer_turns(judge: &Judge, edges: &mut Edges) {
    for (topic, ns) in judge.parts() {
        let is_pool =
            judge.locks_of(topic).first().is_some_and(|row| row.lock.kind == LockKind::Semaphore);
        if !is_pool && !matches!(topic, Topic::Wait(_, WaitReason::Condition)) {
            continue;
        }
        let threads: FxHashSet<_> = judge.waits_of(topic).map(|sample| sample.thread).collect();
        let own_ns = edges
            .threads(topic)
            .filter(|own| threads.contains(&own.thread))
            .map(|own| own.wait_ns)
            .sum();
        let others = judge
            .load_items()
            .filter(|item| item.topic != topic && threads.contains(&item.sample.thread));
        let others = heaviest_first(others.map(|item| (item.topic, item.sample.value)));
        if let Some(&(doing @ Topic::Wait(..), doing_ns)) = others.first()
            && threads.len() > 1
            && share(own_ns, edges.threads(topic).map(|own| own.wait_ns).sum()) >= MOSTLY
        {
            let part = share(doing_ns, others.iter().map(|own| own.1).sum());
            edges.infer(topic, doing, (part * ns as f64) as u64);
        }
    }
}

/// For time that is not known to be work.
pub fn unexplained(judge: &Judge, topic: Topic) -> Option<Finding> {
    let (process, site) = (judge.process_of(topic), judge.main_site(judge.samples_of(topic))?);
    let advice = judge.advise(process, Problem::Unexplained, judge.facts_at(process, Some(&site)));
    let finding =
        Finding::new(Kind::Unexplained, process, advice, Evidence::at(View::Load, Some(&site)));
    // One thread that sleeps beside others is seldom what a service waits for.
    let ns = judge.time_of(topic);
    let is_many = share(ns, judge.duration_ns) >= 1.5
        || judge.capture.threads.len() == 1
        || judge.are_requests_queued();
    let is_large = is_many && judge.load_reaches(UNEXPLAINED, judge.items(topic));
    is_large.then(|| Finding { is_secondary: !judge.are_requests_queued(), ..finding })
}

pub fn find(judge: &Judge, edges: &Edges, topic: Topic, reason: WaitReason) -> Option<Finding> {
    let (step, process) = (chain::step(judge, edges, topic)?, judge.process_of(topic));
    let site = judge.main_site(judge.samples_of(topic));
    let is_outside = !matches!(step.culprit, Some(Culprit::Thread { .. }));
    // A timer ends by itself. A wait on a condition may time out, and begin anew.
    let times_out = reason == WaitReason::Condition
        && edges.of_part(topic).is_empty()
        && times_out(judge, topic);
    let is_answering = judge.clients.is_some_and(|own| {
        own.latency_ns().is_some() && 2 * own.total.answered_ns > own.total.owed_ns
    });
    let is_unended = (step.waits.max(1) <= step.throughout
        || (times_out && step.throughout > 0 && !is_answering))
        && reason != WaitReason::Sleep;
    let are_others_idle = share(step.time.value, judge.load_ns) >= NEARLY_ALL;
    let is_future =
        |sample: &Sample| judge.names(sample.stack).any(|name| is_listed(FUTURES, name));
    let thread_function = |sample: &Sample| judge.functions(sample.stack).first().copied();
    let own = judge.waits_of(topic).next().and_then(thread_function);
    let starves_pool = step.throughout > 1
        && judge.waits_of(topic).all(is_future)
        && judge.idle_waits().all(|idle| thread_function(idle) != own);
    let facts = judge
        .with_samples(judge.facts_at(process, site.as_ref()), &timed(judge.samples_of(topic)))
        .with(fact::WAIT, is_outside.then(|| reason.name()))
        .flag(fact::TERMINAL, judge.is_on_terminal(topic))
        .flag(fact::TIMES_OUT, times_out && !is_unended)
        .flag(fact::STARVED_POOL, is_unended && starves_pool)
        .flag(fact::FORSAKEN, is_unended && are_others_idle && reason == WaitReason::Condition);
    let kind = if is_unended {
        Kind::UnendedWait { are_others_idle, starves_pool }
    } else {
        Kind::Wait { times_out }
    };
    let advice = judge.advise(process, Problem::Wait, judge.with_outsider(facts, &step));
    Some(Finding::new(kind, process, advice, Evidence::at(View::Load, site.as_ref())))
}

/// Whether wake-ups were seen to end these waits, and all came from interrupts.
fn times_out(judge: &Judge, topic: Topic) -> bool {
    let threads: FxHashSet<_> =
        judge.waits_of(topic).map(|sample| (sample.thread, sample.cause)).collect();
    let mut wakers = judge
        .samples(View::Wakers)
        .filter(|(own, _)| threads.contains(&(own.thread, own.cause)))
        .peekable();
    wakers.peek().is_some() && wakers.all(|(own, _)| judge.functions(own.stack).is_empty())
}
