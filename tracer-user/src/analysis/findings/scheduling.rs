//! `cpu-starvation` and `cpu-throttling`: threads are ready to run, and may not.

use super::{Evidence, Finding, Judge, MS, code};
use crate::analysis::quantity::{percent, time};
use crate::analysis::{Site, View, share};

pub fn starvation(judge: &Judge) -> Option<Finding> {
    let wait_ns = judge.run_queue.waiting_ns;
    // Throttled threads are all let go at once, and then queue behind each other.
    let throttled = judge.run_queue.throttled_ns >= wait_ns;
    if throttled || wait_ns < 200 * MS || !judge.matters(wait_ns, 0.3, 0.4) {
        return None;
    }
    let text = format!(
        "Threads were ready to run but had no CPU for {} in {} ({:.1} in the queue on average).",
        judge.time(View::RunQueue, wait_ns),
        judge.duration(),
        share(wait_ns, judge.duration_ns),
    );
    let advice = "Look in top for other busy processes, and at the CPU affinity. Then add CPUs, or \
                  run no more busy threads than there are CPUs, which makes requests queue instead.";
    Some(finding(judge, "cpu-starvation", text, advice.into(), wait_ns))
}

pub fn throttling(judge: &Judge) -> Option<Finding> {
    let wait_ns = judge.run_queue.throttled_ns;
    if wait_ns < 50 * MS || !judge.matters(wait_ns, 0.05, 0.02) {
        return None;
    }
    let text = format!(
        "The cgroup used up its CPU quota, and its threads were held back for {} in {}.",
        judge.time(View::RunQueue, wait_ns),
        judge.duration(),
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
    Some(finding(judge, "cpu-throttling", text, advice, wait_ns))
}

fn finding(
    judge: &Judge,
    id: &'static str,
    mut text: String,
    advice: String,
    cost_ns: u64,
) -> Finding {
    let busiest: Option<Site> = judge.analysis.callers(View::Cpu, 1).pop();
    // Under --exact most CPU time goes to the probes, and is in no sample.
    if let Some(site) = busiest.filter(|_| judge.analysis.capture.overhead.budget.is_some()) {
        text += &format!(
            " They ran for about {}, {} of it in {}.",
            time(judge.work_ns as f64),
            percent(share(site.value, judge.work_ns)),
            code(&site)
        );
    }
    Finding { id, text, advice, evidence: Evidence::at(View::RunQueue, None), cost_ns }
}
