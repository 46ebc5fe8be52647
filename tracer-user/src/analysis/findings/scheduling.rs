//! `cpu-starvation` and `cpu-throttling`: threads are ready to run, and may not.

use super::judge::FULL;
use super::{Evidence, Finding, Judge, MS, Portion, Rank, code};
use crate::analysis::load::Topic;
use crate::analysis::quantity::{counted, percent, time};
use crate::analysis::{View, share};
use crate::capture::{Cause, Gauge};
use crate::programs::Problem;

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
    let (rank, advice) = match judge.neighbours.first().filter(|_| judge.is_crowded_out()) {
        Some((name, _)) => (
            Rank::ByShare,
            format!(
                "Stop {name}, or lower its priority with renice or its cgroup's cpu.weight. It then takes longer."
            ),
        ),
        None => {
            let crowding = judge.remedy(judge.process_of(Topic::Queue), Problem::Crowding);
            let general = "Or run no more busy threads than there are CPUs, which makes requests queue instead.";
            (
                Rank::Symptom,
                format!(
                    "Add CPUs, or widen the CPU affinity. {}",
                    crowding.unwrap_or(general.into())
                ),
            )
        }
    };
    let text = if rank == Rank::Symptom { text + &own_work(judge) } else { text };
    Some(Finding {
        rank,
        ..Finding::new("cpu-starvation", text, advice, evidence(judge, false, wait_ns), wait_ns)
    })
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
    let demand = match judge.analysis.capture.tables.cpu {
        Some(_) => {
            let cpus = share(judge.work_ns + wait_ns, judge.duration_ns);
            format!(" towards the {cpus:.1} CPUs that its threads ask for")
        }
        None => String::new(),
    };
    let advice = format!(
        "Raise cpu.max (the container's CPU limit){demand}, or run fewer threads. It takes \
         effect at once, and leaves less CPU for the neighbours."
    );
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
