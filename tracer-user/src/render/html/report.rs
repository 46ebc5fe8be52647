//! The data of the report of one capture, as `ReportData` in `page/types.d.ts` describes it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::columns::Columns;
use super::document::{Page, list, page_files};
use crate::analysis::{
    Analysis, Diagnosis, Finding, LockRow, Party, Profile, SlowPathRow, State, View, quantity,
};
use crate::capture::{Capture, Cause, Deadlock, Sample, StackId};
use crate::render::captions::{self, CauseNames};
use crate::render::interner::Interner;
use crate::render::paths::{PathMaker, Paths};
use crate::render::{notes, text};

const PAGE: Page = Page {
    scripts: page_files![
        "selection.js",
        "chart.js",
        "stacks.js",
        "explorer.js",
        "requests.js",
        "locks.js",
        "allocator.js",
        "report.js",
    ],
    styles: page_files!["report.css"],
};

/// `page/explorer.js` has the same figure.
const SITES_LISTED: usize = 6;
const STATEMENTS_LISTED: usize = 50;
const BLOCKERS_LISTED: usize = 5;
const LOCKS_LISTED: usize = 500;
/// The flame graphs have the rest.
const STACKS_LISTED: usize = 8;
const SIZE_SITES_LISTED: usize = 5;

/// Writes the report, which holds every view and shows `first` when it is opened.
pub fn write_opening_on(
    capture: &Capture,
    first: Option<View>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let analysis = Analysis::new(capture);
    let (mut locks, Diagnosis { verdict, findings, episodes }) =
        (analysis.locks(), analysis.diagnose());
    locks.sort_by_key(|row| row.idle);
    let names = CauseNames::new(capture, &locks);
    let mut paths = Paths::default();
    let mut report = Report {
        analysis: &analysis,
        paths: paths.of(capture),
        columns: Columns::default(),
        sites: Interner::default(),
        causes: Interner::default(),
    };
    let first = first
        .or_else(|| findings.first().map(|finding| finding.evidence.view))
        .or_else(|| analysis.default_view());
    let profiles = View::ALL.into_iter().filter_map(|view| analysis.profile(view));
    let data = json!({
        "title": captions::title(capture),
        "facts": facts(capture),
        "verdict": verdict.headline(),
        "is_known": verdict.state != State::Unknown,
        "episodes": list(&episodes, |episode| episode.text.clone().into()),
        "warnings": notes(&analysis),
        "duration_ns": capture.duration_ns,
        "slice_ns": capture.slice_ns,
        "threads": list(&capture.threads, |thread| json!({"name": thread.name, "tid": thread.tid})),
        "first_view": first.map_or("", View::name),
        "views": list(profiles, |profile| report.view(&profile)),
        "findings": list(&findings, |found| finding(found, capture)),
        "statements": list(analysis.statements().iter().take(STATEMENTS_LISTED), |row| {
            json!({"text": capture[row.key], "ns": row.ns, "share": row.share, "split": row.split()})
        }),
        "blockers": list(analysis.roots().take(BLOCKERS_LISTED), |root| {
            text::blocker_tree(&analysis, root).into()
        }),
        "locks": list(locks.iter().take(LOCKS_LISTED), |row| report.lock(row)),
        "locks_left_out": locks.len().saturating_sub(LOCKS_LISTED),
        "deadlocks": list(&capture.deadlocks, |deadlock| report.deadlock(deadlock, &names)),
        "slow_paths": list(&analysis.slow_paths(), |row| report.slow_path(row)),
        "sizes": sizes(&analysis),
        // These two come last, since the others add to them.
        "sites": report.sites.values,
        "causes": list(&report.causes.values, |&cause| names.get(cause).into()),
    });
    let columns = report.columns;
    PAGE.write(data, &paths, columns, out)
}

struct Report<'p, 'a> {
    analysis: &'p Analysis<'a>,
    paths: PathMaker<'p, 'a>,
    columns: Columns,
    sites: Interner<&'a str>,
    causes: Interner<Cause>,
}

impl Report<'_, '_> {
    fn view(&mut self, profile: &Profile) -> Value {
        let Self { analysis, paths, columns, sites, causes } = self;
        let (capture, view) = (analysis.capture, profile.view);
        let (samples, weights): (Vec<&Sample>, Vec<u64>) = analysis.samples(view).unzip();
        let samples = || samples.iter();
        let path = samples().map(|s| paths.path(Some(capture[s.thread].process), s.stack));
        let site = samples().map(|s| sites.id(analysis.site(view, s.stack)));
        let listed = analysis.sites(view, SITES_LISTED);
        json!({
            "name": view.name(),
            "unit": view.unit().name(),
            "about": view.description(),
            "total": profile.total,
            "estimated": profile.estimated,
            "lower_bound": profile.lower_bound,
            "complete_share": profile.complete_share,
            "lost": profile.lost,
            "empty_because": profile.empty_because,
            "interval": profile.interval.remark(view.unit()).trim(),
            "unsampled": view.table(capture).map(|table| &table.unsampled),
            "callers": list(&listed, |site| json!([site.name, site.callers])),
            "figures": list(&listed, |site| {
                json!([site.name, site.interval.map(|of| of.figure(view.unit(), site.value))])
            }),
            "samples": {
                "path": columns.add(path),
                "site": columns.add(site),
                "thread": columns.add(samples().map(|s| s.thread.0)),
                "slice": columns.add(samples().map(|s| s.slice)),
                "cause": columns.add(samples().map(|s| causes.id(s.cause))),
                "lower_bound": columns.add(samples().map(|s| s.lower_bound)),
                "weight": columns.add(weights),
            },
        })
    }

