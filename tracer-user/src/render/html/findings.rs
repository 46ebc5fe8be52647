//! A finding, and the way to its evidence in the page.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::columns::Columns;
use crate::analysis::findings::Kind;
use crate::analysis::{Analysis, Class, Evidence, Finding, View};
use crate::capture::Cause;
use crate::render::quantity::percent;
use crate::render::words::Wording;

/// `index` is its place among the findings.
pub fn finding(
    analysis: &Analysis,
    finding: &Finding,
    index: usize,
    columns: &mut Columns,
) -> Value {
    let evidence = &finding.evidence;
    let search = evidence.site.as_ref().map_or(String::new(), |site| format!("\"{site}\""));
    let lock = evidence.lock.map_or(String::new(), |lock| lock.0.to_string());
    let target = match evidence.view {
        _ if finding.kind == Kind::Deadlock => "locks".into(),
        _ if evidence.part.is_some() => "stacks".into(),
        View::SlowPath => slow_path_card(analysis, evidence),
        _ if !lock.is_empty() => format!("lock-{lock}"),
        _ => "stacks".into(),
    };
    let part = evidence.part.as_ref().map(|part| {
        let holds = analysis.samples(evidence.view).map(|(sample, _)| part.holds(sample));
        json!({"holds": columns.add(holds), "weight": part.weight})
    });
    let own = part.as_ref().map_or(String::new(), |_| index.to_string());
    let wording = Wording::of(analysis.capture, finding);
    json!({
        "id": finding.id(),
        "headline": wording.headline,
        "share": finding.share.map(percent),
        "lines": wording.lines(),
        "advice": finding.advice.to_string(),
        "classes": classes(evidence.view).iter().map(|class| class.name()).collect::<Value>(),
        "part": part,
        "target": target,
        "state": {"view": evidence.view.name(), "search": search, "lock": lock, "finding": own},
    })
}

/// That of the path on which the finding's site spent most.
fn slow_path_card(analysis: &Analysis, evidence: &Evidence) -> String {
    let mut times_ns = BTreeMap::<u32, u64>::new();
    for (sample, ns) in analysis.samples(View::SlowPath) {
        if let Cause::SlowPath(path) = sample.cause
            && evidence.site.as_deref() == Some(analysis.site(View::SlowPath, sample.stack))
        {
            *times_ns.entry(path.0).or_default() += ns;
        }
    }
    let heaviest = times_ns.into_iter().max_by_key(|&(_, ns)| ns);
    heaviest.map_or("slow-paths".into(), |(path, _)| format!("slow-path-{path}"))
}

/// The classes of the load that a finding can be about, if this view is its evidence.
fn classes(view: View) -> &'static [Class] {
    use Class::*;
    match view {
        View::LockWait | View::LockHolder => &[Lock],
        View::RunQueue => &[RunQueue],
        View::Cpu => &[Cpu, Allocator],
        View::OffCpu | View::Wakers => &[Lock, Disk, Network, Memory, Wait, Unexplained],
        View::Load => &Class::ALL,
        _ => &[Allocator, Memory],
    }
}
