//! `deadlock`: threads wait in a cycle for each other's locks.

use super::{Evidence, Finding, Judge, code};
use crate::analysis::View;
use crate::capture::Deadlock;
use crate::programs::Problem;

pub fn find(judge: &Judge) -> Vec<Finding> {
    judge.analysis.capture.deadlocks.iter().filter_map(|cycle| describe(judge, cycle)).collect()
}

fn describe(judge: &Judge, deadlock: &Deadlock) -> Option<Finding> {
    let (analysis, capture) = (judge.analysis, judge.analysis.capture);
    let first = deadlock.cycle.first()?;
    let holders = deadlock.cycle.iter().cycle().skip(1);
    let steps = deadlock.cycle.iter().zip(holders).map(|(member, holder)| {
        let thread = &capture[member.thread];
        let own_name = || analysis.lock_name(&capture[member.waits_for], &[]);
        format!(
            "{} (tid {}) waits in {} for {}, which tid {} holds",
            thread.name,
            thread.tid,
            analysis
                .sites_of(View::LockWait, [(member.stack, 1, false)], 1)
                .iter()
                .map(code)
                .collect::<String>(),
            judge.locks.get(&member.waits_for).map_or_else(own_name, |row| row.name.clone()),
            capture[holder.thread].tid,
        )
    });
    let text = format!("These threads can never go on: {}.", steps.collect::<Vec<_>>().join("; "));
    let process = capture[first.thread].process;
    let waiter = analysis.sites_of(View::LockWait, [(first.stack, 1, false)], 1).pop();
    let advice = judge.advise(process, Problem::Deadlock, judge.facts_at(process, waiter.as_ref()));
    let site = Some(analysis.site(View::LockWait, first.stack).into());
    let evidence = Evidence { view: View::LockWait, site, lock: Some(first.waits_for), part: None };
    let rows = deadlock.cycle.iter().filter_map(|member| judge.locks.get(&member.waits_for));
    Some(Finding::new("deadlock", text, advice, evidence, rows.map(|row| row.wait_ns).sum()))
}
