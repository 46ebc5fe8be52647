//! `deadlock`, `lock-contention` and `arena-contention`.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Evidence, Finding, Judge, MS, code};
use crate::analysis::profile::heaviest_first;
use crate::analysis::quantity::{counted, percent, time};
use crate::analysis::{LockRow, Party, View, share, shorten};
use crate::capture::{Cause, Deadlock, LockId, LockKind, WaitReason};
use crate::programs;

const MAX_LOCK_FINDINGS: usize = 3;

pub fn find(judge: &Judge) -> Vec<Finding> {
    let analysis = judge.analysis;
    let deadlocks = &analysis.capture.deadlocks;
    let rows = analysis.locks();
    let names: FxHashMap<LockId, &str> = rows.iter().map(|row| (row.id, &*row.name)).collect();
    let members = deadlocks.iter().flat_map(|deadlock| &deadlock.cycle);
    let deadlocked: FxHashSet<LockId> = members.map(|member| member.waits_for).collect();

    // A thousand row or bucket locks that one piece of code takes are one problem.
    let mut families = FxHashMap::<(LockKind, &str), Vec<&LockRow>>::default();
    for row in rows.iter().filter(|row| !row.idle && !deadlocked.contains(&row.id)) {
        let family = match (&row.lock.name, row.lock.kind) {
            (_, LockKind::MallocArena) => "",
            (Some(name), _) => name.split("+0x").next().unwrap_or(name),
            (None, _) => analysis.site(View::LockWait, row.waiters[0].stack),
        };
        families.entry((row.lock.kind, family)).or_default().push(row);
    }
    let found = families.values().filter_map(|family| contention(judge, family));
    let mut findings: Vec<Finding> = found.collect();
    findings.sort_by_key(|finding| (Reverse(finding.cost_ns), finding.evidence.lock));
    let mut others = 0;
    findings.retain(|finding| {
        others += usize::from(finding.id == "lock-contention");
        finding.id != "lock-contention" || others <= MAX_LOCK_FINDINGS
    });
    findings.extend(deadlocks.iter().filter_map(|cycle| deadlock(judge, cycle, &names)));
    findings
}

/// `family` comes heaviest first.
fn contention(judge: &Judge, family: &[&LockRow]) -> Option<Finding> {
    let (analysis, row) = (judge.analysis, family[0]);
    let wait_ns: u64 = family.iter().map(|row| row.wait_ns).sum();
    let max_ns = family.iter().map(|row| row.lock.max_wait_ns).max()?;
    let is_arena = row.lock.kind == LockKind::MallocArena;
    // Where CPUs are short, holders are preempted and every lock is waited for a little.
    let runnable_ns = judge.work_ns + judge.run_queue.waiting_ns;
    let notable = is_arena || wait_ns >= runnable_ns / 20;
    let of_work = if is_arena { 0.05 } else { 0.1 };
    let heavy = notable && wait_ns >= 50 * MS && judge.matters(wait_ns, 0.05, of_work);
    if !heavy && max_ns < 1000 * MS {
        return None;
    }
    let mut text = format!(
        "Threads{} waited {} in {} for {} ({}){}: {}, the longest {}.",
        judge.within(row.lock.process),
        judge.time(View::LockWait, wait_ns),
        judge.duration(),
        row.short_name(),
        row.lock.kind.name(),
        match family.len() as u64 - 1 {
            0 => String::new(),
            more => format!(" and {} like it", counted(more, "lock")),
        },
        counted(family.iter().map(|row| row.waits).sum(), "wait"),
        time(max_ns as f64),
    );
    let waiter = analysis.party_sites(&row.waiters, 1).pop()?;
    let holder = analysis.party_sites(&row.holders, 1).pop();
    text += &format!(" {} waits most", code(&waiter));
    text += &match &holder {
        Some(holder) => {
            let process_of = |party: &Party| analysis.capture[party.thread].process;
            let by_process = heaviest_first(row.holders.iter().map(|h| (process_of(h), h.wait_ns)));
            let (process, held_ns) = by_process[0];
            let is_one_other = process != process_of(&row.waiters[0]) && held_ns > row.wait_ns / 2;
            let pid = analysis.capture[process].pid;
            let pid = if is_one_other { format!(" in pid {pid}") } else { String::new() };
            let part = percent(share(holder.value, row.wait_ns).min(1.0));
            format!("; {}{pid} held it for {part} of the waiting.", code(holder))
        }
        None if row.lock.kind == LockKind::Semaphore => ".".into(),
        None => "; no holder was seen to release it.".into(),
    };
    let blocked = row.holder_blocked();
    if let Some((wait, part)) = blocked {
        text +=
            &format!(" For {} of it the holder itself waited for {}.", percent(part), wait.what);
    }
    let view = if holder.is_some() { View::LockHolder } else { View::LockWait };
    let site = holder.as_ref().unwrap_or(&waiter);
    Some(Finding {
        id: if is_arena { "arena-contention" } else { "lock-contention" },
        text,
        advice: advise(row, &shorten(site.name), blocked.map(|(wait, _)| wait.cause)),
        evidence: Evidence { lock: Some(row.id), ..Evidence::at(view, Some(site)) },
        cost_ns: wait_ns,
    })
}

fn advise(row: &LockRow, culprit: &str, holder_waited_for: Option<Cause>) -> String {
    let name = row.lock.name.as_deref().unwrap_or_default();
    if let Some(remedy) = programs::lock_remedy(row.lock.kind, name) {
        return remedy;
    }
    let advice = match (row.lock.kind, holder_waited_for) {
        (LockKind::Semaphore, _) => {
            "Post it sooner, or raise its count if what it guards can bear more users at once."
        }
        (LockKind::Kernel, _) => {
            "The kernel frames of the lock-wait view name the resource. For the mmap lock, map and \
             unmap less often, at the price of keeping more memory."
        }
        (_, Some(Cause::None | Cause::Throttled)) => {
            "The holder lost its CPU with the lock held. Run fewer threads, or give them more CPU."
        }
        (_, Some(Cause::Lock(_))) => {
            return format!(
                "Ease the inner lock first, or do not take it in {culprit} while this one is held."
            );
        }
        (_, Some(Cause::Wait(reason))) if reason != WaitReason::Tracer => {
            return format!(
                "Release the lock before {culprit} blocks. What it guards may then change \
                 meanwhile, so check that again afterwards."
            );
        }
        _ => {
            return format!(
                "Move work out of the critical section in {culprit}, or split the lock so that \
                 threads share less. More threads only lengthen the queue."
            );
        }
    };
    advice.into()
}

fn deadlock(
    judge: &Judge,
    deadlock: &Deadlock,
    names: &FxHashMap<LockId, &str>,
) -> Option<Finding> {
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
            names.get(&member.waits_for).map_or_else(own_name, |name| name.to_string()),
            capture[holder.thread].tid,
        )
    });
    Some(Finding {
        id: "deadlock",
        text: format!("These threads can never go on: {}.", steps.collect::<Vec<_>>().join("; ")),
        advice: "Only a restart frees them, so keep this capture. Then take these locks in one \
                 order everywhere, and none twice."
            .into(),
        evidence: Evidence {
            view: View::LockWait,
            site: Some(analysis.site(View::LockWait, first.stack).into()),
            lock: Some(first.waits_for),
        },
        cost_ns: judge.duration_ns.saturating_mul(deadlock.cycle.len() as u64),
    })
}
