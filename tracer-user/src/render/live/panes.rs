//! What the live screen shows of a capture, as printable text.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::analysis::{Analysis, Part, Served, Trust, Unit, View, share};
use crate::capture::{Capture, Cause, Sample, SlowPathId, StackId, StatementId};
use crate::render::quantity;
use crate::render::words::{self, Wording};
use crate::render::{captions, paths, printable};

const ROWS_KEPT: usize = 100;
const PARTS_KEPT: usize = 12;
const STACKS_KEPT: usize = 20;
const RECENT_NS: u64 = 5_000_000_000;
/// The newest events of a running recording are still in the kernel, so rates leave them out.
const SETTLING_NS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct Contents {
    pub title: String,
    pub status: String,
    pub verdict: String,
    /// The most pressing finding or warning.
    pub alert: String,
    /// Empty until the first capture.
    pub panes: Vec<Pane>,
}

#[derive(Default)]
pub struct Pane {
    pub title: &'static str,
    /// Those of the figures, and last that of the name.
    pub headings: [&'static str; 4],
    pub rows: Vec<Row>,
    pub if_empty: String,
}

#[derive(Clone)]
pub struct Row {
    pub figures: [String; 3],
    pub name: String,
    pub context: String,
    pub stacks: Vec<StackRow>,
}

#[derive(Clone)]
pub struct StackRow {
    /// Such as `waiter`.
    pub role: &'static str,
    pub share: f64,
    /// Each frame's name and source, innermost first.
    pub frames: Vec<(String, String)>,
    /// An index into `frames`.
    pub site: usize,
}

impl Contents {
    /// Rates over the last few seconds, or over the `whole` capture.
    pub fn new(capture: &Capture, whole: bool) -> Self {
        let (slices, length_ns) =
            if whole { (0..u64::MAX, capture.duration_ns) } else { recent_slices(capture) };
        let period = Period { analysis: Analysis::new(capture), slices, length_ns };
        let diagnosis = period.analysis.diagnose();
        let note = capture.blind_spots.first().map(|spot| &spot.why).or(capture.warnings.first());
        let alert = diagnosis.findings.first().map(|finding| Wording::of(capture, finding).gist());
        let status = format!(
            "{} s traced · overhead ~{} · rates {}",
            capture.duration_ns / 1_000_000_000,
            quantity::percent(capture.overhead.estimated),
            match whole {
                true => "since the start".into(),
                false => format!("of the last {:.0} s", length_ns as f64 / 1e9),
            }
        );
        Self {
            title: text(&captions::title(capture)),
            status,
            verdict: text(&words::headline(&period.analysis, &diagnosis)),
            alert: alert.as_ref().or(note).map(|alert| text(alert)).unwrap_or_default(),
            panes: [period.load(), period.locks(), period.slow_paths(), period.allocations()]
                .into_iter()
                .chain(period.statements())
                .collect(),
        }
    }
}

/// The slices of the last few seconds, and their length.
fn recent_slices(capture: &Capture) -> (Range<u64>, u64) {
    let slice_ns = capture.slice_ns.max(1);
    let settled = capture.duration_ns.saturating_sub(SETTLING_NS) / slice_ns;
    // To wait for the end of a long slice would make the screen stale.
    let (end, end_ns) = match capture.partial && settled > 0 && slice_ns <= 2 * SETTLING_NS {
        true => (settled, settled * slice_ns),
        false => (u64::MAX, capture.duration_ns),
    };
    let first = end_ns.saturating_sub(RECENT_NS) / slice_ns;
    (first..end, end_ns - first * slice_ns)
}

fn text(name: &str) -> String {
    printable(name).into_owned()
}

/// A part of a capture.
struct Period<'a> {
    analysis: Analysis<'a>,
    slices: Range<u64>,
    length_ns: u64,
}

/// Some samples of one view, summed.
#[derive(Default)]
struct Group {
    count: u64,
    value: u64,
    lower_bound: bool,
    weight: u64,
    stacks: FxHashMap<StackId, u64>,
}

impl Group {
    fn heaviest_stacks(&self) -> Vec<(StackId, u64)> {
        let mut stacks: Vec<_> = self.stacks.iter().map(|(&id, &weight)| (id, weight)).collect();
        stacks.sort_unstable_by_key(|&(stack, weight)| (Reverse(weight), stack));
        stacks
    }
}

