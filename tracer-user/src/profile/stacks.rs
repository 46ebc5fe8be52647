//! The distinct stacks of a recording, in a tree that shares their outer frames.

use crate::capture::{self, FrameId, StackId, Trigger};
use crate::observation::{
    Code, Function, Location, LocationId, Mark, NO_STACK, Place, Stack, StackKey,
};
use rustc_hash::FxHashMap;
use stalltrace_common::control::Probe;
use stalltrace_common::unwind::End;

pub const MOST_STACKS: usize = 250_000;
const MOST_NODES: usize = 6_000_000;
/// The parent of the outermost frames.
pub const ROOT: u32 = u32::MAX;

/// Stacks that stand for the lack of one, and have no frames.
pub const LOST: StackId = StackId(0);
pub const NOT_SAMPLED: StackId = StackId(1);
pub const HOLDER_UNKNOWN: StackId = StackId(2);
pub const HOLDER_RUNNING: StackId = StackId(3);
pub const HELD_BY_READERS: StackId = StackId(4);
pub const HOLDER_EXITED: StackId = StackId(5);
pub const HOLDER_IN_PARENT: StackId = StackId(6);
const ABSENCES: [&str; 7] = [
    "stack lost",
    "not sampled",
    "holder unknown",
    capture::Stack::HOLDER_RUNNING,
    capture::Stack::HELD_BY_READERS,
    capture::Stack::HOLDER_EXITED,
    capture::Stack::HOLDER_IN_PARENT,
];

const MOST_KEYS: usize = 3_000_000;
/// No allocator's calls nest deeper.
const ALLOCATOR_DEPTH: usize = 24;

/// Why a stack does not reach its root, as an index into [`Stacks::reasons`].
type Incomplete = Option<u16>;

pub struct Stacks {
    locations: Vec<(Location, Option<Box<Function>>)>,
    /// Each with its parent and its location.
    nodes: Vec<(u32, LocationId)>,
    node_ids: FxHashMap<(u32, LocationId), u32>,
    stacks: Vec<(u32, Incomplete)>,
    stack_ids: FxHashMap<(u32, Incomplete), StackId>,
    by_key: FxHashMap<StackKey, StackId>,
    reasons: Vec<String>,
}

/// One frame of a stack.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    /// Stands for this frame and all its callers.
    pub node: u32,
    id: LocationId,
    pub location: &'a Location,
    /// Known for the innermost frames of waits and wakers, and for all while calls are traced.
    pub function: Option<&'a Function>,
}

impl<'a> Frame<'a> {
    pub fn place(&self) -> Option<Place> {
        match self.location.code {
            Code::User(place) => Some(place),
            Code::Kernel(_) => None,
        }
    }

    /// Its function's name, or nothing.
    pub fn name(&self) -> &'a str {
        match &self.location.code {
            Code::Kernel(name) => name,
            Code::User(_) => self.function.map_or("", |function| &function.name),
        }
    }

    pub fn function_start(&self) -> Option<Place> {
        Some(Place { address: self.function?.start?, ..self.place()? })
    }
}

impl Default for Stacks {
    fn default() -> Stacks {
        let (locations, nodes, node_ids, stacks, stack_ids, by_key) = Default::default();
        let reasons = ABSENCES.map(str::to_owned).to_vec();
        let mut all = Stacks { locations, nodes, node_ids, stacks, stack_ids, by_key, reasons };
        (0..ABSENCES.len() as u16).for_each(|reason| _ = all.extend(ROOT, [], Some(reason)));
        all
    }
}

impl Stacks {
    pub fn count(&self) -> usize {
        self.stacks.len().saturating_sub(ABSENCES.len())
    }

    pub fn is_full(&self) -> bool {
        self.count() >= MOST_STACKS || self.nodes.len() >= MOST_NODES
    }

    pub fn add_location(&mut self, location: Location) {
        self.locations.push((location, None));
    }

    pub fn set_function(&mut self, location: LocationId, function: Function) {
        self.locations[location as usize].1 = Some(Box::new(function));
    }

