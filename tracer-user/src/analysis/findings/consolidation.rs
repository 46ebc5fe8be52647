//! `fastbin-consolidation`: glibc merges many small free chunks at once, with the arena locked.

use super::edges::{Edges, Party};
use super::facts::{Calls, Kind, Leader};
use super::judge::{Judge, work_of};
use super::thresholds::{LONG_PAUSE_NS, PAUSES, SHORT_PAUSES};
use super::{Evidence, Finding};
use crate::analysis::load::{SlowWork, Topic};
use crate::analysis::{Figure, SlowPathRow, View, heaviest_first};
use crate::capture::{SlowPathStatus, Trigger};
use crate::programs::Problem;
use rustc_hash::FxHashSet;

pub fn find(judge: &Judge) -> Option<Finding> {
    let row = judge.slow_path("malloc_consolidate").filter(|row| stalls(judge, row))?;
    let (process, trust) = (row.stacks.first()?.process, row.trust());
    // Many short calls can outweigh the long one that hurts.
    let paying = row.path.max_stack.unwrap_or(row.stacks[0].stack);
    let payer = judge.sites_of(View::SlowPath, [(paying, 1, false)], 1).pop()?;
    let triggers = row.path.triggers.iter().filter(|count| count.trigger != Trigger::Unknown);
    let cause = judge.freeing_sites(row.path).into_iter().next();
    let kind = Kind::Consolidation {
        calls: Calls {
            count: Figure { value: row.calls, trust },
            time: Figure { value: row.total_ns, trust },
            longest: Some(row.longest()),
            payer: (&payer).into(),
        },
        trigger: triggers.max_by_key(|count| count.total_ns).map(|count| count.trigger),
        freed_by: cause.as_ref().map(|(site, share)| Leader { code: site.into(), share: *share }),
        note: row.path.note.clone(),
    };
    let facts = judge.facts_at(process, cause.as_ref().map(|(site, _)| site));
    let advice = judge.advise(process, Problem::Consolidation, facts);
    Some(Finding {
        work: work_of(&judge.slow_path_samples(row.id).collect::<Vec<_>>()),
        cost_ns: row.total_ns,
        ..Finding::new(kind, process, advice, Evidence::at(View::SlowPath, Some(&payer)))
    })
}

fn stalls(judge: &Judge, row: &SlowPathRow) -> bool {
    let (max_ns, (fewest, pause_ns), (mean_ns, bar)) = (row.path.max_ns, PAUSES, SHORT_PAUSES);
    if row.path.status == SlowPathStatus::Sampled {
        return judge.sampled_call_ns(row.path).is_some_and(|ns| ns >= LONG_PAUSE_NS);
    }
    let slow = judge.slow_path_samples(row.id).filter(|(s, ns)| ns / s.count.max(1) >= pause_ns);
    max_ns >= LONG_PAUSE_NS
        || (max_ns >= 2 * pause_ns && slow.map(|(sample, _)| sample.count).sum::<u64>() >= fewest)
        || (row.total_ns / row.calls.max(1) >= mean_ns
            && judge.reaches(bar, row.total_ns, || row.total_ns))
}

/// A lock's holder that pays for consolidations was in one, as far as those lasted.
pub fn infer(judge: &Judge, edges: &mut Edges) {
    let Some(row) = judge.slow_path("malloc_consolidate").filter(|row| stalls(judge, row)) else {
        return;
    };
    let site = |stack| judge.site_key(View::LockWait, stack);
    let paid = heaviest_first(row.stacks.iter().map(|own| (site(own.stack), own.value)));
    for (topic, _) in judge.parts().into_iter().filter(|own| matches!(own.0, Topic::Lock(_))) {
        let waiters: FxHashSet<_> = judge.waits_of(topic).map(|sample| sample.thread).collect();
        let explained = |&(payer, paid_ns): &(_, u64)| {
            let held = edges.of_part(topic).iter().filter(|edge| {
                edge.blocked.is_none()
                    && matches!(edge.on, Party::Thread(_, stack) if site(stack) == payer)
            });
            held.map(|edge| edge.ns).sum::<u64>().min(paid_ns.saturating_mul(waiters.len() as u64))
        };
        let ns = paid.iter().map(explained).sum();
        edges.infer(topic, Topic::SlowPath(SlowWork::Consolidation), ns);
    }
}
