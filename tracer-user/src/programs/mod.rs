//! What we know of particular software: one [`Program`] for each, in a folder of its own. No other
//! part names a server. `docs/architecture.md` says how to add one.

mod allocators;
mod mariadb;
mod postgres;
#[cfg(test)]
mod tests;

pub use allocators::CLibrary;

use crate::binary::{Binary, ElfAddress};
use crate::capture::{LockKind, WaitReason};
use serde::{Deserialize, Serialize};

const ALL: &[&dyn Program] = &[
    &postgres::Postgres,
    &mariadb::MariaDb,
    &allocators::Glibc,
    &allocators::Musl,
    &allocators::Jemalloc,
    &allocators::Tcmalloc,
    &allocators::Mimalloc,
];

pub trait Program: Sync {
    /// A capture knows it by this name, which a version may follow.
    fn name(&self) -> &'static str;

    /// What a file tells of this server, if it is the server's. Allocators are found by
    /// [`Binary::allocator`], since their machine code must be read to probe them.
    fn recognise(&self, _binary: &Binary) -> Option<Server> {
        None
    }

    /// Its telling functions.
    fn frames(&self) -> &'static [(Meaning, Patterns)];

    /// What its user can do about a problem, with the price or the risk.
    fn remedy(&self, problem: Problem) -> Option<String>;
}

/// Names of functions, without leading underscores. A `*` ends a prefix.
pub type Patterns = &'static [&'static str];

/// What a function on a stack says about that stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    /// It takes, releases or sleeps on a lock on behalf of its caller, which is the site to show.
    Wrapper,
    /// It is part of an allocator.
    Allocator,
    /// The same, but only in a file that holds an allocator: other code has such names too.
    AllocatorInItsFile,
    /// A sleep on a condition under it is a wait for one of the locks of this kind and name.
    Lock(LockKind, &'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Problem<'a> {
    /// With the lock's name.
    Lock(LockKind, &'a str),
    /// Allocating takes much of the time.
    Churn,
    /// `free` keeps returning heap memory to the kernel.
    Trimming,
    /// Blocks of about this size are mapped and unmapped every time.
    Mapping {
        block_bytes: u64,
    },
    Consolidation,
}

/// What one build of a server offers.
#[derive(Default)]
pub struct Server {
    pub wait_events: Option<WaitEvents>,
    /// Names, for [`Program::frames`], of functions that were recognised by their code.
    pub functions: Vec<(ElfAddress, &'static str)>,
}

/// How to read the waits that a server publishes. The first three fields are as in the kernel
/// programs' record of this name.
pub struct WaitEvents {
    pub pointer: ElfAddress,
    pub usual: u32,
    pub lock_classes: u32,
    pub describe: Box<dyn Fn(u32) -> Option<WaitEvent> + Send + Sync>,
}

/// What a server says that it waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WaitEvent {
    Lock {
        kind: LockKind,
        name: String,
        /// There is one such lock, and not any number that share the name.
        single: bool,
    },
    Other(WaitReason),
}

pub fn recognise(binary: &Binary) -> Option<Server> {
    ALL.iter().find_map(|program| program.recognise(binary))
}

/// What the tables say about a function.
pub fn meanings(function: &str) -> impl Iterator<Item = Meaning> {
    let rows = ALL.iter().flat_map(|program| program.frames());
    rows.filter(move |(_, patterns)| is_listed(patterns, function)).map(|(meaning, _)| *meaning)
}

pub fn is_listed(patterns: &[&str], name: &str) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == *pattern,
    })
}

/// The remedy of the program that a capture calls `name`.
pub fn remedy(name: &str, problem: Problem) -> Option<String> {
    ALL.iter().find(|program| name.starts_with(program.name()))?.remedy(problem)
}

/// The remedy for a kind of lock that only one program has.
pub fn lock_remedy(kind: LockKind, name: &str) -> Option<String> {
    ALL.iter().find_map(|program| program.remedy(Problem::Lock(kind, name)))
}
