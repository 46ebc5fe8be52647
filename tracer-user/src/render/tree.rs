//! Functions by inclusive and own weight, with the trees of their callers.

use std::cmp::Reverse;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::printable;
use super::text::{describe_view, fit};
use crate::analysis::{Analysis, View, WeightedStack, share};
use crate::capture::{Capture, Frame, FrameId, ProcessId, StackId};

/// Rows and branches below this share of the view are left out.
const MIN_SHARE: f64 = 0.005;
/// However flat the profile, so many functions show by their own weight.
const MIN_SELF_ROWS: usize = 20;

/// A function within a program.
struct Row<'a> {
    process: &'a str,
    frame: Option<&'a Frame>,
    children: u64,
    own: u64,
    /// The stacks that end in it.
    stacks: Vec<WeightedStack>,
}

pub fn write(capture: &Capture, view: View, out: &mut dyn Write) -> io::Result<()> {
    let analysis = Analysis::new(capture);
    let Some(profile) = analysis.total_of(view) else { return Ok(()) };
    writeln!(out, "# {}", describe_view(&analysis, &profile))?;
    let mut rows = rows(&analysis, view);
    rows.sort_by_key(|row| Reverse(row.own));
    let mut rank = 0;
    rows.retain(|row| {
        rank += 1;
        share(row.children, profile.total) >= MIN_SHARE || (rank <= MIN_SELF_ROWS && row.own > 0)
    });
    rows.sort_by_key(|row| Reverse(row.children));
    writeln!(out, "# Below a function are the callers of its self weight. [k] is the kernel.\n#")?;
    writeln!(out, "# Children     Self  {:15}  {:20}  Symbol", "Process", "Module")?;
    let tree = Tree { analysis: &analysis, total: profile.total };
    for row in rows {
        let module = match row.frame {
            Some(Frame { kernel: true, .. }) => "[kernel]",
            Some(&Frame { module: Some(id), .. }) => &capture[id].name,
            _ => "[unknown]",
        };
        let bounded = row.stacks.iter().any(|stack| stack.lower_bound);
        writeln!(
            out,
            "{:>10} {:>8}  {}  {}  [{}] {}{}",
            tree.percent(row.children),
            tree.percent(row.own),
            fit(row.process, 15),
            fit(module, 20),
            if row.frame.is_some_and(|frame| frame.kernel) { 'k' } else { '.' },
            row.frame.map_or("[unknown]".into(), symbol),
            if bounded { " (at least)" } else { "" },
        )?;
        let min_weight = (profile.total as f64 * MIN_SHARE).min(row.own as f64 / 10.0);
        if share(row.own, row.children) >= MIN_SHARE && row.frame.is_some() {
            tree.callers(row.stacks, min_weight, out)?;
            writeln!(out)?;
        }
    }
    Ok(())
}

fn rows<'a>(analysis: &Analysis<'a>, view: View) -> Vec<Row<'a>> {
    let capture = analysis.capture;
    let name = |weighted: &WeightedStack| capture[weighted.process].name.as_str();
    let mut stacks = analysis.stacks(view);
    stacks.sort_unstable_by_key(|weighted| weighted.stack);
    stacks.sort_by_key(name);
    // For each frame the row of its function, which is stale if it belongs to an earlier program.
    let mut places = vec![None; capture.frames.len()];
    let mut rows = Vec::<Row>::new();
    let mut sums = Vec::<Sum>::new();
    for program in stacks.chunk_by(|a, b| name(a) == name(b)) {
        let (process, first_row) = (name(&program[0]), rows.len() as u32);
        let mut functions = FxHashMap::default();
        let mut row_of = |id: Option<FrameId>, rows: &mut Vec<Row<'a>>| {
            let function = id.map(|id| (analysis.namesake(id), capture[id].kernel));
            *functions.entry(function).or_insert_with(|| {
                let frame = id.map(|id| &capture[id]);
                rows.push(Row { process, frame, children: 0, own: 0, stacks: Vec::new() });
                rows.len() as u32 - 1
            })
        };
        for weighted in program {
            let frames = &capture[weighted.stack].frames;
            let mut place = 0;
            for id in frames.iter().copied().map(Some).chain(frames.is_empty().then_some(None)) {
                let known = id.and_then(|id| places[id.0 as usize]).filter(|&row| row >= first_row);
                place = known.unwrap_or_else(|| row_of(id, &mut rows));
                id.inspect(|id| places[id.0 as usize] = Some(place));
                sums.resize(rows.len(), Sum::default());
                sums[place as usize].add(weighted);
            }
            rows[place as usize].own += weighted.value;
            rows[place as usize].stacks.push(*weighted);
        }
    }
    rows.iter_mut().zip(sums).for_each(|(row, sum)| row.children = sum.children);
    rows
}

