//! One view as a long table.

use std::io::{self, Write};

use super::finding::Lines;
use super::layout::{WIDTH, clip, wrap};
use super::rows::{self, INDENT};
use super::{describe_view, requests, subject};
use crate::analysis::{Analysis, Site, Total, Trust, View, share};
use crate::capture::Capture;
use crate::render::quantity::{self, counted, time};
use crate::render::words;

const MAX_SITES: usize = 30;
const MAX_LOCKS: usize = 15;
const MAX_STATEMENTS: usize = 20;
const MAX_BLOCKERS: usize = 5;
const MAX_PROCESSES: usize = 20;

pub fn view(capture: &Capture, view: View, out: &mut dyn Write) -> io::Result<()> {
    let analysis = &Analysis::new(capture);
    let Some(profile) = analysis.total_of(view) else { return Ok(()) };
    let mut lines = vec![subject(capture)];
    lines.extend(wrap("", &describe_view(analysis, &profile)));
    lines.iter_mut().for_each(|line| *line = clip(line, WIDTH));
    // These are wrapped, but for their commands, which must stay whole.
    let findings = findings(analysis, view);
    if !findings.is_empty() {
        lines.extend([String::new(), "Findings".into()].into_iter().chain(findings));
    }
    let mut section = |title: &str, rows: Vec<String>| {
        if !rows.is_empty() {
            let all = [String::new(), title.into()].into_iter().chain(rows);
            lines.extend(all.map(|line| clip(line.trim_end(), WIDTH)));
        }
    };
    match view {
        View::LockWait | View::LockHolder => {
            section("Deadlocks", deadlocks(analysis));
            section("Locks", locks(analysis));
        }
        View::Load => {
            let diagnosis = analysis.diagnose();
            section("Verdict", wrap("  ", &words::headline(analysis, &diagnosis)));
            section(
                "Episodes",
                diagnosis
                    .worst_episodes()
                    .iter()
                    .flat_map(|episode| wrap("- ", &words::episode(analysis, episode)))
                    .collect(),
            );
            let parts = analysis.load_parts();
            section(
                "Parts",
                parts.iter().take(MAX_SITES).map(|part| rows::load_part(analysis, part)).collect(),
            );
        }
        View::SlowPath => section("Slow paths", slow_paths(analysis, profile.total)),
        View::OffCpu => section("Reasons", wrap("  ", &rows::waits(analysis, usize::MAX))),
        View::RunQueue => section("Reasons", wrap("  ", &rows::run_queue(analysis))),
        _ => {}
    }
    if matches!(view, View::Load | View::LockWait | View::LockHolder) {
        let trees =
            analysis.roots().take(MAX_BLOCKERS).flat_map(|root| requests::tree(analysis, root));
        section("Blockers", trees.map(|line| format!("  {line}")).collect());
    }
    if view == View::Load {
        let (statements, sessions) = (analysis.statements(), analysis.sessions());
        let rows =
            statements.iter().take(MAX_STATEMENTS).map(|row| requests::statement(analysis, row));
        section(&requests::heading("Statements"), rows.collect());
        let rows = sessions.iter().take(MAX_STATEMENTS).map(|row| requests::session(analysis, row));
        section(&requests::heading("Sessions"), rows.collect());
    } else {
        section("Statements", requests::by_statement(analysis, view, MAX_STATEMENTS));
    }
    section(view.description(), sites(analysis, &profile, &analysis.sites(view, MAX_SITES)));
    if matches!(view, View::Cpu | View::AllocTime) {
        let callers = analysis.callers(view, MAX_SITES);
        section("By the application's nearest function", sites(analysis, &profile, &callers));
    }
    section("Processes", processes(analysis, &profile));
    section(
        "Notes",
        crate::render::notes(analysis).iter().flat_map(|note| wrap("- ", note)).collect(),
    );
    lines.iter().try_for_each(|line| writeln!(out, "{line}"))
}

fn findings(analysis: &Analysis, view: View) -> Vec<String> {
    let of_locks = |view| matches!(view, View::LockWait | View::LockHolder);
    let findings = analysis.diagnose().findings;
    let related = findings.iter().zip(1..).filter(|(finding, _)| {
        view == View::Load
            || finding.evidence.view == view
            || (of_locks(finding.evidence.view) && of_locks(view))
    });
    let lines =
        related.map(|(finding, number)| (Lines::new(analysis.capture, number, finding), finding));
    lines.flat_map(|(lines, finding)| [lines.facts(), lines.advice(finding)].concat()).collect()
}

