//! What can be told beforehand of what a recording will miss. `record` and `check` both ask here.

use super::servers::Servers;
use crate::binary::Binary;
use crate::capture::Aspect;
use crate::probes::{kernel, timed_functions};
use crate::process::{Process, procfs};
use std::collections::BTreeSet;

pub type Spot = (Aspect, String);

pub fn of_host() -> Vec<Spot> {
    Vec::from_iter(
        kernel::hides_addresses().then(|| (Aspect::Stacks, kernel::HIDDEN_ADDRESSES.into())),
    )
}

pub fn of_process(process: &Process, servers: &mut Servers) -> Vec<Spot> {
    let Some(program) = &process.program else { return Vec::new() };
    let name = &program.name;
    let Some(binary) = program.binary() else {
        let why = match process.live_thread().is_some_and(procfs::is_32_bit) {
            true => "is a 32-bit program",
            false => "is not mapped from a 64-bit file that we can read",
        };
        return vec![(
            Aspect::Process,
            format!("{name} {why}, so its stacks, locks and allocations are not seen"),
        )];
    };
    let mut spots = of_allocator(process, binary);
    spots.extend(moved_probes(process).into_iter().map(|path| {
        let why = format!(
            "part of {path} was moved to anonymous or huge pages, where its calls cannot be probed"
        );
        (Aspect::Allocations, why)
    }));
    let bare = process.binaries().filter(|(_, binary)| binary.unwind_rows().is_empty());
    spots.extend(bare.map(|(region, _)| {
        let name = &region.module.name;
        (
            Aspect::Stacks,
            format!("stacks end in {name}: build it with -fasynchronous-unwind-tables"),
        )
    }));
    spots.extend(servers.note_on_sessions(process).map(|why| (Aspect::Statements, why)));
    spots.extend(servers.note_on_locks(process).map(|why| (Aspect::Locks, why)));
    spots.dedup();
    spots
}

fn of_allocator(process: &Process, program: &Binary) -> Vec<Spot> {
    let (name, mut spots) = (program.name(), Vec::new());
    let mut miss = |why: String| spots.push((Aspect::Allocations, why));
    let (allocator, provider) = (process.allocator(), process.malloc_provider());
    let is_static = program.interpreter().is_none() && !program.linkage().is_loader;
    if let Some(hidden) = program.hidden_allocator() {
        miss(format!(
            "{name} has a {hidden} of its own, stripped of its names, so its allocations are not \
             counted. Trace a build with symbols"
        ));
    } else if program.linkage().has_private_malloc && program.allocator().is_none() {
        miss(format!(
            "{name} has a malloc of its own, which is no known allocator, so its calls are not counted"
        ));
    } else if let (None, Some(provider)) = (allocator, provider) {
        miss(format!(
            "malloc in {name} is served by {}, which is no known allocator: only the allocations that \
             it passes on to one are counted",
            provider.name
        ));
    } else if allocator.is_none() && is_static {
        miss(format!(
            "no known allocator was found in {name} (Go and other runtimes have their own), so its \
             allocations are not recorded"
        ));
    }
    for entry in allocator.iter().flat_map(|allocator| &allocator.unprobed) {
        let aspect = if entry.ends_with("malloc") { Aspect::Allocations } else { Aspect::Other };
        spots.push((
            aspect,
            format!("{entry} in {name} is not counted: it has no safe place for a probe"),
        ));
    }
    if allocator.is_some() && program.is_go() {
        spots.push((
            Aspect::RuntimeHeap,
            format!("Go's own heap in {name} is not traced, only that of its C code"),
        ));
    }
    spots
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
