//! `cpu-starvation` and `cpu-throttling`: threads are ready to run, and may not.

use super::judge::FULL;
use super::{Evidence, Finding, Judge, MS, Portion, Rank, code};
use crate::analysis::load::Topic;
use crate::analysis::quantity::{counted, percent, time};
use crate::analysis::{View, share};
use crate::capture::{Cause, Gauge};
use crate::programs::{Facts, Problem, fact};

const MOST_NEIGHBOURS: usize = 3;

pub fn starvation(judge: &Judge) -> Option<Finding> {
    // The queue after the waits of another finding is that finding's.
    let explained =
        judge.costs.iter().filter(|cost| judge.is_large(cost)).map(|cost| cost.queued_ns);
    let wait_ns = judge.run_queue.waiting_ns.saturating_sub(explained.sum());
    // Threads queue for a moment even beside idle CPUs, so the fuller those are, the less it takes.
    let of_duration = match judge.cpus_used() {
        Some(FULL..) => 0.1,
        Some(0.7..) | None => 0.3,
        Some(_) => 1.0,
    };
    let of_work = if judge.is_crowded_out() { 0.2 } else { 0.4 };
    let is_episode = judge.cost(Topic::Queue).is_some_and(|cost| cost.is_episode);
    // Throttled threads are all let go at once, and then queue behind each other.
    let throttled = judge.run_queue.throttled_ns >= wait_ns;
    if throttled
        || wait_ns < 200 * MS
        || !(is_episode || judge.matters(wait_ns, of_duration, of_work))
    {
        return None;
    }
    let text = format!(
        "{:.1} threads on average were ready to run but had no CPU ({} in all), which is {}.{}",
        share(wait_ns, judge.duration_ns),
        judge.time(View::RunQueue, wait_ns),
        judge.of_load(wait_ns),
        takers(judge),
    );
    let rank = if judge.is_crowded_out() { Rank::ByShare } else { Rank::Symptom };
    let facts = stranger(judge).unwrap_or_default().flag(fact::CROWDED_OUT, judge.is_crowded_out());
    let advice = judge.advise(judge.process_of(Topic::Queue), Problem::Starvation, facts);
    let text = if rank == Rank::Symptom { text + &own_work(judge) } else { text };
    Some(Finding {
        rank,
        ..Finding::new("cpu-starvation", text, advice, evidence(judge, false, wait_ns), wait_ns)
    })
}

/// The neighbour that took the CPUs, if it is neither a part of the targets' service nor a tracer.
fn stranger(judge: &Judge) -> Option<Facts> {
    let (name, _) = *judge.neighbours.first().filter(|_| judge.is_crowded_out())?;
    let (_, pid) = judge.gauges(Gauge::NEIGHBOUR_PID).find(|(subject, _)| *subject == name)?;
    let is_kin = name.starts_with(env!("CARGO_PKG_NAME"))
        || judge.analysis.capture.processes.iter().any(|process| process.name == name);
    (!is_kin)
        .then(|| Facts::default().with(fact::NEIGHBOUR, [name]).with(fact::NEIGHBOUR_PID, [pid]))
}

/// A quota for what the threads ask, if there is only one to raise and the CPUs have room.
fn higher_quota(judge: &Judge, wait_ns: u64) -> Option<Facts> {
    let [(file, quota_us)] = judge.gauges(Gauge::CPU_QUOTA_US).collect::<Vec<_>>()[..] else {
        return None;
    };
    let (_, period_us) = judge.gauges(Gauge::CPU_PERIOD_US).next()?;
    let asked = share(judge.work_ns.saturating_add(wait_ns), judge.duration_ns);
    // Bursts ask for more than their mean.
    let cpus =
        asked.max(2.0 * share(quota_us, period_us)).ceil().min(judge.analysis.capture.cpus.into());
    let raised_us = period_us.checked_mul(cpus as u64).filter(|raised_us| *raised_us > quota_us)?;
    judge.cpus_used().filter(|used| *used < FULL)?;
    Some(
        Facts::default()
            .with(fact::LIMIT_FILE, [file])
            .with(fact::LIMIT_VALUE, [raised_us])
            .with(fact::LIMIT, [counted(cpus as u64, "CPU")]),
    )
}

fn evidence(judge: &Judge, throttled: bool, wait_ns: u64) -> Evidence {
    let samples = judge.analysis.samples(View::RunQueue);
    let own = Portion::of(samples.filter(|(s, _)| (s.cause == Cause::Throttled) == throttled));
    Evidence {
        part: Some(Portion { weight: wait_ns, ..own }),
        ..Evidence::at(View::RunQueue, None)
    }
}

/// Who had the CPUs.
fn takers(judge: &Judge) -> String {
    let capture = judge.analysis.capture;
    let capacity_ns = judge.duration_ns.saturating_mul(capture.cpus.into());
    if capacity_ns == 0 || capture.tables.cpu.is_none() {
        return String::new();
    }
    let processes = |name: &str| {
        let own = capture
            .gauges
            .iter()
            .filter(|gauge| gauge.name == Gauge::NEIGHBOUR_PROCESSES && gauge.subject == name);
        own.map(Gauge::latest).max().filter(|count| *count > 1)
    };
    let large = judge
        .neighbours
        .iter()
        .take(MOST_NEIGHBOURS)
        .filter(|(_, ns)| share(*ns, capacity_ns) >= 0.05);
    let mut takers: Vec<(u64, String)> = large
        .map(|(name, ns)| {
            (
                *ns,
                processes(name).map_or(name.to_string(), |count| {
                    format!("{name} ({})", counted(count, "process"))
                }),
            )
        })
        .chain([(judge.work_ns, "its own threads".into())])
        .collect();
    takers.sort_by_key(|(ns, _)| std::cmp::Reverse(*ns));
    let entries: Vec<_> = takers
        .iter()
        .map(|(ns, name)| format!("{} to {name}", percent(share(*ns, capacity_ns).min(1.0))))
        .collect();
    format!(
        " Of its {}, {}.",
        counted(capture.cpus.into(), "CPU"),
        entries.join(", ").replacen(" to ", " went to ", 1)
    )
}

pub fn throttling(judge: &Judge) -> Option<Finding> {
    let wait_ns = judge.run_queue.throttled_ns;
    let is_episode = judge.cost(Topic::Throttled).is_some_and(|cost| cost.is_episode);
    if wait_ns < 50 * MS || !(is_episode || judge.matters(wait_ns, 0.05, 0.02)) {
        return None;
    }
    let text = format!(
        "The cgroup used up its CPU quota, and held back {:.1} threads on average ({} in all), which is {}.{}",
        share(wait_ns, judge.duration_ns),
        judge.time(View::RunQueue, wait_ns),
        judge.of_load(wait_ns),
        own_work(judge),
    );
    let facts = higher_quota(judge, wait_ns).unwrap_or_default();
    let advice = judge.advise(judge.process_of(Topic::Throttled), Problem::Throttling, facts);
    Some(Finding::new("cpu-throttling", text, advice, evidence(judge, true, wait_ns), wait_ns))
}

fn own_work(judge: &Judge) -> String {
    // Under --exact most CPU time goes to the probes, and is in no sample.
    let busiest = judge
        .analysis
        .callers(View::Cpu, 1)
        .pop()
        .filter(|_| judge.analysis.capture.overhead.budget.is_some());
    busiest.map_or(String::new(), |site| {
        let part = percent(share(site.value, judge.work_ns));
        format!(
            " They ran for about {}, {part} of it in {}.",
            time(judge.work_ns as f64),
            code(&site)
        )
    })
}