impl Period<'_> {
    /// The heaviest groups of a view's samples.
    fn groups<K: Copy + Ord + std::hash::Hash>(
        &self,
        view: View,
        key: impl Fn(&Sample) -> K,
    ) -> Vec<(K, Group)> {
        let mut groups = FxHashMap::<K, Group>::default();
        let samples = self.analysis.samples(view);
        for (sample, weight) in samples.filter(|(s, _)| self.slices.contains(&s.slice.into())) {
            let group = groups.entry(key(sample)).or_default();
            group.count += sample.count;
            group.value += sample.value;
            group.lower_bound |= sample.lower_bound;
            group.weight += weight;
            *group.stacks.entry(sample.stack).or_default() += weight;
        }
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_unstable_by_key(|(key, group)| (Reverse(group.weight), *key));
        groups
    }

    /// A group's count and its value in `unit`, for each second.
    fn rates(&self, view: View, group: &Group, unit: Unit) -> [String; 2] {
        let trust = Trust::new(self.analysis.estimated(view), group.lower_bound);
        let rate = |amount: u64| amount as f64 * 1e9 / self.length_ns.max(1) as f64;
        [trust.rate(rate(group.count)), unit.format(rate(group.value))].map(|f| trust.mark(f))
    }

    fn stack_row(&self, role: &'static str, view: View, stack: StackId, share: f64) -> StackRow {
        let capture = self.analysis.capture;
        let frames = capture[stack].frames.iter().rev().map(|&frame| &capture[frame]);
        let frames = frames.map(|frame| match (&frame.file, frame.line, frame.module) {
            (Some(file), Some(line), _) => {
                let base_name = file.rsplit('/').next().unwrap_or(file);
                (text(&frame.name), text(&format!("{base_name}:{line}")))
            }
            (.., Some(module)) => (text(&frame.name), text(&capture[module].name)),
            _ => (text(&frame.name), if frame.kernel { "kernel" } else { "" }.into()),
        });
        let root = capture[stack].incomplete.as_deref().map(paths::incomplete);
        let depth = self.analysis.site_depth(view, stack);
        StackRow {
            role,
            share,
            frames: frames.chain(root.map(|root| (text(&root), String::new()))).collect(),
            site: depth.map_or(0, |depth| capture[stack].frames.len() - 1 - depth),
        }
    }

    fn stack_rows(&self, role: &'static str, view: View, of: &Group, total: u64) -> Vec<StackRow> {
        let stacks = of.heaviest_stacks().into_iter().take(STACKS_KEPT);
        stacks.map(|(id, weight)| self.stack_row(role, view, id, share(weight, total))).collect()
    }

    /// A group's heaviest site and its callers.
    fn main_site(&self, view: View, group: &Group) -> Vec<&str> {
        let stacks = group.heaviest_stacks().into_iter().map(|(id, weight)| (id, weight, false));
        let site = self.analysis.sites_of(view, stacks, 1).pop();
        site.map(|site| [vec![site.name], site.callers].concat()).unwrap_or_default()
    }

    fn if_empty(&self, view: View) -> String {
        match self.analysis.total_of(view).map(|profile| profile.empty_because) {
            None => "not recorded".into(),
            Some(None) => "none lately; a shows all since the start".into(),
            Some(Some(reason)) => text(&reason),
        }
    }

    fn load(&self) -> Pane {
        let view = View::Load;
        let is_recent = |sample: &Sample| self.slices.contains(&sample.slice.into());
        let row = |part: &Part| {
            let mut group = Group::default();
            for sample in self.analysis.part_samples(part).filter(|sample| is_recent(sample)) {
                *group.stacks.entry(sample.stack).or_default() += sample.value;
            }
            let threads = format!("{:.2}", share(part.ns, self.length_ns));
            Row {
                figures: [threads, quantity::percent(part.share), part.class.name().into()],
                name: text(&part.name),
                context: text(&format!("  in {}", self.main_site(view, &group).join(" ← "))),
                stacks: self.stack_rows("thread", view, &group, part.ns),
            }
        };
        Pane {
            title: "Load",
            headings: ["THREADS", "SHARE", "CLASS", "PART"],
            rows: self.analysis.parts_where(is_recent).iter().take(PARTS_KEPT).map(row).collect(),
            if_empty: self.if_empty(view),
        }
    }

    fn statements(&self) -> Option<Pane> {
        let (view, capture) = (View::Load, self.analysis.capture);
        capture.statements.first()?;
        let groups: FxHashMap<_, _> =
            self.groups(view, |s| s.request.statement).into_iter().collect();
        let total_ns = groups.values().map(|group| group.weight).sum();
        let is_recent = |sample: &Sample| self.slices.contains(&sample.slice.into());
        let row = |served: &Served<StatementId>| {
            let split = Served::<StatementId>::COLUMNS.into_iter().zip(served.split());
            let split = split.filter(|(_, part)| *part >= 0.05);
            let split: Vec<_> =
                split.map(|(name, part)| format!("{name} {:.0}%", part * 100.0)).collect();
            let threads = format!("{:.2}", share(served.ns, self.length_ns));
            Row {
                figures: [threads, quantity::percent(share(served.ns, total_ns)), split.join(" ")],
                name: text(&capture[served.key]),
                context: String::new(),
                stacks: self.stack_rows("thread", view, &groups[&Some(served.key)], served.ns),
            }
        };
        let rows =
            self.analysis.load_by(|sample| sample.request.statement.filter(|_| is_recent(sample)));
        Some(Pane {
            title: "Statements",
            headings: ["THREADS", "SHARE", "SPENT ON", "STATEMENT"],
            rows: rows.iter().take(ROWS_KEPT).map(row).collect(),
            if_empty: self.if_empty(view),
        })
    }

    fn allocations(&self) -> Pane {
        let view = View::AllocCalls;
        let sites = self.groups(view, |sample| self.analysis.site(view, sample.stack));
        let total = sites.iter().map(|(_, site)| site.count).sum();
        let row = |(name, site): &(&str, Group)| {
            let [calls, bytes] = self.rates(view, site, Unit::Bytes);
            let callers = self.main_site(view, site).into_iter().skip(1);
            Row {
                figures: [calls, bytes, quantity::percent(share(site.count, total))],
                name: text(name),
                context: text(&callers.flat_map(|caller| [" ← ", caller]).collect::<String>()),
                stacks: self.stack_rows("caller", view, site, site.count),
            }
        };
        Pane {
            title: "Allocation sites",
            headings: ["CALLS/S", "BYTES/S", "SHARE", "SITE"],
            rows: sites.iter().take(ROWS_KEPT).map(row).collect(),
            if_empty: self.if_empty(view),
        }
    }

    fn locks(&self) -> Pane {
        let view = View::LockWait;
        let locks = self.analysis.locks().into_iter().filter(|row| !row.idle);
        let locks: FxHashMap<_, _> = locks.map(|row| (Cause::Lock(row.id), row)).collect();
        let holders: FxHashMap<_, _> =
            self.groups(View::LockHolder, |s| s.cause).into_iter().collect();
        let row = |(cause, waiters): (Cause, Group)| {
            let lock = locks.get(&cause)?;
            let [waits, waited] = self.rates(view, &waiters, Unit::Nanoseconds);
            let mut context = format!("  {}", lock.lock.kind.name());
            let mut stacks = Vec::new();
            if let Some(holders) = holders.get(&cause) {
                context += &format!(", held by {}", self.main_site(view, holders).join(" ← "));
                stacks = self.stack_rows("holder", view, holders, waiters.value);
            }
            stacks.extend(self.stack_rows("waiter", view, &waiters, waiters.value));
            let figures = [waited, waits, quantity::time(lock.lock.max_wait_ns as f64)];
            Some(Row { figures, name: text(&lock.name), context: text(&context), stacks })
        };
        Pane {
            title: "Locks",
            headings: ["WAITED/S", "WAITS/S", "MAX EVER", "LOCK"],
            rows: self
                .groups(view, |s| s.cause)
                .into_iter()
                .filter_map(row)
                .take(ROWS_KEPT)
                .collect(),
            if_empty: self.if_empty(view),
        }
    }

    fn slow_paths(&self) -> Pane {
        let view = View::SlowPath;
        let row = |id: SlowPathId, calls: &Group| {
            let path = &self.analysis.capture[id];
            let [count, time] = self.rates(view, calls, Unit::Nanoseconds);
            let mut stacks = self.stack_rows("pays", view, calls, calls.value);
            let freed_by = path.freed_by.iter().take(STACKS_KEPT);
            stacks.extend(freed_by.map(|by| self.stack_row("freed", view, by.stack, by.share)));
            Row {
                figures: [time, count, quantity::time(path.max_ns as f64)],
                name: text(&path.name),
                context: text(&format!("  in {}", self.main_site(view, calls).join(" ← "))),
                stacks,
            }
        };
        let groups = self.groups(view, |sample| sample.cause);
        let rows = groups.iter().filter_map(|(cause, calls)| match cause {
            Cause::SlowPath(id) => Some(row(*id, calls)),
            _ => None,
        });
        Pane {
            title: "Slow paths",
            headings: ["TIME/S", "CALLS/S", "MAX EVER", "SLOW PATH"],
            rows: rows.collect(),
            if_empty: self.if_empty(view),
        }
    }
}
