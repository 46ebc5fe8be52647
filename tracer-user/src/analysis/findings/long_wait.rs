//! `long-wait` and `hang`: a wait inside the work that no other finding knows.

use super::chains::{self, Cost};
use super::{Evidence, Finding, Judge, Rank, code};
use crate::analysis::quantity::{counted, percent, time};
use crate::analysis::{View, share};
use crate::capture::{Sample, WaitReason};
use crate::programs::{Problem, fact};

pub fn find(judge: &Judge, cost: &Cost, reason: WaitReason) -> Finding {
    let (analysis, process) = (judge.analysis, judge.process_of(cost.topic));
    let samples: Vec<&Sample> = judge.waits_of(cost.topic).collect();
    let site = analysis.main_site(samples.iter().copied());
    let waits = samples.iter().map(|sample| sample.count).sum::<u64>().max(1);
    let stuck = analysis.blocked_throughout(cost.topic);
    // A timer ends by itself.
    let is_hang = waits <= stuck && reason != WaitReason::Sleep;
    let lengths = match is_hang {
        true => "nothing woke them".into(),
        false => format!(
            "{}, of {} on average",
            counted(waits, "wait"),
            time(cost.own_ns as f64 / waits as f64)
        ),
    };
    let mut text = format!(
        "{} {}, in the middle of their work: {lengths}. {}",
        judge.blocked(cost.topic, cost.own_ns),
        analysis.phrase(cost.topic),
        judge.share_of(cost),
    );
    text += &judge.statement_in(cost.topic);
    let own = chains::dependencies(judge, cost.topic);
    let wakers = own.map(|dependency| (dependency.waker, dependency.blocked.wait_ns, false));
    let waker = analysis
        .sites_of(View::OffCpu, wakers, 1)
        .pop()
        .filter(|waker| waker.value >= cost.own_ns / 4);
    text.extend(waker.iter().map(|waker| format!(" {} ends these waits.", code(waker))));
    let awaited = samples
        .first()
        .map(|sample| chains::awaited(judge, cost.topic, sample.thread))
        .unwrap_or_default();
    if let Some(&(topic, ns)) = awaited.first().filter(|(_, ns)| *ns >= cost.own_ns / 4) {
        let part = percent(share(ns, cost.own_ns).min(1.0));
        text +=
            &format!(" For {part} of the time it was itself blocked {}.", analysis.phrase(topic));
    }
    let facts = judge
        .with_topic(judge.facts_at(process, site.as_ref()), cost.topic)
        .with(fact::WAIT, waker.is_none().then(|| reason.name()));
    let advice = judge.advise(process, Problem::Wait, facts);
    let id = if is_hang { "hang" } else { "long-wait" };
    let evidence = Evidence::at(View::Load, site.as_ref());
    // A wait that outlasts the recording may yet end, so it does not come before a larger finding.
    Finding { rank: Rank::ByShare, ..Finding::new(id, text, advice, evidence, cost.total_ns()) }
}