    fn stack(&mut self, view: View, stack: StackId, weight: impl Into<Value>) -> Value {
        let (path, site) = (self.paths.path(None, stack), self.analysis.site(view, stack));
        json!({"path": path, "site": site, "weight": weight.into()})
    }

    fn parties(&mut self, parties: &[Party]) -> Value {
        let listed = parties.iter().take(STACKS_LISTED);
        list(listed, |party| self.stack(View::LockWait, party.stack, party.wait_ns))
    }

    fn lock(&mut self, row: &LockRow) -> Value {
        json!({
            "id": row.id,
            "cause": self.causes.id(Cause::Lock(row.id)),
            "name": row.name,
            "kind": row.lock.kind.name(),
            "pid": self.analysis.capture[row.lock.process].pid,
            "address": row.lock.address.map(|address| format!("{address:#x}")),
            "idle": row.idle,
            "waits": row.waits,
            "wait_ns": row.wait_ns,
            "max_wait_ns": row.lock.max_wait_ns,
            "histogram": row.lock.histogram,
            "holder": self.analysis.party_sites(&row.holders, 1).first().map(|site| site.name),
            "waiters": self.parties(&row.waiters),
            "holders": self.parties(&row.holders),
            "holder_waits": list(row.holder_waits.iter().take(STACKS_LISTED), |wait| {
                json!([wait.what, wait.wait_ns])
            }),
        })
    }

    fn deadlock(&mut self, deadlock: &Deadlock, names: &CauseNames) -> Value {
        list(&deadlock.cycle, |member| {
            let thread = &self.analysis.capture[member.thread];
            json!({
                "thread": format!("{} (tid {})", thread.name, thread.tid),
                "lock": names.get(Cause::Lock(member.waits_for)),
                "stack": self.stack(View::LockWait, member.stack, 0),
            })
        })
    }

    fn slow_path(&mut self, row: &SlowPathRow) -> Value {
        let path = row.path;
        json!({
            "name": path.name,
            "cause": self.causes.id(Cause::SlowPath(row.id)),
            "status": path.status.name(),
            "note": path.note,
            "calls": row.calls,
            "total_ns": row.total_ns,
            "max_ns": path.max_ns,
            "bytes": path.bytes,
            "triggers": list(&path.triggers, |by| json!([by.trigger.phrase(), by.calls])),
            "payers": list(row.stacks.iter().take(STACKS_LISTED), |payer| {
                self.stack(View::SlowPath, payer.stack, payer.value)
            }),
            "freed_by": list(path.freed_by.iter().take(STACKS_LISTED), |freed| {
                self.stack(View::FreeCalls, freed.stack, freed.share)
            }),
        })
    }
}

fn finding(finding: &Finding, capture: &Capture) -> Value {
    let evidence = &finding.evidence;
    let search = evidence.site.as_ref().map_or(String::new(), |site| format!("\"{site}\""));
    let lock = evidence.lock.map_or(String::new(), |lock| lock.0.to_string());
    let target = match evidence.view {
        _ if finding.id == "deadlock" && !capture.deadlocks.is_empty() => "locks".into(),
        View::SlowPath => "slow-paths".into(),
        _ if !lock.is_empty() => format!("lock-{lock}"),
        _ => "stacks".into(),
    };
    json!({
        "id": finding.id,
        "text": finding.text,
        "advice": finding.advice,
        "target": target,
        "state": {"view": evidence.view.name(), "search": search, "lock": lock},
    })
}

fn facts(capture: &Capture) -> Vec<(&'static str, String)> {
    let processes = || capture.processes.iter();
    let started = jiff::Timestamp::from_nanosecond(capture.started_unix_ns.into())
        .map(|time| time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string());
    let cost = quantity::percent(capture.overhead.estimated);
    let overhead = match capture.overhead.budget {
        Some(budget) => format!("~{cost}, budget {}", quantity::percent(budget)),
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

/// All allocations by size class, then those of the busiest sites.
fn sizes(analysis: &Analysis) -> Value {
    let mut sites: Vec<_> = analysis.sizes().into_iter().collect();
    let calls = |classes: &[(u8, u64)]| classes.iter().map(|&(_, calls)| calls).sum::<u64>();
    sites.sort_by_cached_key(|(site, classes)| (Reverse(calls(classes)), *site));
    let mut all = BTreeMap::<u8, u64>::new();
    for &(bucket, calls) in sites.iter().flat_map(|(_, classes)| classes) {
        *all.entry(bucket).or_default() += calls;
    }
    sites.truncate(SIZE_SITES_LISTED);
    if sites.len() > 1 {
        sites.insert(0, ("All sites", all.into_iter().collect()));
    }
    list(sites, |(site, classes)| json!({"site": site, "classes": classes}))
}
