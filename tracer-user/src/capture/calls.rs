//! One outermost call of `stalltrace calls`, with all that happened inside it.

use super::{Cause, StackId};
use serde::{Deserialize, Serialize};

/// Times count from the start of the recording.
#[derive(Clone, Debug, PartialEq)]
pub struct CallLine {
    pub at_ns: u64,
    pub depth: usize,
    pub event: CallEvent,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallEvent {
    /// `inferred` says that the entry was not seen.
    Enter {
        function: String,
        inferred: bool,
    },
    /// `inferred` says that the entry or the return was not seen.
    Leave {
        function: String,
        stack: StackId,
        duration_ns: u64,
        inferred: bool,
    },
    Inside(Happening),
    /// Events of this thread were lost here.
    Gap,
    /// So many lines were left out, because the tree had grown too long.
    Omitted(u64),
}

/// Something that a call did, other than to call a traced function.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Happening {
    /// A release has no size.
    Allocator {
        function: String,
        size_bytes: Option<u64>,
    },
    SlowPath {
        name: String,
        duration_ns: u64,
    },
    Wait {
        cause: Cause,
        awaited: String,
        duration_ns: u64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct CallTree {
    pub pid: u32,
    pub tid: u32,
    pub thread_name: String,
    /// The session and the statement that the call served.
    pub session: Option<String>,
    pub statement: Option<String>,
    pub lines: Vec<CallLine>,
}

/// What `stalltrace calls` prints.
pub enum CallReport {
    Tree(CallTree),
    Note(String),
    /// These functions broke the budget, so their later calls are not seen.
    Disarmed(String),
    /// All probes were out for a while, since the tracer was stopped or starved.
    Interrupted,
    /// An event that a tree was built from, as a line of JSON.
    Step(String),
}
