//! The whole capture on one screen: the verdict, the findings, then the figures behind them.

use std::io::{self, Write};
use std::path::Path;

use rustc_hash::FxHashMap;

use super::finding::Lines;
use super::layout::{Screen, WIDTH, clip, fit, wrap_within};
use super::{clients, requests, rows, subject};
use crate::analysis::findings::Kind;
use crate::analysis::{Analysis, Diagnosis, Episode, State, Total, Trust, Unit, View, share};
use crate::capture::Capture;
use crate::render::captions;
use crate::render::quantity::{self, WITHIN_A_FACTOR, counted, percent, time};
use crate::render::words;

/// Leaves `record` room to name its files within 40 lines.
const MAX_LINES: usize = 37;
const MAX_FINDING_LINES: usize = 19;
const TITLE_WIDTH: usize = 13;
const MAX_NOTES: usize = 2;
/// Rows below this share of their view are not worth a line.
const MIN_SHARE: f64 = 0.01;

const MIN_SLOW_PATH_NS: u64 = 1_000_000;

/// `file` is the capture's, if a report of that file alone would show the same.
pub fn summary(capture: &Capture, file: Option<&Path>, out: &mut dyn Write) -> io::Result<()> {
    let mut summary = Summary { analysis: &Analysis::new(capture), screen: Screen::default() };
    let diagnosis = summary.analysis.diagnose();
    summary.screen.add(0, wrap_within("", &words::headline(summary.analysis, &diagnosis), 3));
    summary.title();
    let file = file.and_then(|file| shlex::try_quote(file.to_str()?).ok());
    summary.findings(&diagnosis, file.as_deref());
    // The verdict has the worst.
    summary.episodes(diagnosis.worst_episodes().get(1..).unwrap_or_default());
    // What a hang waits for may be among those that were taken for idle.
    if diagnosis.findings.first().is_none_or(|own| matches!(own.kind, Kind::UnendedWait { .. })) {
        summary.list("Idle", clients::idle(summary.analysis), 1);
    }
    summary.list("Clients", clients::listeners(capture), 1);
    summary.list("Peers", clients::peers(capture), 1);
    summary.list("Followed", clients::followed(capture), 0);
    summary.load();
    summary.statements();
    summary.blockers();
    summary.locks();
    summary.allocations();
    summary.memory();
    summary.slow_paths();
    summary.cpu();
    summary.blocked();
    summary.programs();
    summary.notes();
    summary.screen.lines(MAX_LINES).iter().try_for_each(|line| writeln!(out, "{line}"))
}

struct Summary<'a> {
    analysis: &'a Analysis<'a>,
    screen: Screen,
}

