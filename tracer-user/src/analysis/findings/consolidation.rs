//! `fastbin-consolidation`: glibc merges many small free chunks at once, with the arena locked.

use super::{Evidence, Finding, Judge, LONG_PAUSE_NS, MS, code};
use crate::analysis::quantity::{counted, percent, time};
use crate::analysis::{SlowPathRow, View, share};
use crate::capture::{SlowPathStatus, Trigger};
use crate::programs::Problem;

pub fn find(judge: &Judge) -> Option<Finding> {
    let analysis = judge.analysis;
    let row =
        analysis.slow_paths().into_iter().find(|row| row.path.name == "malloc_consolidate")?;
    if !stalls(judge, &row) {
        return None;
    }
    let trust = row.trust();
    let mut text = format!(
        "malloc_consolidate paused threads{} for {}, with the arena locked ({}, {} in all).",
        judge.within(row.stacks.first()?.process),
        row.say_longest(),
        trust.say(counted(trust.round(row.calls), "call")),
        trust.say(time(row.total_ns as f64)),
    );
    // Many short calls can outweigh the long one that hurts.
    let paying = row.path.max_stack.unwrap_or(row.stacks[0].stack);
    let payer = analysis.sites_of(View::SlowPath, [(paying, 1, false)], 1).pop()?;
    text += &format!(" {} pays", code(&payer));
    let known = row.path.triggers.iter().filter(|count| count.trigger != Trigger::Unknown);
    if let Some(count) = known.max_by_key(|count| count.total_ns) {
        text += &format!(", on {}", count.trigger.phrase());
    }
    let cause = analysis.freeing_sites(row.path).into_iter().next();
    text += &match (&cause, &row.path.note) {
        (Some((site, part)), _) => format!(
            ". The cause is {}, which freed about {} of the small blocks that were merged.",
            code(site),
            percent(*part)
        ),
        (None, Some(note)) => format!(". The cause is unknown: {}.", note.trim_end_matches('.')),
        (None, None) => ". The small frees that caused it were not seen: they may have come \
                         before the attach."
            .into(),
    };
    text += &judge.statement_of("the merging", judge.analysis.slow_path_samples(row.id));
    let process = row.stacks[0].process;
    let facts = judge.facts_at(process, cause.as_ref().map(|(site, _)| site));
    let advice = judge.advise(process, Problem::Consolidation, facts);
    let evidence = Evidence::at(View::SlowPath, Some(&payer));
    Some(Finding::new("fastbin-consolidation", text, advice, evidence, row.total_ns))
}

fn stalls(judge: &Judge, row: &SlowPathRow) -> bool {
    let max_ns = row.path.max_ns;
    if row.path.status == SlowPathStatus::Sampled {
        return judge.analysis.sampled_call_ns(row.path).is_some_and(|ns| ns >= LONG_PAUSE_NS);
    }
    let samples = judge.analysis.slow_path_samples(row.id);
    let slow = samples.filter(|(sample, ns)| ns / sample.count.max(1) >= MS);
    let pauses: u64 = slow.map(|(sample, _)| sample.count).sum();
    let mean_ns = row.total_ns / row.calls.max(1);
    max_ns >= LONG_PAUSE_NS
        || (max_ns >= 2 * MS && pauses >= 3)
        || (mean_ns >= MS / 10 && share(row.total_ns, judge.duration_ns) >= 0.05)
}
