//! Recognises an allocator, and gives each of its entry points one probe.

use super::table::{self, Family};
use super::{Allocator, Consolidate, EntryPoint, Role};
use crate::binary::code::{Abi, Body, Callee, Flow};
use crate::binary::{Binary, ElfAddress};
use std::ops::Range;

const MAX_INNER_FUNCTIONS: usize = 256;
const MAX_INNER_FUNCTION_BYTES: u64 = 32 << 10;

/// An entry point before it has a probe.
struct Candidate {
    name: String,
    start: u64,
    role: Role,
}

impl Allocator {
    pub(in crate::binary) fn find(binary: &Binary) -> Option<Allocator> {
        let defines = |name: &&str| binary.symbols().named(name).is_some();
        let marked = table::FAMILIES.into_iter().find(|family| family.markers.iter().any(defines));
        let glibc = binary.glibc().filter(|glibc| glibc.has_malloc());
        let family = marked.or(glibc.map(|_| &table::GLIBC))?;
        let library = binary.elf.soname().unwrap_or_default();
        let mut allocator = Allocator {
            name: family.name.into(),
            dedicated: family.library.is_some_and(|stem| library.starts_with(stem)),
            entries: Vec::new(),
            unprobed: Vec::new(),
            inner_code: Vec::new(),
            consolidate: Consolidate::NotApplicable(format!("{} has no fastbins", family.name)),
            trim: None,
            size_gates: Default::default(),
        };
        if let Some(glibc) = glibc {
            allocator.consolidate = glibc.consolidate(binary);
            allocator.trim =
                binary.start_of("malloc_trim").and_then(|start| binary.timed("malloc_trim", start));
            if marked.is_none() {
                allocator.name = glibc.name();
                let missing =
                    ["malloc", "free"].into_iter().filter(|name| binary.start_of(name).is_none());
                allocator.unprobed.extend(missing.map(String::from));
            }
        }
        allocator.add_entries(binary, &candidates(binary, family));
        (!allocator.entries.is_empty() || !allocator.unprobed.is_empty()).then_some(allocator)
    }

    fn add_entries(&mut self, binary: &Binary, candidates: &[Candidate]) {
        for candidate in candidates {
            let body = binary.body(candidate.start);
            let is_seen_elsewhere = |body: &Body| {
                only_forwards(binary, body, candidate.role, candidates)
                    || wraps_another_file(binary, body)
            };
            if body.as_ref().is_some_and(is_seen_elsewhere) {
                continue;
            }
            match body.and_then(|body| entry_point(binary, &body, candidate)) {
                Some(entry)
                    if self.entries.iter().all(|other| other.site.offset != entry.site.offset) =>
                {
                    self.entries.push(entry)
                }
                _ => self.unprobed.push(candidate.name.clone()),
            }
        }
        self.inner_code = inner_code(binary, &self.entries);
    }
}

fn candidates(binary: &Binary, family: &Family) -> Vec<Candidate> {
    let plain = table::STANDARD.iter().chain(family.extras);
    let mut names: Vec<_> = plain
        .flat_map(|(name, role)| {
            family.prefixes.iter().map(move |prefix| (format!("{prefix}{name}"), *role))
        })
        .collect();
    // Beside a C library's allocator, the operators are libstdc++'s, which call `malloc`.
    names.extend(table::cpp_operators().filter(|_| family.library.is_some()));
    // Without symbols, glibc's aligned forms are known only by the function that they share.
    if binary.glibc().is_some()
        && binary.start_of("posix_memalign").is_none()
        && !binary.symbols().is_full
    {
        names.push(("_mid_memalign".into(), Role::Aligned));
    }
    let mut found: Vec<Candidate> = Vec::new();
    for (name, role) in names {
        let Some(start) = binary.start_of(&name) else { continue };
        if found.iter().all(|other| other.start != start) {
            let shown = binary.function_at(ElfAddress(start)).and_then(|function| function.name);
            found.push(Candidate { name: shown.map_or(name, String::from), start, role });
        }
    }
    found
}

/// Whether another entry point's probe sees each call, with the same meaning.
fn only_forwards(binary: &Binary, body: &Body, role: Role, all: &[Candidate]) -> bool {
    let role_of = |callee| match callee {
        Callee::Local(start) if start != body.start => {
            all.iter().find(|other| other.start == start).map(|other| other.role)
        }
        _ => None,
    };
    if role == Role::ReallocArray
        && binary.callees(body).any(|callee| role_of(callee) == Some(Role::Realloc))
    {
        return true;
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
    role_of(binary.callee(target)).is_some_and(|other| meaning(other) == meaning(role))
}

/// As a statically linked libstdc++ does, beside an allocator whose names have a prefix.
fn wraps_another_file(binary: &Binary, body: &Body) -> bool {
    let is_entry = |name: &str| table::STANDARD.iter().any(|(standard, _)| *standard == name);
    binary.callees(body).any(|callee| matches!(callee, Callee::Named(name) if is_entry(&name)))
}

fn entry_point(binary: &Binary, body: &Body, candidate: &Candidate) -> Option<EntryPoint> {
    let site = binary.entry_site(body, body.start, candidate.role.arguments())?;
    let atomics = body.instructions.iter().filter(|instruction| instruction.is_atomic);
    Some(EntryPoint {
        name: candidate.name.clone(),
        start: ElfAddress(body.start),
        role: candidate.role,
        trap_timer: binary.trap_timer_site(body, &site),
        after_atomics: atomics.map(|atomic| ElfAddress(atomic.end())).collect(),
        site,
    })
}

fn inner_code(binary: &Binary, entries: &[EntryPoint]) -> Vec<Range<ElfAddress>> {
    let mut starts: Vec<u64> = entries.iter().map(|entry| entry.start.0).collect();
    let mut code = Vec::new();
    for next in 0..MAX_INNER_FUNCTIONS {
        let is_short = |start: &&u64| {
            binary
                .extent_at(**start)
                .is_some_and(|extent| extent.end - extent.start <= MAX_INNER_FUNCTION_BYTES)
        };
        let Some(body) = starts.get(next).filter(is_short).and_then(|start| binary.body(*start))
        else {
            continue;
        };
        code.extend(body.parts.iter().map(|part| ElfAddress(part.start)..ElfAddress(part.end)));
        for target in body.instructions.iter().filter_map(|i| binary.tail_target(&body, i)) {
            if let Callee::Local(start) = binary.callee(target)
                && starts.len() < MAX_INNER_FUNCTIONS
                && !starts.contains(&start)
            {
                starts.push(start);
            }
        }
    }
    code.sort_by_key(|range| range.start);
    code.dedup();
    code
}
