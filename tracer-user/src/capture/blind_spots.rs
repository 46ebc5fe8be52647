//! What a recording could not see, and of which processes.

use super::ProcessId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Aspect {
    /// Nothing or nearly nothing of it was seen.
    Process,
    Allocations,
    Waits,
    Locks,
    Cpu,
    PageFaults,
    Stacks,
    Statements,
    /// A language's own heap, beside the C allocator.
    RuntimeHeap,
    /// One that a later release has added.
    #[serde(other)]
    Other,
}

impl Aspect {
    pub fn name(self) -> &'static str {
        match self {
            Aspect::Process => "processes",
            Aspect::Allocations => "allocations",
            Aspect::Waits => "waits",
            Aspect::Locks => "locks",
            Aspect::Cpu => "CPU time",
            Aspect::PageFaults => "page faults",
            Aspect::Stacks => "stacks",
            Aspect::Statements => "statements",
            Aspect::RuntimeHeap => "runtime's heap",
            Aspect::Other => "other events",
        }
    }

    /// Whether a cause can hide there, so that no verdict can be sure without it.
    pub fn is_essential(self) -> bool {
        self <= Aspect::Cpu
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlindSpot {
    pub aspect: Aspect,
    /// A sentence with the cause, and the remedy if there is one.
    pub why: String,
    /// Sorted. Empty if it holds for all.
    #[serde(default)]
    pub processes: Vec<ProcessId>,
}

impl BlindSpot {
    pub fn covers(&self, process: ProcessId) -> bool {
        self.processes.is_empty() || self.processes.binary_search(&process).is_ok()
    }
}
