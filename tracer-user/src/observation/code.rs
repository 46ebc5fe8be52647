//! Places in the code, and stacks of them.

use crate::capture::{Frame, Module, Trigger};
use crate::programs::CLibrary;
use serde::{Deserialize, Serialize};
use stalltrace_common::control::Probe;
use stalltrace_common::records;
use std::ops::Range;
use std::sync::Arc;

/// How many of the innermost user frames of a wait can belong to a lock's implementation. Those
/// have their [`Function`] announced.
pub const LOCK_DEPTH: usize = 8;

/// A hash of a stack's frames.
pub type StackKey = u64;

/// No stack was taken.
pub const NO_STACK: StackKey = records::NO_STACK;

/// Locations are numbered in the order in which they are announced.
pub type LocationId = u32;

/// An ELF address in one of the recording's modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub module: u32,
    pub address: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Code {
    /// The kernel's frames are told apart by their functions alone.
    Kernel(Arc<str>),
    User(Place),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    pub code: Code,
    pub mark: Mark,
    /// In a slow path or an entry point: where the probe on its entry is. A CPU sample here is moved
    /// there, so that it meets the probe's hits.
    pub entry: Option<LocationId>,
    /// At a call of `malloc_consolidate`: what that call means.
    pub trigger: Option<Trigger>,
    /// In an entry point: a CPU sample here has waited for an atomic instruction.
    #[serde(default)]
    pub is_after_atomic: bool,
}

/// What a location is to the allocator and to our probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    Plain,
    /// In a function that has this probe.
    Probed(Probe),
    /// At the instruction that follows that probe. Interrupts that came during the trap land here.
    AfterProbe(Probe),
    /// In code that an entry point jumps to.
    Inner,
    /// Elsewhere in an allocator.
    Allocator,
    /// In a function that has the name of an allocator's entry point, and no probe.
    Unprobed,
    /// Where a signal's handler returns to. The frame beyond it was interrupted, and has made no call.
    SignalReturn,
    /// The kernel's way into an interrupt's handler.
    Interrupt,
    /// The kernel's handling of a uprobe.
    Uprobe,
}

impl Mark {
    pub fn probe(self) -> Option<Probe> {
        match self {
            Mark::Probed(probe) | Mark::AfterProbe(probe) => Some(probe),
            _ => None,
        }
    }

    pub fn is_entry_point(self) -> bool {
        self == Mark::Inner
            || self.probe().is_some_and(|probe| probe.allocates() || probe.releases())
    }

    /// libc's wrappers of system calls have probes too, but serve everybody.
    pub fn is_allocator(self) -> bool {
        matches!(self, Mark::Allocator | Mark::Inner)
            || self.probe().is_some_and(|probe| probe <= Probe::Trim)
    }
}

/// The function around a location.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Function {
    pub start: Option<u64>,
    /// Empty if it has none.
    pub name: String,
    /// The C library that its file is, or was linked with statically.
    pub library: Option<CLibrary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stack {
    pub key: StackKey,
    /// Root first.
    pub locations: Vec<LocationId>,
    /// Why it does not reach its root.
    pub incomplete: Option<String>,
}

/// A function of `stalltrace calls`, with the addresses of its probes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TracedFunction {
    pub start: Place,
    pub name: String,
    pub entry: u64,
    pub returns: Vec<u64>,
    pub tail_jumps: Vec<u64>,
}

/// What the locations are called. Reading debug files is slow, so this is found apart from the
/// observations, and only when a capture is wanted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Symbols {
    pub modules: Vec<Module>,
    pub frames: Vec<Frame>,
    /// For each location, its frames: the function, and those inlined there.
    pub locations: Vec<Range<u32>>,
}
