//! Stacks as the flame graphs show them: under their process, and marked if incomplete.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::interner::Interner;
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
        let steps = vec![None; capture.frames.len()];
        PathMaker { paths: self, capture, steps, made: FxHashMap::default(), comparable: false }
    }

    /// The ids of a path's steps, root first.
    pub fn get(&self, path: u32) -> &[u32] {
        let start = path.checked_sub(1).map_or(0, |before| self.ends[before as usize]);
        &self.walk[start..self.ends[path as usize]]
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        (0..self.ends.len() as u32).map(|path| self.get(path))
    }

    fn invented(&mut self, name: impl Into<Cow<'a, str>>, kind: Kind) -> u32 {
        let label = self.labels.id(Label { name: name.into(), kind, inlined: false });
        self.steps.id(Step { label, ..Step::default() })
    }
}

pub struct PathMaker<'p, 'a> {
    paths: &'p mut Paths<'a>,
    capture: &'a Capture,
    /// For each frame of the capture.
    steps: Vec<Option<u32>>,
    made: FxHashMap<(StackId, Option<&'a str>), u32>,
    comparable: bool,
}

impl<'a> PathMaker<'_, 'a> {
    /// Leaves out what differs between two builds of one program: its name, and what is inlined.
    pub fn comparable(self) -> Self {
        Self { comparable: true, ..self }
    }

    pub fn path(&mut self, process: Option<ProcessId>, stack: StackId) -> u32 {
        let capture = self.capture;
        let process = process.filter(|_| !self.comparable).map(|id| capture[id].name.as_str());
        if let Some(&path) = self.made.get(&(stack, process)) {
            return path;
        }
        let reason = capture[stack].incomplete.as_ref();
        let roots = [
            process.map(|name| self.paths.invented(name, Kind::Process)),
            reason.map(|why| self.paths.invented(incomplete(why), Kind::Incomplete)),
        ];
        self.paths.walk.extend(roots.into_iter().flatten());
        for &frame in &capture[stack].frames {
            let step = self.steps[frame.0 as usize].unwrap_or_else(|| self.step(&capture[frame]));
            self.steps[frame.0 as usize] = Some(step);
            self.paths.walk.push(step);
        }
        let path = self.paths.ends.len() as u32;
        self.paths.ends.push(self.paths.walk.len());
        self.made.insert((stack, process), path);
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
        let inlined = frame.inlined && !self.comparable;
        let label = self.paths.labels.id(Label { name: frame.name.as_str().into(), kind, inlined });
        let file = frame.file.as_deref().unwrap_or_default();
        self.paths.steps.id(Step { label, module, file, line: frame.line.unwrap_or(0) })
    }
}

/// The frame that stands for the unknown callers of an incomplete stack.
pub fn incomplete(reason: &str) -> String {
    format!("[incomplete: {reason}]")
}
