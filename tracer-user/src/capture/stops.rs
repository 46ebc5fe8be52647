//! Times in which a process was kept from running by somebody else.

use super::ProcessId;
use serde::{Deserialize, Serialize};

/// It is found by looking now and then, so its times are only about right, and a short one may be
/// missed. The time that threads lost is in the waits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub process: ProcessId,
    pub by: Stopper,
    pub from_ns: u64,
    pub to_ns: u64,
    /// It was still in force when the capture was made.
    pub lasts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Stopper {
    /// SIGSTOP, or one of a terminal's.
    Signal,
    /// The pid is 0 if the debugger is outside our pid namespace.
    Debugger { pid: u32, name: String },
    /// The directory of the cgroup that was told to freeze: the process's own, or one above.
    Freezer { cgroup: String, version: u8 },
    /// A kind that a later release has added.
    #[serde(other)]
    Unknown,
}

impl Stopper {
    pub fn is_freezer(&self) -> bool {
        matches!(self, Self::Freezer { .. })
    }
}