/// Kept apart from its row, so that the sums of many functions fit the caches.
#[derive(Clone, Copy, Default)]
struct Sum {
    children: u64,
    latest: Option<(StackId, ProcessId)>,
}

impl Sum {
    /// Counts a stack once, however often it recurses.
    fn add(&mut self, weighted: &WeightedStack) {
        let key = (weighted.stack, weighted.process);
        if self.latest.replace(key) != Some(key) {
            self.children += weighted.value;
        }
    }
}

fn symbol(frame: &Frame) -> String {
    format!("{}{}", printable(&frame.name), if frame.inlined { " (inlined)" } else { "" })
}

struct Tree<'a> {
    analysis: &'a Analysis<'a>,
    total: u64,
}

/// Stacks that agree on their innermost `depth` frames.
struct Branch {
    stacks: Vec<WeightedStack>,
    weight: u64,
    depth: usize,
    /// What stands before its own line, and before those below it.
    lead: String,
    indent: String,
}

impl Tree<'_> {
    fn percent(&self, weight: u64) -> String {
        format!("{:.2}%", share(weight, self.total) * 100.0)
    }

    fn caller(&self, weighted: &WeightedStack, depth: usize) -> Option<FrameId> {
        self.analysis.capture[weighted.stack].frames.iter().rev().nth(depth).copied()
    }

    /// A chain without forks stays at one indentation, and only a fork shows percentages.
    fn callers(
        &self,
        stacks: Vec<WeightedStack>,
        min_weight: f64,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let capture = self.analysis.capture;
        let weight = stacks.iter().map(|stack| stack.value).sum();
        let mut pending =
            vec![Branch { stacks, weight, depth: 1, lead: String::new(), indent: " ".repeat(12) }];
        while let Some(branch) = pending.pop() {
            let first = &branch.stacks[0];
            match (self.caller(first, branch.depth - 1), &capture[first.stack].incomplete) {
                _ if branch.depth == 1 => {}
                (Some(id), _) => {
                    let mark = if capture[id].kernel { " [k]" } else { "" };
                    writeln!(out, "{}{}{mark}", branch.lead, symbol(&capture[id]))?;
                }
                (None, reason) => {
                    let reason = printable(reason.as_deref().unwrap_or_default());
                    writeln!(out, "{}[incomplete: {reason}]", branch.lead)?;
                    continue;
                }
            }
            pending.extend(self.fork(branch, min_weight).into_iter().rev());
        }
        Ok(())
    }

    fn fork(&self, branch: Branch, min_weight: f64) -> Vec<Branch> {
        let mut groups = FxHashMap::<_, (u64, Vec<WeightedStack>)>::default();
        for weighted in branch.stacks {
            let caller = self.caller(&weighted, branch.depth).map(|id| self.analysis.namesake(id));
            if caller.is_some() || self.analysis.capture[weighted.stack].incomplete.is_some() {
                let group = groups.entry(caller).or_default();
                group.0 += weighted.value;
                group.1.push(weighted);
            }
        }
        let mut groups: Vec<_> =
            groups.into_iter().filter(|(_, g)| g.0 as f64 >= min_weight).collect();
        groups.sort_unstable_by_key(|(caller, (weight, _))| (Reverse(*weight), *caller));
        let last = groups.len().saturating_sub(1);
        let grow = |(index, (_, (weight, stacks)))| {
            let indent = &branch.indent;
            let (lead, indent) = match (weight == branch.weight, index == last) {
                (true, _) => (indent.clone(), indent.clone()),
                (false, true) => {
                    (format!("{indent}`-{}- ", self.percent(weight)), format!("{indent}    "))
                }
                (false, false) => {
                    (format!("{indent}|-{}- ", self.percent(weight)), format!("{indent}|   "))
                }
            };
            Branch { stacks, weight, depth: branch.depth + 1, lead, indent }
        };
        groups.into_iter().enumerate().map(grow).collect()
    }
}
