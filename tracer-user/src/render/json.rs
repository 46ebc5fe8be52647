//! The report for scripts. `docs/formats.md` lists its keys.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::memory::{by_size, to_json as memory};
use super::{finding, words};
use crate::analysis::{Analysis, LockRow, LockStack, Part, Site, SlowPathRow, Trust, View};
use crate::capture::{
    Blocker, Capture, Deadlock, EndKind, ProcessId, Session, SessionId, StackId, Standing,
};

/// Lists are cut to their heaviest entries; `folded` and `pprof` hold every stack.
const MAX_SITES: usize = 50;
const MAX_STACKS: usize = 50;
const MAX_STATEMENTS: usize = 500;
const MAX_LOCKS: usize = 500;
/// Later locks get a tenth of the stacks.
const DETAILED_LOCKS: usize = 50;

pub fn write(capture: &Capture, out: &mut dyn Write) -> io::Result<()> {
    let analysis = &Analysis::new(capture);
    let locks = analysis.locks();
    let views: serde_json::Map<_, _> =
        View::recorded(capture).map(|v| (v.name().into(), view(analysis, v))).collect();
    let (run_queue, diagnosis) = (analysis.run_queue(), analysis.diagnose());
    let report = json!({
        "schema": 1,
        "tool_version": capture.tool_version,
        "started_unix_ns": capture.started_unix_ns,
        "duration_ns": capture.duration_ns,
        "partial": capture.partial,
        "processes": processes(analysis),
        "clients": list(capture.sockets(EndKind::Listener), |(own, flow)| json!({
            "pid": capture[own.process].pid, "address": own.address, "connections": flow.total.connections,
            "in_flight": flow.owed(), "oldest_ns": flow.oldest_ns(), "latency_ns": flow.latency_ns(),
            "unread_bytes": flow.total.unread_bytes, "unsent_bytes": flow.total.unsent_bytes,
            "backlog": flow.mean(flow.total.backlog_ns).round() as u64,
        })),
        "peers": list(capture.sockets(EndKind::Peer), |(own, flow)| json!({
            "pid": capture[own.process].pid, "address": own.address, "connections": flow.total.connections,
            "peer_pid": own.owners.first().map(|owner| owner.pid), "owed": flow.owed(),
            "oldest_ns": flow.oldest_ns(), "latency_ns": flow.latency_ns(),
        })),
        "views": views,
        "counted_bytes": analysis.counted_bytes(),
        "overhead": capture.overhead,
        "overhead_parts": capture.overhead_parts,
        "slow_paths": list(&analysis.slow_paths(), |row| slow_path(analysis, row)),
        "lock_count": locks.len(),
        "locks": list(locks.iter().zip(0..MAX_LOCKS), |(row, rank)| {
            lock(analysis, row, if rank < DETAILED_LOCKS { MAX_STACKS } else { MAX_STACKS / 10 })
        }),
        "deadlocks": list(&capture.deadlocks, |cycle| deadlock(analysis, cycle, &locks)),
        "waits": list(analysis.waits(), |(reason, ns)| json!({"reason": reason, "wait_ns": ns})),
        "run_queue": {"waiting_ns": run_queue.waiting_ns, "throttled_ns": run_queue.throttled_ns},
        "verdict": {"state": diagnosis.verdict.state.name(), "text": words::verdict(analysis, &diagnosis)},
        "load": View::Load.table(capture).map(|_| load(analysis)),
        "findings": list(&diagnosis.findings, |found| finding::to_json(capture, found, &locks)),
        "episodes": list(diagnosis.worst_episodes(), |episode| json!({
            "from_ns": episode.from_ns, "to_ns": episode.to_ns, "text": words::episode(analysis, episode),
        })),
        "statements": list(analysis.statements().iter().take(MAX_STATEMENTS), |row| json!({
            "text": capture[row.key], "ns": row.ns, "share": row.share, "parts": parts(&row.parts),
        })),
        "sessions": list(analysis.sessions().iter().take(MAX_STATEMENTS), |row| {
            let Session { id, pid, user, database, state, .. } = &capture[row.key];
            json!({
                "session": id, "pid": pid, "user": user, "database": database, "state": state,
                "ns": row.ns, "share": row.share,
            })
        }),
        "blockers": list(&capture.blockers, |found| blocker(analysis, found)),
        "memory": list(by_size(&capture.memory), |own| memory(capture, own)),
        "resident_bytes": analysis.resident_ends(),
        "unnamed_modules": list(analysis.modules_lacking_names(), |module| json!({
            "name": module.name, "build_id": module.build_id, "debug_package": module.debug_package,
        })),
        "warnings": super::notes(analysis),
    });
    print(&report, out)
}

