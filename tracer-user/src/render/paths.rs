//! Stacks as the flame graphs show them: under their process, and marked if incomplete.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::interner::Interner;
use crate::analysis::diff::{Diff, StackChange};
use crate::analysis::without_suffix;
use crate::capture::{Capture, Frame, ProcessId, StackId};

/// What decides a frame's colour. `html/page/data.js` lists these in the same order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Program,
    Library,
    Kernel,
    Unnamed,
    Incomplete,
    Process,
}

/// Frames with one label merge into one box.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Label<'a> {
    pub name: Cow<'a, str>,
    pub kind: Kind,
    pub inlined: bool,
}

/// A label at one place in the source. What is unknown is empty, or 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Step<'a> {
    pub label: u32,
    pub module: &'a str,
    pub file: &'a str,
    pub line: u32,
}

#[derive(Default)]
pub struct Paths<'a> {
    pub labels: Interner<Label<'a>>,
    pub steps: Interner<Step<'a>>,
    /// The ids of the steps of all paths, end to end.
    walk: Vec<u32>,
    ends: Vec<usize>,
}

impl<'a> Paths<'a> {
    /// Starts to take stacks from `capture`.
    pub fn of<'p>(&'p mut self, capture: &'a Capture) -> PathMaker<'p, 'a> {
        PathMaker {
            paths: self,
            capture,
            steps: vec![None; capture.frames.len()],
            roots: vec![None; capture.processes.len()],
            first_made: vec![None; capture.stacks.len()],
            later_made: FxHashMap::default(),
        }
    }

    /// Path `n` is stack `n`, by the names of its frames alone: the rest differs between builds.
    pub fn of_changes(stacks: &[StackChange<'a>]) -> Self {
        let mut paths = Self::default();
        for stack in stacks {
            let root = stack.incomplete.map(|_| ("[incomplete]", Kind::Incomplete));
            let frames = stack.frames.iter().map(|f| (without_suffix(&f.name), Kind::Program));
            for (name, kind) in root.into_iter().chain(frames) {
                let step = paths.placeless(name, kind);
                paths.walk.push(step);
            }
            paths.ends.push(paths.walk.len());
        }
        paths
    }

    /// The ids of a path's steps, root first.
    pub fn get(&self, path: u32) -> &[u32] {
        let start = path.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.walk[start..self.ends[path as usize]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        (0..self.ends.len() as u32).map(|path| self.get(path))
    }

    fn placeless(&mut self, name: impl Into<Cow<'a, str>>, kind: Kind) -> u32 {
        let label = self.labels.id(Label { name: name.into(), kind, inlined: false });
        self.steps.id(Step { label, ..Step::default() })
    }
}

pub struct PathMaker<'p, 'a> {
    paths: &'p mut Paths<'a>,
    capture: &'a Capture,
    /// For each frame of the capture.
    steps: Vec<Option<u32>>,
    /// For each process, the step that bears its name.
    roots: Vec<Option<u32>>,
    /// For each stack, the root and the path that it was first given. Few get a second root.
    first_made: Vec<Option<(Option<u32>, u32)>>,
    later_made: FxHashMap<(StackId, Option<u32>), u32>,
}

impl<'a> PathMaker<'_, 'a> {
    pub fn path(&mut self, process: Option<ProcessId>, stack: StackId) -> u32 {
        let capture = self.capture;
        let root = process.map(|id| {
            let name = capture[id].name.as_str();
            *self.roots[id.0 as usize]
                .get_or_insert_with(|| self.paths.placeless(name, Kind::Process))
        });
        let next = self.paths.ends.len() as u32;
        let path = match *self.first_made[stack.0 as usize].get_or_insert((root, next)) {
            (first_root, path) if first_root == root => path,
            _ => *self.later_made.entry((stack, root)).or_insert(next),
        };
        if path != next {
            return path;
        }
        let reason = capture[stack].incomplete.as_ref();
        let mark = reason.map(|why| self.paths.placeless(incomplete(why), Kind::Incomplete));
        self.paths.walk.extend(root.into_iter().chain(mark));
        for &frame in &capture[stack].frames {
            let step = self.steps[frame.0 as usize].unwrap_or_else(|| self.step(&capture[frame]));
            self.steps[frame.0 as usize] = Some(step);
            self.paths.walk.push(step);
        }
        self.paths.ends.push(self.paths.walk.len());
        path
    }

    fn step(&mut self, frame: &'a Frame) -> u32 {
        let module = frame.module.map_or("", |module| &self.capture[module].name);
        let kind = match frame {
            Frame { kernel: true, .. } => Kind::Kernel,
            Frame { named: false, .. } => Kind::Unnamed,
            _ if module.contains(".so") => Kind::Library,
            _ => Kind::Program,
        };
        let inlined = frame.inlined;
        let label = self.paths.labels.id(Label { name: frame.name.as_str().into(), kind, inlined });
        let file = frame.file.as_deref().unwrap_or_default();
        self.paths.steps.id(Step { label, module, file, line: frame.line.unwrap_or(0) })
    }
}

/// The frame that stands for the unknown callers of an incomplete stack.
pub fn incomplete(reason: &str) -> String {
    format!("[incomplete: {reason}]")
}

/// For each stack of a diff, whether its base and its new weight are only lower bounds.
pub fn lower_bounds(diff: &Diff, stacks: &[StackChange]) -> Vec<[bool; 2]> {
    let dense_sites = [0, 1].map(|side| {
        let dense = diff.functions.iter().filter(|site| site.lower_bound[side]);
        dense.map(|site| site.name).collect::<Vec<_>>()
    });
    let passes =
        |stack: &StackChange, site| stack.frames.iter().any(|f| without_suffix(&f.name) == site);
    let of =
        |stack| dense_sites.each_ref().map(|sites| sites.iter().any(|&site| passes(stack, site)));
    stacks.iter().map(of).collect()
}
