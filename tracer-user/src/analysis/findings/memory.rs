//! `memory-pressure` and `page-faults`.

use super::chains::Cost;
use super::{Evidence, Finding, Judge, code};
use crate::analysis::View;
use crate::analysis::load::{DiskUse, Topic};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{Trust, bytes};
use crate::capture::{Gauge, Sample};
use crate::programs::{Facts, Problem, fact};

const MANY_PROCESSES: usize = 50;
const PAGE_BYTES: u64 = 4096;
const COPIES: &[&str] = &["do_wp_page", "wp_page_copy", "do_huge_pmd_wp_page"];
const SWAPS: &[&str] = &["do_swap_page"];

/// A cgroup with a limit of memory, during the recording.
struct Limited<'a> {
    path: &'a str,
    limit_bytes: u64,
    reclaimed_bytes: u64,
    /// Version 1 counts them only in newer kernels.
    refaulted_bytes: Option<u64>,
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
            refaulted_bytes: own(Gauge::REFAULTED_BYTES).map(Gauge::growth),
        })
    });
    cgroups.max_by_key(|cgroup| (cgroup.refaulted_bytes, cgroup.reclaimed_bytes))
}

/// Whether the pages that a limit pushed out, and that came back, can account for most reads.
pub fn is_thrashing(judge: &Judge) -> bool {
    let reads = judge.waits_of(Topic::Disk(DiskUse::Read)).chain(judge.waits_of(Topic::Faults));
    let reads: u64 = reads.map(|sample| sample.count).sum();
    limited(judge).is_some_and(|cgroup| {
        cgroup.refaulted_bytes.unwrap_or(cgroup.reclaimed_bytes) / PAGE_BYTES > reads / 2
    })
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
    let (text, facts) = match limited(judge) {
        Some(cgroup) => {
            let refaults = match cgroup.refaulted_bytes {
                Some(amount) => format!("{} refaults (is read again)", rate(amount)),
                None => "this kernel does not count how much of that is read again".into(),
            };
            let text = format!(
                "The cgroup {} is at its memory limit of {}: each second {} is reclaimed, and {refaults}. {lost}",
                cgroup.path,
                bytes(cgroup.limit_bytes as f64),
                rate(cgroup.reclaimed_bytes),
            );
            (
                text,
                higher_limit(judge, &cgroup).unwrap_or_default().with(fact::CGROUP, [cgroup.path]),
            )
        }
        None => {
            let samples: Vec<_> =
                judge.analysis.items_of(cost.topic).map(|item| item.sample).collect();
            let swaps = if is_mostly(judge, &samples, SWAPS) {
                " Most of it is for pages in swap."
            } else {
                ""
            };
            (format!("The host is short of free memory. {lost}{swaps}"), Facts::default())
        }
    };
    let advice = judge.advise(judge.process_of(topic), Problem::MemoryShortage, facts);
    Finding::new("memory-pressure", text, advice, Evidence::at(View::Load, None), cost.total_ns())
}

/// A limit with room for the pages that came back, which is all that was seen to be missing.
fn higher_limit(judge: &Judge, cgroup: &Limited) -> Option<Facts> {
    const MOST_TIMES: u64 = 4;
    let mut ceilings = judge.gauges(Gauge::MEMORY_CEILING_BYTES);
    let is_own = |file: &str| file.rsplit_once('/').is_some_and(|(path, _)| path == cgroup.path);
    let (file, ceiling_bytes) = ceilings.find(|(file, _)| is_own(file))?;
    let missing_bytes = cgroup.refaulted_bytes.filter(|amount| *amount > 0)?;
    let wanted = cgroup.limit_bytes.saturating_add(missing_bytes);
    let mebibytes = wanted.min(cgroup.limit_bytes.saturating_mul(MOST_TIMES)).div_ceil(1 << 20);
    (mebibytes <= ceiling_bytes >> 20).then(|| {
        Facts::default()
            .with(fact::LIMIT_FILE, [file])
            .with(fact::LIMIT_VALUE, [mebibytes << 20])
            .with(fact::LIMIT, [format!("{mebibytes} MiB")])
    })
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
    let is_spread = by_process.len() >= MANY_PROCESSES && by_process[0].1 < cost.own_ns / 10;
    let (cause, problem) = if is_spread {
        (
            " They are spread over many processes, each of which maps or copies its pages anew.",
            Problem::NewProcesses,
        )
    } else if is_mostly(judge, &samples, COPIES) {
        (" They copy pages that change after a fork.", Problem::CopyOnWrite)
    } else if blocked_ns > cost.own_ns / 2 {
        (" They read mapped files from disk.", Problem::Reads)
    } else {
        (" They touch memory for the first time.", Problem::FirstTouch)
    };
    let advice = judge.advise(process, problem, Facts::default());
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
