//! `cpu-bound`: work queues, and one function or statement has most of the CPU time.

use super::facts::{Kind, Leader, Symptom};
use super::judge::{Judge, timed, work_of};
use super::thresholds::{
    BUSY_LOOP_NS, CPU_BOUND, FULL, NOTABLE_MEANWHILE, SLOW_PEER_NS, WAITING_REQUESTS,
};
use super::{Evidence, Finding, event_loop};
use crate::analysis::load::Topic;
use crate::analysis::roles::bare;
use crate::analysis::{Code, Flow, Site, View, heaviest, share};
use crate::programs::{Problem, is_listed};

/// `starvation` is the finding on the run queue, if the targets' own work fills that. It becomes the symptom.
pub fn find(judge: &Judge, starvation: Option<&Finding>) -> Option<Finding> {
    let (samples, process) = (judge.samples_of(Topic::Cpu), judge.process_of(Topic::Cpu));
    let (_, busiest_ns) = heaviest(samples.clone().map(|sample| (sample.thread, sample.value)))?;
    let is_slow = |own: Flow| {
        own.owed() >= WAITING_REQUESTS && own.latency_ns().is_none_or(|ns| ns >= SLOW_PEER_NS)
    };
    let is_saturated = (judge.are_requests_queued() || judge.clients.is_some_and(is_slow))
        && share(busiest_ns, judge.duration_ns) >= FULL;
    // Under --exact most CPU time goes to the probes, and is in no sample.
    if (starvation.is_none() && !is_saturated) || judge.capture.overhead.budget.is_none() {
        return None;
    }
    let weights = timed(samples.clone());
    let work = work_of(&weights).filter(|own| own.share >= CPU_BOUND);
    let (site, own_ns) = match (work, judge.tables(process).is_server()) {
        (Some(work), _) => {
            (judge.main_site(samples)?, (work.share * judge.time_of(Topic::Cpu) as f64) as u64)
        }
        // All of a server's work is under a few functions of its own.
        (None, true) => return None,
        (None, false) => hot_function(judge)?,
    };
    let leader = Leader { code: (&site).into(), share: share(own_ns, judge.work_ns).min(1.0) };
    if leader.share < CPU_BOUND {
        return None;
    }
    let queued_ns = starvation.map_or(0, |own| own.cost_ns);
    let kind = Kind::CpuBound {
        leader,
        queued: starvation.map(|_| judge.figure(View::RunQueue, queued_ns)),
    };
    let facts = judge.with_samples(judge.facts_at(process, Some(&site)), &weights);
    let advice = judge.advise(process, Problem::CpuBound, facts);
    let parts = judge.parts_of(starvation.map(|_| (Topic::Queue, queued_ns)).into_iter().collect());
    let symptoms = parts
        .into_iter()
        .map(|part| Symptom { activity: judge.activity(part.topic), part })
        .collect();
    let finding = Finding::new(kind, process, advice, Evidence::at(View::Cpu, Some(&site)));
    Some(Finding { cost_ns: own_ns + queued_ns, symptoms, work, ..finding })
}

/// A thread that keeps a CPU busy by polling, as when a descriptor is always ready and is never dealt with.
pub fn busy_loop(judge: &Judge) -> Option<Finding> {
    let (thread, cost_ns) =
        heaviest(judge.samples_of(Topic::Cpu).map(|sample| (sample.thread, sample.value)))?;
    let own = || judge.samples_of(Topic::Cpu).filter(move |sample| sample.thread == thread);
    let polls = || {
        own().filter(|sample| {
            judge.names(sample.stack).any(|name| is_listed(event_loop::POLLS, bare(name)))
        })
    };
    let all = judge.capture.flow(&judge.capture.endpoints).total;
    // The census counts no answers on other sockets than TCP's.
    let is_counted = all.round_trip_ns > 0 || all.connections == 0;
    let is_in_vain =
        is_counted && judge.clients.is_some() && cost_ns / all.answers.max(1) >= BUSY_LOOP_NS;
    if !is_in_vain
        || share(cost_ns, judge.duration_ns) < FULL
        || share(polls().map(|own| own.value).sum(), cost_ns) < NOTABLE_MEANWHILE
    {
        return None;
    }
    let (process, site) = (judge.capture[thread].process, judge.main_site(polls())?);
    let advice = judge.advise(process, Problem::BusyLoop, judge.facts_at(process, Some(&site)));
    let kind = Kind::BusyLoop { thread, code: Code::from(&site), answers: all.answers };
    Some(Finding {
        cost_ns,
        ..Finding::new(kind, process, advice, Evidence::at(View::Cpu, Some(&site)))
    })
}

/// The innermost function that most of the time lies under, unless that is the loop in which threads idle.
fn hot_function<'a>(judge: &Judge<'a>) -> Option<(Site<'a>, u64)> {
    let capture = judge.capture;
    let mut path = judge.common_path(judge.samples_of(Topic::Cpu));
    let innermost =
        path.iter().rposition(|frame| capture[*frame].named).unwrap_or(path.len().checked_sub(1)?);
    path.truncate(innermost + 1);
    let is_under = |stack| judge.functions(stack).starts_with(&path);
    if judge.idle_waits().any(|sample| is_under(sample.stack)) {
        return None;
    }
    let ns =
        judge.samples_of(Topic::Cpu).filter(|own| is_under(own.stack)).map(|own| own.value).sum();
    let mut outward = path.iter().rev().map(|frame| &capture[*frame]);
    let frame = outward.next()?;
    let callers = outward.filter(|own| own.named).map(|own| own.name.as_str()).take(2).collect();
    Some((
        Site { name: &frame.name, frame: Some(frame), value: ns, callers, ..Site::default() },
        ns,
    ))
}
