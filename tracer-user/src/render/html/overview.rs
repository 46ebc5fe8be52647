//! The report's data on the recording as a whole: its facts, its clock, its sessions, its clients and its memory.

use serde_json::{Value, json};

use super::document::list;
use crate::analysis::findings::Kind;
use crate::analysis::{Analysis, Finding, reading_at, share};
use crate::capture::{Capture, EndKind, MemoryReading, SessionId, Traffic};
use crate::render::quantity;
use crate::render::words::{client, local_time, peers};
use crate::render::{captions, memory};

const POINTS: u64 = 240;
/// Memory that moves by less than this part of itself has nothing to say.
const LEAST_MEMORY_CHANGE: f64 = 0.05;

pub fn facts(capture: &Capture) -> Vec<(&'static str, String)> {
    let processes = || capture.processes.iter();
    let started = jiff::Timestamp::from_nanosecond(capture.started_unix_ns.into())
        .map(|time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string());
    let cost = quantity::percent(capture.overhead.estimated);
    let overhead = match capture.overhead.budget {
        Some(budget) => {
            let why = captions::over_budget(capture).map(|why| format!("; {why}"));
            format!("~{cost}, budget {}{}", quantity::percent(budget), why.unwrap_or_default())
        }
        None => format!("~{cost}, no budget"),
    };
    let mut facts = vec![
        match &capture.processes[..] {
            [only] => ("Pid", only.pid.to_string()),
            all => ("Processes", all.len().to_string()),
        },
        ("Host", captions::listed(processes().map(|process| process.host.as_str()))),
        ("Threads", capture.threads.len().to_string()),
        ("Allocator", captions::listed(processes().filter_map(|p| p.allocator.as_deref()))),
        ("Started", started.unwrap_or_default()),
        ("Duration", quantity::time(capture.duration_ns as f64)),
        ("Overhead", overhead),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    facts
}

/// In the writer's time zone, as the times in the findings are.
pub fn clock(capture: &Capture) -> Value {
    let start = local_time(capture, 0);
    json!({
        "start_ns": start.time().duration_since(jiff::civil::Time::midnight()).as_nanos() as u64,
        "zone": start.strftime("%Z").to_string(),
        "skipped_ns": capture.skipped_ns,
    })
}

pub fn sessions(analysis: &Analysis) -> Value {
    list(0..analysis.capture.sessions.len() as u32, |id| {
        client(analysis.capture, SessionId(id)).into()
    })
}

/// The mean numbers of requests, at even distances in time.
pub fn clients(capture: &Capture) -> Option<Value> {
    let line = |kind: EndKind, time: fn(&Traffic) -> u64| -> Vec<f64> {
        let sockets = capture.sockets(kind);
        let at = |at_ns: u64| {
            let readings = sockets.iter().filter_map(|(own, _)| {
                let reading =
                    own.readings.get(own.readings.partition_point(|own| own.to_ns < at_ns));
                reading.filter(|own| own.to_ns <= at_ns.saturating_add(own.span_ns))
            });
            readings.map(|own| share(time(own), own.span_ns)).sum::<f64>()
        };
        // The last census comes just before the end.
        let last_ns =
            sockets.iter().filter_map(|own| Some(own.0.readings.last()?.to_ns)).max().unwrap_or(0);
        let end_ns = if last_ns >= capture.duration_ns / POINTS * (POINTS - 1) {
            last_ns
        } else {
            capture.duration_ns
        };
        (0..=POINTS).map(|point| at(end_ns / POINTS * point)).collect()
    };
    let mut lines = vec![
        ("in flight", line(EndKind::Listener, |own| own.owed_ns)),
        ("owed by peers", line(EndKind::Peer, |own| own.owed_ns)),
        ("not yet read", line(EndKind::Listener, |own| own.unread_ns + own.backlog_ns)),
    ];
    lines.retain(|(_, counts)| counts.iter().any(|count| *count > 0.0));
    let summary = capture.clients().as_ref().and_then(peers::in_flight).unwrap_or_default();
    (!lines.is_empty()).then(|| json!({"summary": summary.trim_end(), "lines": lines}))
}

/// All processes together, at even distances in time.
pub fn memory(analysis: &Analysis, findings: &[Finding]) -> Option<Value> {
    let all = &analysis.capture.memory;
    let times_ns = || (0..=POINTS).map(|point| analysis.capture.duration_ns / POINTS * point);
    let last_ns = analysis.last_reading_ns()?;
    let resident: Vec<u64> = times_ns()
        .map(|at_ns| analysis.resident_bytes(|memory| reading_at(memory, at_ns.min(last_ns))))
        .collect();
    let sum = |figure: fn(&MemoryReading) -> u64| -> Vec<u64> {
        let at = |at_ns: u64| {
            all.iter().filter_map(|memory| reading_at(memory, at_ns.min(last_ns))).map(figure).sum()
        };
        times_ns().map(at).collect()
    };
    let (least, most) = (*resident.iter().min()? as f64, *resident.iter().max()? as f64);
    let is_at_issue = findings.iter().any(|found| {
        matches!(
            found.kind,
            Kind::Growth { .. } | Kind::MemoryPressure { .. } | Kind::Fragmentation { .. }
        )
    });
    (is_at_issue || most - least > LEAST_MEMORY_CHANGE * most).then(|| {
        let lines = [
            ("resident", resident),
            ("heap", sum(|r| r.heap_bytes.unwrap_or(0))),
            ("swapped", sum(|r| r.swapped_bytes)),
        ];
        let lines: Vec<_> =
            lines.into_iter().filter(|(_, sizes)| sizes.iter().any(|&size| size > 0)).collect();
        json!({"summary": memory::summary(analysis), "lines": lines})
    })
}