/// JSON escapes only the first 32 control characters, and a terminal obeys others too.
pub(super) fn print(value: &Value, out: &mut dyn Write) -> io::Result<()> {
    let text = serde_json::to_string_pretty(value)?;
    let mut rest = text.as_str();
    while let Some((at, c)) = rest.char_indices().find(|&(_, c)| c > '~' && super::is_obeyed(c)) {
        write!(out, "{}\\u{:04x}", &rest[..at], u32::from(c))?;
        rest = &rest[at + c.len_utf8()..];
    }
    writeln!(out, "{rest}")
}

fn list<T>(items: impl IntoIterator<Item = T>, entry: impl FnMut(T) -> Value) -> Value {
    items.into_iter().map(entry).collect()
}

fn names(analysis: &Analysis, stack: StackId) -> Value {
    analysis.names(stack).collect()
}

/// The targets, and then those that were followed.
fn processes(analysis: &Analysis) -> Value {
    let followed = analysis.capture.followed.iter().flat_map(Capture::with_followed);
    let followed = followed.flat_map(|service| recorded_processes(&Analysis::new(service)));
    recorded_processes(analysis).into_iter().chain(followed).collect()
}

fn recorded_processes(analysis: &Analysis) -> Vec<Value> {
    let entries = analysis.capture.processes.iter().map(|process| {
        json!({
            "followed": process.standing != Standing::Target,
            "pid": process.pid, "name": process.name, "host": process.host,
            "allocator": process.allocator, "server": process.server, "totals": {},
        })
    });
    let mut entries: Vec<Value> = entries.collect();
    for (id, entry) in entries.iter_mut().enumerate() {
        let spots =
            analysis.capture.blind_spots.iter().filter(|spot| spot.covers(ProcessId(id as u32)));
        entry["blind_spots"] = list(spots, |spot| json!({"aspect": spot.aspect, "why": spot.why}));
    }
    for view in View::recorded(analysis.capture) {
        for (process, total) in analysis.by_process(view) {
            entries[process.0 as usize]["totals"][view.name()] = total.into();
        }
    }
    let mut standings = analysis.capture.processes.iter().map(|process| process.standing);
    entries.retain(|_| standings.next() != Some(Standing::Outsider));
    entries
}

fn parts(parts: &[Part]) -> Value {
    list(
        parts.iter().take(MAX_SITES),
        |part| json!({"class": part.class.name(), "name": part.name, "ns": part.ns, "share": part.share}),
    )
}

fn load(analysis: &Analysis) -> Value {
    let idle = analysis.idle_places().into_iter().take(MAX_SITES);
    json!({
        "busy_threads": analysis.busy_threads(), "parts": parts(&analysis.load_parts()),
        "idle": list(idle, |(code, ns)| json!({"functions": code.0, "ns": ns})),
    })
}

fn blocker(analysis: &Analysis, blocker: &Blocker) -> Value {
    let (capture, session) = (analysis.capture, &analysis.capture[blocker.session]);
    let ids = |sessions: &[SessionId]| list(sessions, |session| capture[*session].id.into());
    let sample = blocker.blocked_by.is_empty().then(|| analysis.blocker_sample(blocker)).flatten();
    json!({
        "pid": session.pid, "session": session.id, "user": session.user, "database": session.database,
        "state": blocker.state, "statement": blocker.statement.map(|id| &capture[id]),
        "transaction_age_ns": blocker.transaction_age_ns, "object": blocker.object,
        "blocked": blocker.blocked, "wait_ns": blocker.wait_ns, "certain": blocker.certain,
        "blocked_by": ids(&blocker.blocked_by),
        "stack": sample.map(|sample| names(analysis, sample.stack)),
        "queue": list(&blocker.queue, |queued| json!({
            "session": capture[queued.session].id, "blocked_by": ids(&queued.blocked_by),
            "statement": queued.statement.map(|id| &capture[id]),
        })),
    })
}

fn view(analysis: &Analysis, view: View) -> Value {
    let Some(profile) = analysis.total_of(view) else { return Value::Null };
    let has_sizes = matches!(view, View::AllocCalls | View::AllocBytes);
    let sizes = if has_sizes { analysis.sizes() } else { FxHashMap::default() };
    let site = |site: Site| {
        let mut entry = json!({
            "name": site.name, "value": site.value, "lower_bound": site.lower_bound,
            "interval": site.interval, "callers": site.callers,
            "file": site.frame.and_then(|frame| frame.file.as_ref()),
            "line": site.frame.and_then(|frame| frame.line),
        });
        if has_sizes {
            entry["sizes"] = list(
                sizes.get(site.name).into_iter().flatten(),
                |&(bucket, calls)| json!({"max_bytes": 2u64.saturating_pow(bucket.into()), "calls": calls}),
            );
        }
        entry
    };
    let mut entry = json!({
        "unit": view.unit().name(),
        "total": profile.total,
        "interval": profile.interval,
        "estimated": profile.estimated,
        "lower_bound": profile.lower_bound,
        "complete_share": profile.complete_share,
        "lost": profile.lost,
        "empty_because": profile.empty_because,
        "sites": list(analysis.sites(view, MAX_SITES), site),
        "statements": list(analysis.by_statement(view).into_iter().take(MAX_SITES), |(id, value)| {
            json!({"text": analysis.capture[id], "value": value})
        }),
    });
    if view == View::AllocTime {
        entry["callers"] = list(analysis.callers(view, MAX_SITES), site);
    }
    entry
}