impl Summary<'_> {
    fn title(&mut self) {
        let capture = self.analysis.capture;
        let mut title = subject(capture);
        if let Some(allocator) = capture.processes.iter().rev().find_map(|p| p.allocator.as_ref())
            && capture.processes.iter().flat_map(|p| &p.allocator).all(|other| other == allocator)
        {
            title += &format!(", {allocator}");
        }
        title += &match capture.overhead.budget {
            Some(budget) => {
                let why = captions::over_budget(capture).map(|why| format!("; {why}"));
                let (cost, why) = (percent(capture.overhead.estimated), why.unwrap_or_default());
                format!(", overhead ~{cost} (budget {}{why})", percent(budget))
            }
            None => ", every event recorded (--exact)".into(),
        };
        self.screen.add(0, [title, String::new()]);
    }

    /// The first in full, the others while there is room, and then only their headlines.
    fn findings(&mut self, diagnosis: &Diagnosis, file: Option<&str>) {
        let findings = &diagnosis.findings;
        if findings.is_empty() {
            let text = match diagnosis.verdict.state {
                State::Unknown => {
                    "No findings, but that is no all-clear: a part of the time is not known."
                }
                State::Idle if diagnosis.verdict.clients.is_some_and(|own| own.owed() >= 0.5) => {
                    "No findings. Nothing works on those requests, which is right only for long polls and the like."
                }
                _ => "No findings: nothing that was recorded looks like a stall.",
            };
            self.screen.add(0, [text.into()]);
        }
        let (mut room, mut is_brief) = (MAX_FINDING_LINES, false);
        for (index, finding) in findings.iter().enumerate() {
            let left = findings.len() - index - 1;
            if room == 1 && left > 0 {
                self.screen
                    .add(0, [format!("… and {} more, which --format json lists.", left + 1)]);
                break;
            }
            let own = Lines::new(self.analysis.capture, index + 1, finding);
            let advice = match findings[..index].iter().position(|f| f.advice == finding.advice) {
                Some(same) => own.line("Do", &format!("As for {}.", same + 1)),
                None => own.advice(finding),
            };
            let report = file.map(|file| format!("stalltrace report {file} ")).unwrap_or_default();
            let see = own.command("See", &format!("{report}--view {}", finding.evidence.view));
            let mut lines = [own.facts(), advice, vec![see]].concat();
            is_brief |= index > 0 && lines.len() + left.min(8) > room;
            if is_brief {
                lines.truncate(1);
            }
            room = room.saturating_sub(lines.len()).max(1);
            self.screen.add_whole(lines);
        }
        self.screen.add(0, [String::new()]);
    }

    fn episodes(&mut self, episodes: &[Episode]) {
        for (episode, index) in episodes.iter().take(3).zip(0..) {
            let title = if index == 0 { "Also" } else { "" };
            let line = format!("{title:<TITLE_WIDTH$}{}", words::episode(self.analysis, episode));
            self.screen.add(2 + 2 * index, [clip(&line, WIDTH)]);
        }
    }

    /// The first few lines, under a title. Those after the first give way ever sooner, unless `rank` is 0.
    fn list(&mut self, title: &str, lines: Vec<String>, rank: u8) {
        for (line, index) in lines.iter().take(3).zip(0..) {
            let title = if index == 0 { title } else { "" };
            self.screen.add(
                rank * (1 + 2 * index),
                [clip(&format!("{title:<TITLE_WIDTH$}{line}"), WIDTH)],
            );
        }
    }

    fn load(&mut self) {
        let analysis = self.analysis;
        self.section("Load", View::Load, |profile| {
            format!(
                "{} busy threads",
                profile.trust().mark(quantity::threads(analysis.busy_threads()))
            )
        });
        for (part, index) in analysis.load_parts().iter().take(5).zip(0..) {
            if part.share >= MIN_SHARE && share(part.ns, analysis.capture.duration_ns) >= 0.005 {
                self.screen.add(1 + 2 * index, [rows::load_part(analysis, part)]);
            }
        }
    }

    fn statements(&mut self) {
        let (analysis, duration_ns) = (self.analysis, self.analysis.capture.duration_ns);
        let mut lines = vec![requests::heading("Statements")];
        for (row, index) in analysis.statements().iter().take(5).zip(0..) {
            if row.share >= MIN_SHARE && share(row.ns, duration_ns) >= 0.001 {
                lines.push(requests::statement(analysis, row));
                self.screen.add(1 + index, lines.drain(..));
            }
        }
    }

    fn blockers(&mut self) {
        let (analysis, load_ns) = (self.analysis, self.analysis.total(View::Load));
        let roots = analysis.roots().filter(|root| share(root.wait_ns, load_ns) >= 5.0 * MIN_SHARE);
        for (root, index) in roots.take(2).zip(0..) {
            let titles = std::iter::once("Blocker").chain(std::iter::repeat(""));
            let lines = requests::tree(analysis, root).into_iter().take(6).zip(titles);
            let lines =
                lines.map(|(line, title)| clip(&format!("{title:<TITLE_WIDTH$}{line}"), WIDTH));
            self.screen.add(2 + 3 * index, lines);
        }
    }

    /// Starts a section, unless its view was not recorded or is empty, which it then says.
    fn section(
        &mut self,
        title: &str,
        view: View,
        text: impl FnOnce(&Total) -> String,
    ) -> Option<Total> {
        let profile = self.analysis.total_of(view)?;
        let text = profile.empty_because.as_ref().map_or_else(
            || text(&profile),
            |why| {
                if profile.interval.high.is_some() { format!("none: {why}") } else { why.clone() }
            },
        );
        self.screen.add_title(wrap_within(&format!("{title:<TITLE_WIDTH$}"), &text, 2));
        Some(profile).filter(|profile| profile.total > 0)
    }

    fn locks(&mut self) {
        let analysis = self.analysis;
        let (idle, locks): (Vec<_>, Vec<_>) =
            analysis.locks().into_iter().partition(|row| row.idle);
        let total_ns: u64 = locks.iter().map(|row| row.wait_ns).sum();
        self.section("Locks", View::LockWait, |profile| {
            let waited = profile.trust().mark(time(total_ns as f64));
            let text = format!("{waited} of waiting for {}", counted(locks.len() as u64, "lock"));
            match idle.len() as u64 {
                0 => text,
                count => format!("{text}, and {count} more on which threads only idle"),
            }
        });
        let shown = locks.iter().take(3).filter(|row| share(row.wait_ns, total_ns) >= MIN_SHARE);
        for (row, index) in shown.zip(0..) {
            self.screen.add(1 + 3 * index, [rows::lock(analysis, row, total_ns)]);
            if index == 0 || share(row.wait_ns, total_ns) >= 0.2 {
                self.screen.add(3 + 4 * index, rows::lock_parties(analysis, row, 1));
            }
        }
    }

    fn allocations(&mut self) {
        let analysis = self.analysis;
        let Some(profile) = self.section("Allocations", View::AllocCalls, |profile| {
            let bytes = analysis.interval(View::AllocBytes);
            let mut text = format!(
                "{} calls ({}/s) for {}",
                profile.interval.figure(Unit::Calls, profile.total),
                profile.interval.rate(profile.total, |calls| analysis.per_second(calls)),
                bytes.figure(Unit::Bytes, analysis.total(View::AllocBytes)),
            );
            if View::Temporary.table(analysis.capture).is_some() {
                let part = share(analysis.total(View::Temporary), profile.total).min(1.0);
                text += &format!(", {} temporary", percent(part));
            }
            if View::LiveBytes.table(analysis.capture).is_some() {
                text += &format!(
                    ", {} still live",
                    quantity::bytes(analysis.total(View::LiveBytes) as f64)
                );
            }
            text
        }) else {
            return;
        };
        if let Some(bytes) = analysis.counted_bytes().filter(|_| profile.trust() != Trust::Exact) {
            let bytes = quantity::bytes(bytes as f64);
            self.screen.add(
                2,
                [format!(
                    "{bytes:>16}        in all by jemalloc's exact count, in its size classes"
                )],
            );
        }
        let sizes = analysis.sizes();
        for (site, index) in analysis.sites(View::AllocCalls, 5).iter().zip(0..) {
            let size = sizes.get(site.name).and_then(|classes| rows::typical_size(classes));
            let remark = match size {
                Some(size) => format!("  (≤{size})"),
                None if site.frame.is_some() => format!("  ({})", rows::NO_SIZES),
                None => String::new(),
            };
            if index == 0 || share(site.value, profile.total) >= MIN_SHARE {
                let row = rows::site_row(analysis, View::AllocCalls, site, profile.total, &remark);
                self.screen.add(1 + 2 * index, [row]);
            }
        }
    }

    fn memory(&mut self) {
        let analysis = self.analysis;
        let Some(text) = crate::render::memory::summary(analysis) else { return };
        self.screen.add(1, wrap_within(&format!("{:<TITLE_WIDTH$}", "Memory"), &text, 2));
        let total = analysis.total(View::HeapGrowth);
        for (site, index) in analysis.sites(View::HeapGrowth, 2).iter().zip(0..) {
            if share(site.value, total) >= 0.2 {
                self.screen.add(
                    1 + 2 * index,
                    [rows::site_row(analysis, View::HeapGrowth, site, total, "  (stays)")],
                );
            }
        }
    }

    fn slow_paths(&mut self) {
        let analysis = self.analysis;
        let faults = analysis.total_of(View::PageFaults).filter(|faults| faults.total > 0);
        let Some(profile) = self.section("Slow paths", View::SlowPath, |profile| {
            let total = profile.interval.figure(Unit::Nanoseconds, profile.total);
            match &faults {
                Some(f) => {
                    format!(
                        "{total}, beside {} page faults",
                        f.interval.figure(Unit::Faults, f.total)
                    )
                }
                None => total,
            }
        }) else {
            return;
        };
        let paths = analysis.slow_paths();
        let shown = paths.iter().take(3).filter(|row| {
            row.total_ns >= MIN_SLOW_PATH_NS && share(row.total_ns, profile.total) >= MIN_SHARE
        });
        for (row, index) in shown.zip(0..) {
            self.screen.add(2 + 3 * index, [rows::slow_path(row, profile.total)]);
            if index == 0 && share(row.total_ns, analysis.capture.duration_ns) >= 0.001 {
                self.screen.add(6, rows::slow_path_parties(analysis, row, 1));
            }
        }
    }

    fn cpu(&mut self) {
        let analysis = self.analysis;
        let Some(profile) = self.section("CPU", View::Cpu, |profile| {
            let cpus = share(profile.total, analysis.capture.duration_ns);
            let extent = match analysis.capture.overhead.budget {
                Some(_) => format!("({cpus:.2} CPUs)"),
                None => "outside the probes".into(),
            };
            let allocator = match analysis.total(View::AllocTime) {
                0 => "no sample".into(),
                ns => format!("~{} of it", percent(share(ns, profile.total))),
            };
            let total = profile.interval.figure(Unit::Nanoseconds, profile.total);
            format!("{total} {extent}, {allocator} in the allocator")
        }) else {
            return;
        };
        for (site, index) in analysis.callers(View::Cpu, 3).iter().zip(0..) {
            if share(site.value, profile.total) >= MIN_SHARE {
                self.screen.add(
                    4 + 3 * index,
                    [rows::site_row(analysis, View::Cpu, site, profile.total, "")],
                );
            }
        }
    }

    fn blocked(&mut self) {
        let analysis = self.analysis;
        self.section("Blocked", View::OffCpu, |_| rows::waits(analysis, WIDTH - TITLE_WIDTH));
        self.section("Run queue", View::RunQueue, |_| rows::run_queue(analysis));
    }

    /// The busiest processes, where there are several.
    fn programs(&mut self) {
        const COLUMNS: [View; 4] = [View::Cpu, View::LockWait, View::AllocCalls, View::OffCpu];
        let (analysis, capture) = (self.analysis, self.analysis.capture);
        let mut totals = FxHashMap::<_, [u64; 4]>::default();
        for (column, view) in COLUMNS.into_iter().enumerate() {
            for (process, total) in analysis.by_process(view) {
                totals.entry(process).or_default()[column] = total;
            }
        }
        if totals.len() < 2 {
            return;
        }
        let mut totals: Vec<_> = totals.into_iter().collect();
        totals.sort_unstable_by_key(|&(id, t)| (std::cmp::Reverse((t[0] + t[1], t)), id));
        let recorded =
            || COLUMNS.into_iter().enumerate().filter(|(_, v)| v.table(capture).is_some());
        let several_hosts = capture.processes.iter().any(|p| p.host != capture.processes[0].host);
        let heading: String = recorded().map(|(_, view)| format!("{view:>14}")).collect();
        let mut lines =
            vec![format!("{}{heading}", fit(&format!("Processes    {}", totals.len()), 40))];
        for (&(id, sums), index) in totals.iter().take(5).zip(0..) {
            let process = &capture[id];
            let host = if several_hosts { format!(" on {}", process.host) } else { String::new() };
            let figure = |(column, view): (usize, View)| {
                let trust = Trust::new(analysis.estimated(view), false);
                let figure = trust.figure(view.unit(), sums[column]);
                format!("{:>14}", if sums[column] == 0 { "-" } else { &figure })
            };
            let name = fit(&format!("{:>16}  {}{host}", process.pid, process.name), 40);
            lines.push(name + &recorded().map(figure).collect::<String>());
            if index > 0 {
                self.screen.add(2 + 2 * index, lines.drain(..));
            }
        }
    }

    fn notes(&mut self) {
        let analysis = self.analysis;
        let profiles = View::recorded(analysis.capture).filter_map(|view| analysis.total_of(view));
        let profiles: Vec<_> = profiles.filter(|profile| profile.total > 0).collect();
        let least = profiles.iter().min_by(|a, b| a.complete_share.total_cmp(&b.complete_share));
        let mut footer = match least {
            Some(least) if least.complete_share < 1.0 => {
                format!(
                    "Complete stacks: {} in {}, the lowest.",
                    percent(least.complete_share),
                    least.view
                )
            }
            Some(_) => "All stacks are complete.".into(),
            None => "Nothing was recorded.".into(),
        };
        if let Some(lost @ 1..) =
            analysis.capture.tables.recorded().map(|table| table.lost).reduce(u64::saturating_add)
        {
            footer += &format!(" {} lost.", counted(lost, "stack"));
        }
        // The longer legend takes the blank line, and none from the figures.
        let nesting = "a < b means a ran under b.";
        let lines = match self.screen.contains(WITHIN_A_FACTOR) {
            true => [
                footer,
                format!("~ is an estimate, {WITHIN_A_FACTOR}2 is from half to twice it, {nesting}"),
            ],
            false => [String::new(), format!("{footer} ~ is an estimate, {nesting}")],
        };
        self.screen.add(0, lines);

        let notes = crate::render::notes(analysis);
        for note in notes.iter().take(MAX_NOTES) {
            self.screen.add(0, wrap_within("Note: ", note, 2));
        }
        for (note, rank) in notes.iter().skip(MAX_NOTES).zip(2..6) {
            self.screen.add(rank, wrap_within("Note: ", note, 2));
        }
        if notes.len() > MAX_NOTES {
            self.screen.add(
                0,
                [format!("All {} notes are under `warnings` in --format json.", notes.len())],
            );
        }
    }
}
