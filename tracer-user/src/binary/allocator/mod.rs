//! The allocator that a file holds, and the probes that see its work.

mod table;

use super::code::{Abi, Body, Callee, Flow};
use super::{Binary, ElfAddress, ProbeSite, TimedFunction};
use crate::capture::Trigger;
use table::Family;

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
    pub consolidate: Consolidate,
    pub trim: Option<TimedFunction>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryPoint {
    pub name: String,
    pub start: ElfAddress,
    pub role: Role,
    pub site: ProbeSite,
    /// An emulated instruction that always follows `site` within a few cheap ones, so that the
    /// time between the two is the cost of a trap.
    pub echo: Option<ProbeSite>,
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

/// An entry point before it has a probe.
struct Candidate {
    name: String,
    start: u64,
    role: Role,
}

impl Allocator {
    pub(super) fn find(binary: &Binary) -> Option<Allocator> {
        let defines = |name: &&str| binary.symbols().named(name).is_some();
        let family = *table::FAMILIES.iter().find(|family| family.markers.iter().any(defines))?;
        let candidates = candidates(binary, family);
        if candidates.is_empty() {
            return None;
        }
        let library = binary.elf.soname().unwrap_or_default();
        let mut allocator = Allocator {
            name: family.name.into(),
            dedicated: family.library.is_some_and(|stem| library.starts_with(stem)),
            entries: Vec::new(),
            unprobed: Vec::new(),
            consolidate: Consolidate::NotApplicable(format!("{} has no fastbins", family.name)),
            trim: None,
        };
        for candidate in &candidates {
            let body = binary.body(candidate.start);
            if body
                .as_ref()
                .is_some_and(|body| only_forwards(binary, body, candidate.role, &candidates))
            {
                continue;
            }
            match body.and_then(|body| entry_point(binary, &body, candidate)) {
                Some(entry) => allocator.entries.push(entry),
                None => allocator.unprobed.push(candidate.name.clone()),
            }
        }
        Some(allocator)
    }
}

fn candidates(binary: &Binary, family: &Family) -> Vec<Candidate> {
    let plain = table::STANDARD.iter().chain(family.extras);
    let prefixed = plain.flat_map(|(name, role)| {
        family.prefixes.iter().map(move |prefix| (format!("{prefix}{name}"), *role))
    });
    // Beside a C library's allocator, the operators are libstdc++'s, which call `malloc`.
    let operators = table::cpp_operators().filter(|_| family.library.is_some());
    let mut found: Vec<Candidate> = Vec::new();
    for (name, role) in prefixed.chain(operators) {
        let Some(ElfAddress(start)) = binary.symbol_address(&name) else { continue };
        if binary.elf.is_code(start) && found.iter().all(|other| other.start != start) {
            let shown = binary.function_at(ElfAddress(start)).and_then(|function| function.name);
            found.push(Candidate { name: shown.map_or(name, String::from), start, role });
        }
    }
    found
}

/// Whether another entry point's probe sees each call with the same meaning.
fn only_forwards(binary: &Binary, body: &Body, role: Role, all: &[Candidate]) -> bool {
    let role_of = |target| match binary.callee(target) {
        Callee::Local(start) if start != body.start => {
            all.iter().find(|other| other.start == start).map(|other| other.role)
        }
        Callee::Named(name) if name == "realloc" => Some(Role::Realloc),
        _ => None,
    };
    if role == Role::ReallocArray {
        let mut flows = body.instructions.iter().map(|instruction| instruction.flow);
        return flows
            .any(|flow| matches!(flow, Flow::Jump(to) if role_of(to) == Some(Role::Realloc)));
    }
    let needed = Abi::of(binary.arch()).argument_mask(role.arguments());
    let mut straight = body.straight_from(body.start);
    let leaving = straight.find(|i| i.flow != Flow::Next || i.writes() & needed != 0);
    let Some(Flow::Jump(target)) = leaving.map(|instruction| instruction.flow) else {
        return false;
    };
    let meaning = |role| match role {
        Role::New => Role::Malloc,
        Role::Delete => Role::Free,
        other => other,
    };
    role_of(target).is_some_and(|other| meaning(other) == meaning(role))
}

fn entry_point(binary: &Binary, body: &Body, candidate: &Candidate) -> Option<EntryPoint> {
    let site = binary.entry_site(body, body.start, candidate.role.arguments())?;
    Some(EntryPoint {
        name: candidate.name.clone(),
        start: ElfAddress(body.start),
        role: candidate.role,
        echo: binary.echo_site(body, &site),
        site,
    })
}