    pub fn add(&mut self, Stack { key, locations, incomplete }: Stack) {
        let incomplete = incomplete.map(|reason| {
            let known = self.reasons.iter().position(|known| *known == reason);
            known.unwrap_or_else(|| {
                self.reasons.push(reason);
                self.reasons.len() - 1
            }) as u16
        });
        let id = self.extend(ROOT, locations, incomplete);
        if id != LOST && self.by_key.len() < MOST_KEYS {
            self.by_key.insert(key, id);
        }
    }

    /// [`LOST`] for a stack that was never announced, or had no room.
    pub fn id(&self, key: StackKey) -> StackId {
        if key == NO_STACK { NOT_SAMPLED } else { self.by_key.get(&key).copied().unwrap_or(LOST) }
    }

    /// The stack that goes on inward from a node. [`LOST`] if it is new and there is no room.
    fn extend(
        &mut self,
        mut node: u32,
        locations: impl IntoIterator<Item = LocationId>,
        incomplete: Incomplete,
    ) -> StackId {
        let full = self.is_full();
        for location in locations {
            node = match self.node_ids.get(&(node, location)) {
                Some(child) => *child,
                None if full => return LOST,
                None => {
                    self.node_ids.insert((node, location), self.nodes.len() as u32);
                    self.nodes.push((node, location));
                    self.nodes.len() as u32 - 1
                }
            };
        }
        match self.stack_ids.get(&(node, incomplete)) {
            Some(id) => *id,
            None if full => LOST,
            None => {
                let id = StackId(self.stacks.len() as u32);
                self.stacks.push((node, incomplete));
                self.stack_ids.insert((node, incomplete), id);
                id
            }
        }
    }

    /// A stack's frames, innermost first.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = Frame<'_>> {
        let inside = |node: &u32| *node != ROOT;
        let parent = move |node: &u32| Some(self.nodes[*node as usize].0).filter(inside);
        let leaf = Some(self.stacks[stack.0 as usize].0).filter(inside);
        std::iter::successors(leaf, parent).map(|node| {
            let id = self.nodes[node as usize].1;
            let (location, function) = &self.locations[id as usize];
            Frame { node, id, location, function: function.as_deref() }
        })
    }

    pub fn kernel_frames(&self, stack: StackId) -> impl Iterator<Item = Frame<'_>> {
        self.frames(stack).take_while(|frame| frame.place().is_none())
    }

    pub fn user_frames(&self, stack: StackId) -> impl Iterator<Item = Frame<'_>> {
        self.frames(stack).filter(|frame| frame.place().is_some())
    }

    /// Why a stack does not reach its root, if it does not.
    pub fn incomplete(&self, stack: StackId) -> Option<&str> {
        Some(&self.reasons[usize::from(self.stacks[stack.0 as usize].1?)])
    }

    /// One more than the last id.
    pub fn ids(&self) -> u32 {
        self.stacks.len() as u32
    }

    pub fn code(&self, location: usize) -> Code {
        self.locations[location].0.code.clone()
    }

    /// With the numbers of its locations in place of frames.
    pub fn unsymbolized(&self, id: StackId) -> capture::Stack {
        let mut frames: Vec<FrameId> = self.frames(id).map(|frame| FrameId(frame.id)).collect();
        frames.reverse();
        frames.shrink_to_fit();
        capture::Stack { frames, incomplete: self.incomplete(id).map(str::to_owned) }
    }
}

