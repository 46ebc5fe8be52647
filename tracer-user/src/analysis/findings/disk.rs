//! `disk-wait`: reads, writes, flushes and temporary files, each apart.

use super::chains::Cost;
use super::{Evidence, Finding, Judge, code};
use crate::analysis::load::{DiskUse, Topic};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{percent, time};
use crate::analysis::{View, share};
use crate::capture::{Cause, Label, Sample, WaitReason};
use crate::programs::Problem;
use rustc_hash::FxHashMap;

const MOST_FILES: usize = 2;

pub fn find(judge: &Judge, cost: &Cost, used: DiskUse) -> Option<Finding> {
    let analysis = judge.analysis;
    let problem = match used {
        DiskUse::Background => return None,
        DiskUse::Flush => Problem::Flush,
        DiskUse::Read => Problem::Reads,
        DiskUse::Write => Problem::Writes,
        DiskUse::Temporary => Problem::Temporary,
    };
    let is_behind =
        |sample: &&Sample| !matches!(sample.cause, Cause::None | Cause::Wait(WaitReason::Disk));
    let (behind, mut samples): (Vec<&Sample>, Vec<_>) =
        analysis.items_of(cost.topic).map(|item| item.sample).partition(is_behind);
    let behind_ns: u64 = behind.iter().map(|sample| sample.value).sum();
    if behind_ns + cost.behind_ns() > cost.own_ns / 2 {
        // The thread that they wait for may be one of the background.
        samples.extend(
            judge
                .waits_of(Topic::Disk(DiskUse::Background))
                .filter(|sample| analysis.disk_use(sample.stack) == used),
        );
    }
    let process = analysis.capture[samples.first().or(behind.first())?.thread].process;
    let site = analysis.main_site(samples.iter().copied());
    let mut text = match used {
        DiskUse::Temporary => format!(
            "Data that did not fit in memory went to temporary files, which took {} in {}, CPU time included.",
            judge.time(View::Load, cost.own_ns),
            judge.duration(),
        ),
        _ => {
            let queue =
                analysis.main_site(behind.into_iter()).filter(|_| behind_ns > cost.own_ns / 2);
            let queue = queue.map(|site| {
                format!(", most of them in {}, behind the thread that flushes", code(&site))
            });
            format!(
                "{} on {}{}.",
                judge.blocked(cost.topic, cost.own_ns),
                used.phrase(),
                queue.unwrap_or_default()
            )
        }
    };
    text += &format!(" {}{}", judge.share_of(cost), files(judge, &samples, used));
    let lead =
        if used == DiskUse::Temporary { "Most of the time is in" } else { "Most calls come from" };
    text.extend(site.iter().map(|site| format!(" {lead} {}.", code(site))));
    text += &judge.statement_in(cost.topic);
    let weights: Vec<_> = samples.iter().map(|sample| (*sample, sample.value)).collect();
    let facts = judge.with_samples(judge.facts_at(process, site.as_ref()), &weights);
    let advice = judge.advise(process, problem, facts);
    Some(Finding::new(
        "disk-wait",
        text,
        advice,
        Evidence::at(View::Load, site.as_ref()),
        cost.total_ns(),
    ))
}

/// The heaviest files, each with the mean time that a call was blocked.
fn files(judge: &Judge, samples: &[&Sample], used: DiskUse) -> String {
    let capture = judge.analysis.capture;
    let file_of = |sample: &Sample| {
        sample.label.and_then(|label| capture[label].0.get(Label::FILE)).map(String::as_str)
    };
    let by_file = heaviest_first(samples.iter().map(|sample| (file_of(sample), sample.value)));
    let total_ns: u64 = by_file.iter().map(|(_, ns)| ns).sum();
    let mut named = by_file.iter().filter(|(file, _)| file.is_some());
    if used == DiskUse::Temporary {
        return named
            .next()
            .map_or(String::new(), |(file, _)| format!(" One is {}.", file.unwrap_or_default()));
    }
    let shown = named.enumerate().take_while(|(rank, (_, ns))| {
        *rank == 0 || (*rank < MOST_FILES && share(*ns, total_ns) >= 0.1)
    });
    let entries: Vec<String> = shown
        .map(|(_, &(file, ns))| {
            let latency =
                latency_ns(judge, samples.iter().copied().filter(|sample| file_of(sample) == file));
            let latency = latency.map(|ns| format!(", blocked for about {} a call", time(ns)));
            format!(
                "{} ({}{})",
                file.unwrap_or_default(),
                percent(share(ns, total_ns)),
                latency.unwrap_or_default()
            )
        })
        .collect();
    match (&entries[..], latency_ns(judge, samples.iter().copied())) {
        ([], Some(ns)) => format!(" A call is blocked for about {}.", time(ns)),
        ([], None) => String::new(),
        ([only], _) => format!(" The file is {only}."),
        _ => format!(" The files are {}.", entries.join(" and ")),
    }
}

/// One call may sleep at several places in the kernel, as a flush does for the data, the journal
/// and the disk's cache. The most frequent of them counts the calls.
fn latency_ns<'a>(judge: &Judge, samples: impl Iterator<Item = &'a Sample>) -> Option<f64> {
    let capture = judge.analysis.capture;
    let (mut total_ns, mut waits) = (0, FxHashMap::<_, FxHashMap<_, u64>>::default());
    for sample in samples.filter(|sample| sample.cause == Cause::Wait(WaitReason::Disk)) {
        let frames = &capture[sample.stack].frames;
        let call = &frames[..frames.iter().take_while(|frame| !capture[**frame].kernel).count()];
        *waits.entry(call).or_default().entry(sample.stack).or_default() += sample.count;
        total_ns += sample.value;
    }
    let calls: u64 = waits.values().filter_map(|places| places.values().max()).sum();
    (calls > 0).then(|| total_ns as f64 / calls as f64)
}
