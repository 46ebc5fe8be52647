//! `long-wait` and `hang`: a wait inside the work that no other finding knows.

use super::edges::Edges;
use super::facts::{Culprit, Kind};
use super::judge::{Judge, timed};
use super::{Evidence, Finding, chain};
use crate::analysis::View;
use crate::analysis::load::Topic;
use crate::capture::WaitReason;
use crate::programs::{Problem, fact};

pub fn find(judge: &Judge, edges: &Edges, topic: Topic, reason: WaitReason) -> Option<Finding> {
    let (step, process) = (chain::step(judge, edges, topic)?, judge.process_of(topic));
    let site = judge.main_site(judge.samples_of(topic));
    // A timer ends by itself.
    let is_unended = step.waits.max(1) <= step.throughout && reason != WaitReason::Sleep;
    let is_outside = !matches!(step.culprit, Some(Culprit::Thread { .. }));
    let facts = judge
        .with_samples(judge.facts_at(process, site.as_ref()), &timed(judge.samples_of(topic)))
        .with(fact::WAIT, is_outside.then(|| reason.name()));
    let kind = if is_unended { Kind::UnendedWait } else { Kind::Wait };
    let advice = judge.advise(process, Problem::Wait, facts);
    Some(Finding::new(kind, process, advice, Evidence::at(View::Load, site.as_ref())))
}
