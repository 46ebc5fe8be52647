//! What can be told beforehand of what a recording will miss. `record` and `check` both ask here.

use super::servers::Servers;
use crate::binary::Binary;
use crate::capture::Aspect;
use crate::probes::{kernel, timed_functions};
use crate::process::{Process, procfs};
use std::collections::BTreeSet;

pub type BlindSpot = (Aspect, String);

pub fn of_host() -> Option<BlindSpot> {
    kernel::hides_addresses().then(|| (Aspect::Stacks, kernel::HIDDEN_ADDRESSES.into()))
}

pub fn of_process(process: &Process, servers: &Servers) -> Vec<BlindSpot> {
    let Some(module) = &process.program else { return Vec::new() };
    let Some(program) = module.binary() else {
        let why = match process.live_thread().is_some_and(procfs::is_32_bit) {
            true => "is a 32-bit program",
            false => "is not mapped from a 64-bit file that we can read",
        };
        let why =
            format!("{} {why}, so its stacks, locks and allocations are not seen", module.name);
        return vec![(Aspect::Process, why)];
    };
    let (name, allocator) = (program.name(), process.allocator());
    let mut spots =
        Vec::from_iter(unknown_malloc(process, program).map(|why| (Aspect::Allocations, why)));
    for entry in allocator.iter().flat_map(|allocator| &allocator.unprobed) {
        let aspect = if entry.ends_with("malloc") { Aspect::Allocations } else { Aspect::Other };
        let why = format!("{entry} in {name} is not counted: it has no safe place for a probe");
        spots.push((aspect, why));
    }
    if allocator.is_some() && program.is_go() {
        let why = format!("Go's own heap in {name} is not traced, only that of its C code");
        spots.push((Aspect::RuntimeHeap, why));
    }
    for path in moved_probes(process) {
        let why = format!(
            "part of {path} was moved to anonymous or huge pages, where its calls cannot be probed"
        );
        spots.push((Aspect::Allocations, why));
    }
    let lacks_table = |binary: &Binary| binary.unwind_rows_if_read().is_some_and(<[_]>::is_empty);
    for (region, _) in process.binaries().filter(|(_, binary)| lacks_table(binary)) {
        let name = &region.module.name;
        let why = format!("stacks end in {name}: build it with -fasynchronous-unwind-tables");
        spots.push((Aspect::Stacks, why));
    }
    if let Some((server, _)) = servers.of_process(process) {
        let hides = format!("this build of {} hides", server.name);
        if servers.reads_sessions && server.sessions.is_none() {
            let why = format!("{hides} its statements and sessions, so none is named");
            spots.push((Aspect::Statements, why));
        }
        if let Some(locks) = server.hidden_locks {
            let why = format!("{hides} {locks}, so waits for locks may pass for others");
            spots.push((Aspect::Locks, why));
        }
    }
    spots.dedup();
    spots
}

/// Why the program's calls of `malloc` are not counted, if they are not.
fn unknown_malloc(process: &Process, program: &Binary) -> Option<String> {
    let name = program.name();
    let is_static = program.interpreter().is_none() && !program.linkage().is_loader;
    if let Some(hidden) = program.hidden_allocator() {
        Some(format!(
            "{name} has a {hidden} of its own, stripped of its names, so its allocations are not \
             counted. Trace a build with symbols"
        ))
    } else if program.linkage().has_private_malloc && program.allocator().is_none() {
        Some(format!(
            "{name} has a malloc of its own, which is no known allocator, so its calls are not counted"
        ))
    } else if process.allocator().is_some() {
        None
    } else if let Some(provider) = process.malloc_provider() {
        Some(format!(
            "malloc in {name} is served by {}, which is no known allocator: only the allocations that \
             it passes on to one are counted",
            provider.name
        ))
    } else {
        is_static.then(|| format!(
            "no known allocator was found in {name} (Go and other runtimes have their own), so its \
             allocations are not recorded"
        ))
    }
}

/// The files that have a probe's site in code that was copied elsewhere.
fn moved_probes(process: &Process) -> BTreeSet<&str> {
    let copies = process.binaries().filter(|(region, _)| region.is_copy);
    let moved = copies.filter(|(region, binary)| {
        let entries = binary.allocator().into_iter().flat_map(|allocator| &allocator.entries);
        let timed = timed_functions(binary).into_iter().map(|(_, function)| &function.entry);
        let mut sites = entries.map(|entry| &entry.site).chain(timed);
        sites.any(|site| region.contains(site.address.0.wrapping_add(region.bias)))
    });
    moved.map(|(region, _)| region.module.path.as_str()).collect()
}
