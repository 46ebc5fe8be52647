//! `memory-pressure` and `page-faults`.

use super::chains::Cost;
use super::{Evidence, Finding, Judge, code};
use crate::analysis::View;
use crate::analysis::load::{DiskUse, Topic};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{Trust, bytes};
use crate::capture::{Gauge, Sample};
use crate::programs::Problem;

const MANY_PROCESSES: usize = 50;
const PAGE_BYTES: u64 = 4096;
const COPIES: &[&str] = &["do_wp_page", "wp_page_copy", "do_huge_pmd_wp_page"];
const SWAPS: &[&str] = &["do_swap_page"];

/// A cgroup with a limit of memory, during the recording.
struct Limited<'a> {
    path: &'a str,
    limit_bytes: u64,
    reclaimed_bytes: u64,
    refaulted_bytes: u64,
}

/// Of the cgroups that are at their limits, the one that lost most.
fn limited<'a>(judge: &Judge<'a>) -> Option<Limited<'a>> {
    let gauges = &judge.analysis.capture.gauges;
    let limits = gauges.iter().filter(|gauge| gauge.name == Gauge::MEMORY_LIMIT_BYTES);
    let cgroups = limits.filter_map(|limit| {
        let own = |name: &str| {
            gauges.iter().find(|gauge| gauge.name == name && gauge.subject == limit.subject)
        };
        let peak_bytes =
            own(Gauge::MEMORY_USED_BYTES)?.readings.iter().map(|(_, bytes)| *bytes).max()?;
        (peak_bytes >= limit.latest() / 10 * 9).then(|| Limited {
            path: &limit.subject,
            limit_bytes: limit.latest(),
            reclaimed_bytes: own(Gauge::RECLAIMED_BYTES).map_or(0, Gauge::growth),
            refaulted_bytes: own(Gauge::REFAULTED_BYTES).map_or(0, Gauge::growth),
        })
    });
    cgroups.max_by_key(|cgroup| (cgroup.refaulted_bytes, cgroup.reclaimed_bytes))
}

/// Whether the pages that a limit pushed out, and that came back, can account for most reads.
pub fn is_thrashing(judge: &Judge) -> bool {
    let reads = judge.waits_of(Topic::Disk(DiskUse::Read)).chain(judge.waits_of(Topic::Faults));
    let reads: u64 = reads.map(|sample| sample.count).sum();
    limited(judge).is_some_and(|cgroup| cgroup.refaulted_bytes / PAGE_BYTES > reads / 2)
}

pub fn pressure(judge: &Judge, cost: &Cost) -> Finding {
    let topic =
        cost.followers.first().filter(|_| cost.own_ns == 0).map_or(cost.topic, |(topic, _)| *topic);
    let rate = |amount: u64| bytes(judge.analysis.per_second(amount));
    let lost = format!(
        "Threads lost {} in {} to reclaiming memory and reading it back. {}",
        judge.time(View::Load, cost.direct_ns()),
        judge.duration(),
        judge.share_of(cost),
    );
    let (text, advice) = match limited(judge) {
        Some(cgroup) => (
            format!(
                "The cgroup {} is at its memory limit of {}: each second {} is reclaimed, and {} refaults (is read \
                 again). {lost}",
                cgroup.path,
                bytes(cgroup.limit_bytes as f64),
                rate(cgroup.reclaimed_bytes),
                rate(cgroup.refaulted_bytes),
            ),
            "Raise the limit (memory.max or memory.high; memory.limit_in_bytes in v1), which takes effect at once and \
             leaves less for the neighbours.",
        ),
        None => {
            let samples: Vec<_> =
                judge.analysis.items_of(cost.topic).map(|item| item.sample).collect();
            let swaps = if is_mostly(judge, &samples, SWAPS) {
                " Most of it is for pages in swap."
            } else {
                ""
            };
            (
                format!("The host is short of free memory. {lost}{swaps}"),
                "Add memory, or stop what takes it: `ps -eo rss,comm --sort=-rss` lists that.",
            )
        }
    };
    let advice = format!(
        "{advice} {}",
        judge.remedy(judge.process_of(topic), Problem::MemoryLimit).unwrap_or_default()
    );
    Finding::new("memory-pressure", text, advice, Evidence::at(View::Load, None), cost.total_ns())
}

pub fn faults(judge: &Judge, cost: &Cost) -> Finding {
    let (analysis, process) = (judge.analysis, judge.process_of(cost.topic));
    let samples: Vec<_> = analysis.items_of(cost.topic).map(|item| item.sample).collect();
    let site = analysis.main_site(samples.iter().copied());
    let mut text = format!(
        "Page faults{} took {} in {}. {}",
        judge.within(process),
        judge.time(View::Load, cost.own_ns),
        judge.duration(),
        judge.share_of(cost),
    );
    text += &fault_rate(judge);
    text.extend(site.iter().map(|site| format!(" Most are in {}.", code(site))));
    let blocked_ns: u64 = judge.waits_of(cost.topic).map(|sample| sample.value).sum();
    let by_process =
        heaviest_first(samples.iter().map(|s| (analysis.capture[s.thread].process, s.value)));
    let (cause, problem, general) = if by_process.len() >= MANY_PROCESSES
        && by_process[0].1 < cost.own_ns / 10
    {
        (
            " They are spread over many processes, each of which maps or copies its pages anew.",
            None,
            "Keep processes for longer, as a pool of workers or of connections does.",
        )
    } else if is_mostly(judge, &samples, COPIES) {
        (
            " They copy pages that change after a fork.",
            Some(Problem::CopyOnWrite),
            "Fork less often, or write less while the child lives. posix_spawn copies nothing.",
        )
    } else if blocked_ns > cost.own_ns / 2 {
        (
            " They read mapped files from disk.",
            Some(Problem::Reads),
            "Give the page cache more memory, or read the file ahead with madvise(MADV_WILLNEED).",
        )
    } else {
        (
            " They touch memory for the first time.",
            None,
            "If its memory grows, this ends when the growth does. Otherwise keep and reuse that memory, or enable \
             transparent huge pages; both use more of it.",
        )
    };
    let advice =
        problem.and_then(|problem| judge.remedy(process, problem)).unwrap_or(general.into());
    Finding::new(
        "page-faults",
        text + cause,
        advice,
        Evidence::at(View::Load, site.as_ref()),
        cost.total_ns(),
    )
}

/// A sentence on how many faults there are, if they are many.
pub fn fault_rate(judge: &Judge) -> String {
    let analysis = judge.analysis;
    let rate = analysis.per_second(analysis.total(View::PageFaults));
    if rate < 1000.0 {
        return String::new();
    }
    let trust = Trust::new(analysis.estimated(View::PageFaults), false);
    format!(" Page faults run at {} a second.", trust.say(trust.rate(rate)))
}

fn is_mostly(judge: &Judge, samples: &[&Sample], kernel_functions: &[&str]) -> bool {
    let inside =
        samples.iter().filter(|sample| judge.analysis.is_in_kernel(sample, kernel_functions));
    inside.map(|sample| sample.value).sum::<u64>()
        > samples.iter().map(|sample| sample.value).sum::<u64>() / 2
}
