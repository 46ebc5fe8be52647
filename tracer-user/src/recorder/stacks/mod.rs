//! The distinct stacks of a recording, in a tree that shares their outer frames.

mod intake;
mod marks;
mod questions;

pub use intake::Intake;
pub use marks::Mark;

use crate::capture::{FrameId, Stack, StackId};
use crate::target::Modules;
use crate::target::memory::Place;
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub const MOST_STACKS: usize = 250_000;
const MOST_NODES: usize = 6_000_000;
/// The parent of the outermost frames.
pub const ROOT: u32 = u32::MAX;

/// Stacks that stand for the lack of one, and have no frames.
pub const LOST: StackId = StackId(0);
pub const NOT_SAMPLED: StackId = StackId(1);
pub const HOLDER_UNKNOWN: StackId = StackId(2);
pub const HOLDER_RUNNING: StackId = StackId(3);
const ABSENCES: [&str; 4] = ["stack lost", "not sampled", "holder unknown", "holder still running"];

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Location {
    Kernel(Arc<str>),
    User(Place),
}

/// Why a stack does not reach its root, if it does not.
pub type Incomplete = Option<&'static str>;

pub struct Stacks {
    locations: Vec<(Location, Mark)>,
    location_ids: FxHashMap<Location, u32>,
    /// Each with its parent and its location.
    nodes: Vec<(u32, u32)>,
    node_ids: FxHashMap<(u32, u32), u32>,
    stacks: Vec<(u32, Incomplete)>,
    stack_ids: FxHashMap<(u32, Incomplete), StackId>,
}

/// One frame of a stack.
#[derive(Clone, Copy)]
pub struct Visit<'a> {
    node: u32,
    pub location: &'a Location,
    pub mark: Mark,
}

impl Visit<'_> {
    pub fn place(&self) -> Option<Place> {
        match self.location {
            Location::User(place) => Some(*place),
            Location::Kernel(_) => None,
        }
    }
}

impl Stacks {
    pub fn new() -> Stacks {
        let mut stacks = Stacks {
            locations: Vec::new(),
            location_ids: FxHashMap::default(),
            nodes: Vec::new(),
            node_ids: FxHashMap::default(),
            stacks: Vec::new(),
            stack_ids: FxHashMap::default(),
        };
        for reason in ABSENCES {
            stacks.stack(ROOT, Some(reason));
        }
        stacks
    }

    pub fn count(&self) -> usize {
        self.stacks.len() - ABSENCES.len()
    }

    pub fn is_full(&self) -> bool {
        self.count() >= MOST_STACKS || self.nodes.len() >= MOST_NODES
    }

    /// The id of a stack, given from its root inward. [`LOST`] if it is new and there is no room.
    pub fn intern(
        &mut self,
        frames: impl IntoIterator<Item = Location>,
        incomplete: Incomplete,
        modules: &Modules,
    ) -> StackId {
        self.extend(ROOT, frames, incomplete, modules)
    }

    fn extend(
        &mut self,
        mut node: u32,
        frames: impl IntoIterator<Item = Location>,
        incomplete: Incomplete,
        modules: &Modules,
    ) -> StackId {
        let full = self.is_full();
        for location in frames {
            let location = match self.location_ids.get(&location) {
                Some(id) => *id,
                None if full => return LOST,
                None => {
                    self.location_ids.insert(location.clone(), self.locations.len() as u32);
                    self.locations.push((location.clone(), Mark::of(&location, modules)));
                    self.locations.len() as u32 - 1
                }
            };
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
            None => self.stack(node, incomplete),
        }
    }

    fn stack(&mut self, node: u32, incomplete: Incomplete) -> StackId {
        let id = StackId(self.stacks.len() as u32);
        self.stacks.push((node, incomplete));
        self.stack_ids.insert((node, incomplete), id);
        id
    }

    fn nodes_from(&self, node: u32) -> impl Iterator<Item = u32> {
        let inside = |node: &u32| *node != ROOT;
        std::iter::successors(Some(node).filter(inside), move |node| {
            Some(self.nodes[*node as usize].0).filter(inside)
        })
    }

    /// A stack's frames, innermost first.
    pub fn frames(&self, stack: StackId) -> impl Iterator<Item = Visit<'_>> {
        self.nodes_from(self.stacks[stack.0 as usize].0).map(|node| {
            let (location, mark) = &self.locations[self.nodes[node as usize].1 as usize];
            Visit { node, location, mark: *mark }
        })
    }

    pub fn user_frames(&self, stack: StackId) -> impl Iterator<Item = Visit<'_>> {
        self.frames(stack).filter(|frame| frame.place().is_some())
    }

    /// The locations from the `known`th on, in the order of their numbers.
    pub fn locations_after(&self, known: usize) -> Vec<Location> {
        self.locations[known..].iter().map(|(location, _)| location.clone()).collect()
    }

    /// Every stack, with the numbers of its locations in place of frames.
    pub fn unnamed(&self) -> Vec<Stack> {
        let stack = |(node, incomplete): &(u32, Incomplete)| {
            let location = |node| FrameId(self.nodes[node as usize].1);
            let mut frames: Vec<FrameId> = self.nodes_from(*node).map(location).collect();
            frames.reverse();
            frames.shrink_to_fit();
            Stack { frames, incomplete: incomplete.map(str::to_owned) }
        };
        self.stacks.iter().map(stack).collect()
    }
}