/// Stacks that differ only in addresses look the same here, and are one entry. Keeps the first
/// item of each.
fn by_names<T, W: Copy + PartialOrd + std::ops::AddAssign>(
    analysis: &Analysis,
    items: impl IntoIterator<Item = (T, u32, StackId, W)>,
) -> Vec<(T, W)> {
    let (mut places, mut merged) = (FxHashMap::default(), Vec::<(T, W)>::new());
    for (item, group, stack, weight) in items {
        let frames = analysis.capture[stack].frames.iter().map(|&frame| analysis.namesake(frame));
        let place = *places.entry((group, frames.collect::<Vec<_>>())).or_insert(merged.len());
        match merged.get_mut(place) {
            Some((_, sum)) => *sum += weight,
            None => merged.push((item, weight)),
        }
    }
    merged.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap_or(std::cmp::Ordering::Equal));
    merged.truncate(MAX_STACKS);
    merged
}

fn slow_path(analysis: &Analysis, row: &SlowPathRow) -> Value {
    let path = row.path;
    let stacks = by_names(analysis, row.stacks.iter().map(|s| (s.stack, 0, s.stack, s.value)));
    let freed_by = by_names(analysis, path.freed_by.iter().map(|f| (f.stack, 0, f.stack, f.share)));
    let mut triggers = path.triggers.clone();
    triggers.sort_by_key(|trigger| std::cmp::Reverse(trigger.total_ns));
    json!({
        "name": path.name,
        "status": path.status,
        "note": path.note,
        "calls": row.calls,
        "calls_interval": row.calls_interval,
        "total_ns": row.total_ns,
        "max_ns": path.max_ns,
        "max_is_lower_bound": row.longest().trust == Trust::LowerBound,
        "max_stack": path.max_stack.map(|stack| names(analysis, stack)),
        "bytes": path.bytes,
        "triggers": triggers,
        "stacks": list(stacks, |(stack, ns)| json!({"stack": names(analysis, stack), "total_ns": ns})),
        "freed_by": list(freed_by, |(stack, share)| json!({"stack": names(analysis, stack), "share": share})),
    })
}

fn lock(analysis: &Analysis, row: &LockRow, max_stacks: usize) -> Value {
    let capture = analysis.capture;
    let parties = |parties: &[LockStack]| {
        let keyed = parties.iter().map(|p| (*p, capture[p.thread].process.0, p.stack, p.wait_ns));
        list(by_names(analysis, keyed).into_iter().take(max_stacks), |(party, wait_ns)| {
            let thread = &capture[party.thread];
            json!({
                "stack": names(analysis, party.stack), "wait_ns": wait_ns,
                "site": analysis.site(View::LockWait, party.stack),
                "pid": capture[thread.process].pid, "tid": thread.tid,
            })
        })
    };
    let buckets = row.lock.histogram.iter().zip(0..).filter(|&(&waits, _)| waits > 0);
    json!({
        "name": row.name,
        "kind": row.lock.kind,
        "pid": capture[row.lock.process].pid,
        "address": row.lock.address.map(|address| format!("{address:#x}")),
        "waits": row.waits,
        "wait_ns": row.wait_ns,
        "max_wait_ns": row.lock.max_wait_ns,
        "idle": row.idle,
        "histogram": list(buckets, |(waits, n)| {
            json!({"max_ns": 4u64.saturating_pow(n).saturating_mul(1000), "waits": waits})
        }),
        "waiters": parties(&row.waiters),
        "holders": parties(&row.holders),
        "holder_waits": list(row.holder_waits.iter().take(max_stacks), |wait| json!({
            "for": words::awaited(&wait.what), "wait_ns": wait.wait_ns,
            "stack": wait.stack.map(|stack| names(analysis, stack)),
        })),
    })
}

fn deadlock(analysis: &Analysis, deadlock: &Deadlock, locks: &[LockRow]) -> Value {
    let capture = analysis.capture;
    let cycle = list(&deadlock.cycle, |member| {
        let thread = &capture[member.thread];
        let row = locks.iter().find(|row| row.id == member.waits_for);
        json!({
            "pid": capture[thread.process].pid, "tid": thread.tid, "thread": thread.name,
            "waits_for": row.map(|row| &row.name).or(capture[member.waits_for].name.as_ref()),
            "stack": names(analysis, member.stack),
        })
    });
    json!({"cycle": cycle})
}
