//! The allocator that a file holds, and the probes that see its work.

mod counter;
mod find;
mod linkage;
mod size_gates;
mod system_calls;
mod table;

pub use counter::ByteCounter;
pub use linkage::Linkage;
pub use size_gates::SizeGate;
pub use system_calls::{find_system_calls, wrappers_by_number};

use super::{Binary, ElfAddress, ProbeSite, TimedFunction};
use crate::capture::Trigger;
use std::ops::Range;
use std::sync::OnceLock;

#[derive(Clone, Debug)]
pub struct Allocator {
    /// Such as `glibc 2.36` or `jemalloc`.
    pub name: String,
    /// The file is an allocator and nothing else.
    pub dedicated: bool,
    /// At most one for each file offset.
    pub entries: Vec<EntryPoint>,
    /// The entry points that get no probe because their code is in doubt.
    pub unprobed: Vec<String>,
    /// The code of the entry points and of what they jump to, sorted. A call of an entry point
    /// that returns there is part of another call, as `realloc`'s call of `free` is.
    pub inner_code: Vec<Range<ElfAddress>>,
    pub consolidate: Consolidate,
    pub trim: Option<TimedFunction>,
    size_gates: OnceLock<[Option<SizeGate>; 2]>,
}

impl Allocator {
    /// Those for large and for huge requests. `binary` is its file.
    pub fn size_gates(&self, binary: &Binary) -> &[Option<SizeGate>; 2] {
        let malloc = self.entries.iter().find(|entry| entry.role == Role::Malloc);
        let find = || malloc.map(|malloc| binary.find_size_gates(malloc.start)).unwrap_or_default();
        self.size_gates.get_or_init(find)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    pub name: String,
    pub start: ElfAddress,
    pub role: Role,
    pub site: ProbeSite,
    /// An emulated instruction that always follows `site` within a few cheap ones, so that the
    /// time between the two is the cost of a trap.
    pub trap_timer: Option<ProbeSite>,
    /// What follows each of its atomic instructions. A CPU sample of one of those lands there.
    pub after_atomics: Vec<ElfAddress>,
}

/// What an entry point does, and where its arguments are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// `(size)`
    Malloc,
    /// `(size, ..)`, and it may forward to another entry point.
    New,
    /// `(count, size)`
    Calloc,
    /// `(pointer, size, ..)`
    Realloc,
    /// `(pointer, count, size)`
    ReallocArray,
    /// `(alignment, size)`
    Aligned,
    /// `(result, alignment, size)`
    PosixMemalign,
    /// `(pointer)`
    Free,
    /// `(pointer, ..)`, and it may forward to another entry point.
    Delete,
}

impl Role {
    /// How many of the leading arguments a probe reads.
    fn arguments(self) -> usize {
        match self {
            Role::Malloc | Role::New | Role::Free | Role::Delete => 1,
            Role::Calloc | Role::Realloc | Role::Aligned => 2,
            Role::ReallocArray | Role::PosixMemalign => 3,
        }
    }
}

/// What is known of glibc's `malloc_consolidate`.
#[derive(Clone, Debug)]
pub enum Consolidate {
    Found {
        function: TimedFunction,
        /// The return address of each call of it, and what that call means.
        triggers: Vec<(ElfAddress, Trigger)>,
    },
    NotApplicable(String),
    NotFound(String),
}