fn sites(analysis: &Analysis, profile: &Total, sites: &[Site]) -> Vec<String> {
    let has_sizes = matches!(profile.view, View::AllocCalls | View::AllocBytes);
    let sizes = if has_sizes { analysis.sizes() } else { Default::default() };
    let mut lines = Vec::new();
    for site in sites {
        let place = site.frame.and_then(|frame| Some((frame.file.as_ref()?, frame.line?)));
        let place = place.map_or(String::new(), |(file, line)| {
            format!("  ({}:{line})", file.rsplit('/').next().unwrap_or(file))
        });
        lines.push(rows::site_row(analysis, profile.view, site, profile.total, &place));
        if let Some(classes) = sizes.get(site.name) {
            let classes =
                classes.iter().map(|&(bucket, calls)| (quantity::size_class(bucket), calls));
            lines.extend(wrap(&format!("{INDENT}  sizes "), &rows::histogram(classes)));
        } else if has_sizes && site.frame.is_some() {
            lines.push(format!("{INDENT}  {}", rows::NO_SIZES));
        }
    }
    if let rest @ 1.. = profile.total - sites.iter().map(|site| site.value).sum::<u64>() {
        let figure = Trust::new(profile.estimated, false).figure(profile.view.unit(), rest);
        lines.push(rows::row(&figure, share(rest, profile.total), "all others"));
    }
    lines
}

fn locks(analysis: &Analysis) -> Vec<String> {
    let (locks, total_ns) = (analysis.locks(), analysis.total(View::LockWait));
    let mut lines = Vec::new();
    for row in locks.iter().take(MAX_LOCKS) {
        lines.push(rows::lock(analysis, row, total_ns));
        lines.extend(rows::lock_parties(analysis, row, 3));
        let classes =
            row.lock.histogram.iter().zip(0..).map(|(&waits, n)| (time(1e3 * 4f64.powi(n)), waits));
        lines.extend(wrap(&format!("{INDENT}waits    "), &rows::histogram(classes)));
    }
    if locks.len() > MAX_LOCKS {
        lines.push(format!(
            "{INDENT}and {}",
            counted((locks.len() - MAX_LOCKS) as u64, "more lock")
        ));
    }
    lines
}

fn deadlocks(analysis: &Analysis) -> Vec<String> {
    let capture = analysis.capture;
    let members = capture.deadlocks.iter().flat_map(|deadlock| &deadlock.cycle);
    let stacks = members.map(|member| {
        let frames = capture[member.stack].frames.iter().rev().map(|&frame| &capture[frame]);
        let names: Vec<_> =
            frames.filter(|frame| !frame.kernel).map(|frame| &*frame.name).collect();
        wrap(
            &format!("{:>13}  ", format!("tid {}", capture[member.thread].tid)),
            &names.join(" < "),
        )
    });
    stacks.flatten().collect()
}

fn slow_paths(analysis: &Analysis, total_ns: u64) -> Vec<String> {
    let mut lines = Vec::new();
    for row in analysis.slow_paths() {
        let path = row.path;
        if row.calls == 0 && row.total_ns == 0 {
            lines.push(format!("{INDENT}{}: no call ({})", path.name, path.status.name()));
        } else {
            lines.push(rows::slow_path(&row, total_ns));
            lines.extend(rows::slow_path_parties(analysis, &row, 3));
        }
        for count in path.triggers.iter().filter(|count| count.calls > 0) {
            let calls = row.trust().mark(counted(count.calls, "call"));
            let total = row.trust().mark(time(count.total_ns as f64));
            lines.push(format!("{INDENT}set off by {}: {calls}, {total}", count.trigger.phrase()));
        }
        lines.extend(path.note.iter().flat_map(|note| wrap(INDENT, note)));
    }
    lines
}

fn processes(analysis: &Analysis, profile: &Total) -> Vec<String> {
    if analysis.capture.processes.len() < 2 {
        return Vec::new();
    }
    let row = |(id, total): (crate::capture::ProcessId, u64)| {
        let process = &analysis.capture[id];
        let figure = Trust::new(profile.estimated, false).figure(profile.view.unit(), total);
        let name = format!("{} (pid {} on {})", process.name, process.pid, process.host);
        rows::row(&figure, share(total, profile.total), &name)
    };
    analysis.by_process(profile.view).into_iter().take(MAX_PROCESSES).map(row).collect()
}
