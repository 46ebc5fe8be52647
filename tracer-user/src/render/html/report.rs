//! The data of the report of one capture, as `ReportData` in `page/types.d.ts` describes it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::columns::Columns;
use super::document::{Page, list, page_files};
use super::{findings, overview};
use crate::analysis::{
    Analysis, Class, Diagnosis, LockRow, LockStack, SlowPathRow, Total, Unit, View, heaviest_first,
};
use crate::capture::{Capture, Cause, Deadlock, Sample, StackId};
use crate::render::captions::{self, CauseNames};
use crate::render::interner::Interner;
use crate::render::paths::{PathMaker, Paths};
use crate::render::words;
use crate::render::{notes, text};

const PAGE: Page = Page {
    scripts: page_files![
        "selection.js",
        "clock.js",
        "range.js",
        "chart.js",
        "load.js",
        "lines.js",
        "stacks.js",
        "findings.js",
        "explorer.js",
        "requests.js",
        "locks.js",
        "allocator.js",
        "report.js",
    ],
    styles: page_files!["overview.css", "report.css"],
};

/// `page/explorer.js` has the same figure.
const SITES_LISTED: usize = 6;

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
    let (mut locks, diagnosis) = (analysis.locks(), analysis.diagnose());
    let Diagnosis { verdict, findings, .. } = &diagnosis;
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
    let found = list(findings.iter().enumerate(), |(index, found)| {
        findings::finding(&analysis, found, index, &mut report.columns)
    });
    let mut opening = match found.get(0).filter(|_| first.is_none()) {
        Some(found) => found["state"].clone(),
        None => json!({"view": first.or_else(|| analysis.default_view()).map_or("", View::name)}),
    };
    opening["lock"] = "".into();
    let mut profiles: Vec<_> =
        View::ALL.into_iter().filter_map(|view| analysis.total_of(view)).collect();
    profiles.sort_by_key(|profile| (profile.total == 0, profile.view != View::Load));
    let data = json!({
        "title": captions::title(capture),
        "facts": overview::facts(capture),
        "clock": overview::clock(capture),
        "cpus": capture.cpus,
        "classes": Class::ALL.map(Class::name),
        "state": verdict.state.name(),
        "verdict": words::headline(&analysis, &diagnosis),

        "episodes": list(diagnosis.worst_episodes(), |episode| {
            json!({"text": words::episode(&analysis, episode), "from_ns": episode.from_ns, "to_ns": episode.to_ns})
        }),
        "warnings": notes(&analysis),
        "duration_ns": capture.duration_ns,
        "slice_ns": capture.slice_ns,
        "threads": list(&capture.threads, |thread| json!({"name": thread.name, "tid": thread.tid})),
        "opening": opening,
        "views": list(profiles, |profile| report.view(&profile)),
        "findings": found,
        "statements": capture.statements,
        "sessions": overview::sessions(&analysis),
        "clients": overview::clients(capture),
        "memory": overview::memory(&analysis, findings),
        "blockers": list(analysis.roots().take(BLOCKERS_LISTED), |root| {
            json!({"lines": text::blocker_tree(&analysis, root), "from_ns": root.from_ns, "to_ns": root.to_ns})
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
    fn view(&mut self, profile: &Total) -> Value {
        let Self { analysis, paths, columns, sites, causes } = self;
        let (capture, view) = (analysis.capture, profile.view);
        let (samples, weights): (Vec<&Sample>, Vec<u64>) = analysis.samples(view).unzip();
        let samples = || samples.iter();
        let path = samples().map(|s| paths.path(Some(capture[s.thread].process), s.stack));
        let site = samples().map(|s| sites.id(analysis.site(view, s.stack)));
        let listed = analysis.sites(view, SITES_LISTED);
        let classes = (view == View::Load).then(|| analysis.load_classes());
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
                "statement": columns.add(samples().map(|s| s.request.statement.map_or(0, |id| id.0 + 1))),
                "session": columns.add(samples().map(|s| s.request.session.map_or(0, |id| id.0 + 1))),
                "class": columns.add(classes.into_iter().flatten().map(|class| class as u8)),
                "weight": columns.add(weights),
            },
        })
    }

    fn stack(&mut self, view: View, stack: StackId, weight: impl Into<Value>) -> Value {
        let (path, site) = (self.paths.path(None, stack), self.analysis.site(view, stack));
        json!({"path": path, "site": site, "weight": weight.into()})
    }

    /// Stacks that read alike are one row, whatever their process.
    fn parties(&mut self, parties: &[LockStack]) -> Value {
        let capture = self.analysis.capture;
        let mut alike = BTreeMap::<Vec<&str>, (StackId, u64, BTreeSet<u32>)>::new();
        for party in parties {
            let names =
                capture[party.stack].frames.iter().map(|&frame| capture[frame].name.as_str());
            let names = names.chain(capture[party.stack].incomplete.as_deref()).collect();
            let (_, wait_ns, pids) =
                alike.entry(names).or_insert((party.stack, 0, BTreeSet::new()));
            *wait_ns += party.wait_ns;
            pids.extend(
                (capture.processes.len() > 1).then(|| capture[capture[party.thread].process].pid),
            );
        }
        let mut rows: Vec<_> = alike.into_values().collect();
        rows.sort_by_key(|&(_, wait_ns, _)| Reverse(wait_ns));
        list(rows.into_iter().take(STACKS_LISTED), |(stack, wait_ns, pids)| {
            let mut row = self.stack(View::LockWait, stack, wait_ns);
            row["pids"] = json!(pids);
            row
        })
    }

    fn lock(&mut self, row: &LockRow) -> Value {
        let holder_waits =
            heaviest_first(row.holder_waits.iter().map(|wait| (&wait.what, wait.wait_ns)));
        let holder_waits: Vec<_> =
            holder_waits.into_iter().map(|(what, ns)| (words::awaited(what), ns)).collect();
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
            "holder_waits": holder_waits[..holder_waits.len().min(STACKS_LISTED)],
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
            "id": row.id,
            "name": path.name,
            "cause": self.causes.id(Cause::SlowPath(row.id)),
            "status": path.status.name(),
            "note": path.note,
            "calls": row.calls,
            "calls_range": row.calls_interval.remark(Unit::Calls),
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