/// What a stack says about the event that it belongs to.
impl Stacks {
    fn inner_frames(&self, stack: StackId) -> impl Iterator<Item = Frame<'_>> {
        self.user_frames(stack).take(ALLOCATOR_DEPTH)
    }

    /// One entry point has called another, as musl's `calloc` calls `malloc`.
    pub fn is_nested_call(&self, stack: StackId) -> bool {
        self.inner_frames(stack).skip(1).any(|frame| frame.location.mark.is_entry_point())
    }

    pub fn is_in_allocator(&self, stack: StackId) -> bool {
        self.inner_frames(stack).any(|frame| frame.location.mark.is_allocator())
    }

    /// In `malloc` itself, and in nothing that it calls.
    pub fn is_in_fast_path(&self, stack: StackId) -> bool {
        self.frames(stack).next().and_then(|leaf| leaf.location.mark.probe()) == Some(Probe::Malloc)
    }

    pub fn is_in_uprobe(&self, stack: StackId) -> bool {
        self.kernel_frames(stack).any(|frame| frame.location.mark == Mark::Uprobe)
    }

    /// A CPU sample that fell into one of our probes.
    pub fn is_probe_cost(&self, stack: StackId) -> bool {
        let leaf = self.frames(stack).next().map(|frame| frame.location.mark);
        self.is_in_uprobe(stack)
            || matches!(leaf, Some(Mark::AfterProbe(_)))
            || self.is_stray(stack)
    }

    /// It ran in no file's code, as on the page where the kernel single-steps.
    fn is_stray(&self, stack: StackId) -> bool {
        self.incomplete(stack) == End::UnknownCode.reason()
            && self.user_frames(stack).next().is_none()
    }

    /// A stack that was cut off has lost its root, so its nodes say nothing of its callers.
    pub fn is_too_deep(&self, stack: StackId) -> bool {
        self.incomplete(stack) == End::TooDeep.reason()
    }

    /// If an interrupt ran on top of the stack: its frames alone.
    pub fn interrupt_part(&mut self, stack: StackId) -> Option<StackId> {
        let kernel: Vec<Frame> = self.kernel_frames(stack).collect();
        let outermost = kernel.iter().rposition(|frame| frame.location.mark == Mark::Interrupt)?;
        let locations: Vec<_> = kernel[..=outermost].iter().rev().map(|frame| frame.id).collect();
        Some(self.extend(ROOT, locations, None))
    }

    /// The node of a node's caller.
    pub fn caller(&self, node: u32) -> u32 {
        self.nodes[node as usize].0
    }

    /// The stack as the probe at `entry` would have seen it, if that takes the place of `node`.
    fn as_probed(&mut self, stack: StackId, node: u32, entry: LocationId) -> StackId {
        self.extend(self.caller(node), [entry], self.stacks[stack.0 as usize].1)
    }

    /// If a CPU sample fell into a slow path: which, and the stack that its probe has.
    pub fn slow_path_part(&mut self, stack: StackId) -> Option<(Probe, StackId)> {
        let (probe, node, entry) = self.inner_frames(stack).find_map(|frame| {
            let probe = frame.location.mark.probe().filter(|probe| probe.is_slow_path())?;
            Some((probe, frame.node, frame.location.entry?))
        })?;
        Some((probe, self.as_probed(stack, node, entry)))
    }

    /// If it is inside an entry point of the allocator: the probe on that, and the stack that it has.
    pub fn entry_part(&mut self, stack: StackId) -> Option<(Probe, StackId)> {
        let Frame { node, location, .. } =
            self.inner_frames(stack).filter(|frame| frame.location.mark.is_allocator()).last()?;
        let entry = location.entry?;
        let probe =
            self.locations[entry as usize].0.mark.probe().filter(|own| !own.is_slow_path())?;
        Some((probe, self.as_probed(stack, node, entry)))
    }

    /// The outer part of a stack, down to a node.
    pub fn up_to(&mut self, stack: StackId, node: u32) -> StackId {
        self.extend(node, [], self.stacks[stack.0 as usize].1)
    }

    /// The stack without its kernel frames.
    pub fn user_part(&mut self, stack: StackId) -> StackId {
        let node = self.user_frames(stack).next().map_or(ROOT, |frame| frame.node);
        self.up_to(stack, node)
    }

    /// Why `malloc_consolidate`, the stack's leaf, was called.
    pub fn trigger(&self, stack: StackId) -> Trigger {
        let caller = self.user_frames(stack).nth(1);
        caller.and_then(|frame| frame.location.trigger).unwrap_or(Trigger::Unknown)
    }
}
