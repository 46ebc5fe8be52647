//! What a file says about a place in its code.

use crate::binary::{Binary, Consolidate, ElfAddress, Linkage, Role};
use crate::capture::Trigger;
use crate::collect::servers::Servers;
use crate::observation::{Code, Function, Mark, Place};
use crate::probes::{probe_of, timed_functions};
use crate::process::{Module, ModuleIndex, Modules};
use crate::programs::{CLibrary, Meaning, Tables};

const INTERRUPT_PREFIXES: [&str; 11] = [
    "asm_sysvec_",
    "asm_common_interrupt",
    "asm_call_irq_on_stack",
    "__do_softirq",
    "handle_softirqs",
    "hrtimer_interrupt",
    "fred_extint",
    "gic_handle_irq",
    "el1h_64_irq",
    "el0t_64_irq",
    "el1_irq",
];

const UPROBE_NAMES: [&str; 9] = [
    "asm_exc_int3",
    "asm_exc_debug",
    "uprobe_notify_resume",
    "handle_swbp",
    "uprobe_mmap",
    "uprobe_dispatcher",
    "el0_dbg",
    "el0_brk64",
    "el0_softstp",
];

/// The fields of a [`Location`](crate::observation::Location): its mark, its entry and its trigger.
pub fn classify(code: &Code, modules: &Modules) -> (Mark, Option<Code>, Option<Trigger>) {
    let mark = match code {
        Code::Kernel(name) if UPROBE_NAMES.contains(&&**name) => Mark::Uprobe,
        Code::Kernel(name) if INTERRUPT_PREFIXES.iter().any(|p| name.starts_with(p)) => {
            Mark::Interrupt
        }
        Code::User(place) if let Some(binary) = modules.get(ModuleIndex(place.module)).binary() => {
            let address = ElfAddress(place.address);
            let mark = mark(binary, address);
            let entry = mark.and_then(|mark| entry(binary, address, mark));
            let entry = entry.map(|entry| Code::User(Place { address: entry.0, ..*place }));
            return (mark.unwrap_or(Mark::Plain), entry, trigger(binary, address));
        }
        _ => Mark::Plain,
    };
    (mark, None, None)
}

fn entry(binary: &Binary, address: ElfAddress, mark: Mark) -> Option<ElfAddress> {
    let function = binary.function_at(address);
    let mut entries = binary.allocator().into_iter().flat_map(|allocator| &allocator.entries);
    // `free` may have jumped there, and left no frame of its own.
    let name = function.as_ref().and_then(|function| function.name);
    let is_part_of_free = name.is_some_and(|name| name.starts_with("_int_free"));
    let site = match mark.probe() {
        Some(probe) if probe.is_slow_path() => {
            &timed_functions(binary).into_iter().find(|(own, _)| *own == probe)?.1.entry
        }
        Some(_) => {
            let start = function?.start;
            &entries.find(|entry| entry.start == start)?.site
        }
        None if is_part_of_free => &entries.find(|entry| entry.role == Role::Free)?.site,
        _ => return None,
    };
    Some(site.address)
}

pub fn is_after_atomic(code: &Code, modules: &Modules) -> bool {
    let Code::User(place) = code else { return false };
    let allocator = modules.get(ModuleIndex(place.module)).binary().and_then(Binary::allocator);
    let mut entries = allocator.into_iter().flat_map(|allocator| &allocator.entries);
    entries.any(|entry| entry.after_atomics.contains(&ElfAddress(place.address)))
}

fn trigger(binary: &Binary, address: ElfAddress) -> Option<Trigger> {
    let Consolidate::Found { triggers, .. } = &binary.allocator()?.consolidate else { return None };
    triggers.iter().find(|(returns_to, _)| returns_to.0 == address.0 + 1).map(|(_, t)| *t)
}

pub fn function(module: &Module, address: u64, servers: &Servers) -> Function {
    let Some(binary) = module.binary() else { return Function::default() };
    let library = binary.allocator().and_then(|allocator| CLibrary::of_allocator(&allocator.name));
    let library = library.or(binary.has_early_rwlocks().then_some(CLibrary::EarlyPthreads));
    let Some(function) = binary.function_at(ElfAddress(address)) else {
        return Function { library, ..Function::default() };
    };
    let server = servers.of_module(module);
    let mut recognised = server.iter().flat_map(|server| &server.functions);
    let name = recognised.find(|(start, _)| *start == function.start).map(|(_, name)| *name);
    let name = name.or(function.name).unwrap_or_default().to_owned();
    Function { start: Some(function.start.0), name, library }
}

fn mark(binary: &Binary, address: ElfAddress) -> Option<Mark> {
    if binary.is_signal_return(address) {
        return Some(Mark::SignalReturn);
    }
    // Most places are in files with no allocator of any kind, and to look one up is most of its cost.
    let Linkage { malloc, has_private_malloc, .. } = binary.linkage();
    let has_malloc = binary.allocator().is_some() || malloc.is_some() || *has_private_malloc;
    if !has_malloc && binary.system_calls().is_empty() {
        return None;
    }
    let (allocator, function) = (binary.allocator(), binary.function_at(address));
    let name = function.and_then(|function| function.name).unwrap_or_default();
    if allocator.is_none()
        && matches!(name, "malloc" | "calloc" | "realloc")
        && !binary.linkage().is_loader
    {
        return Some(Mark::Unprobed);
    }
    if allocator.is_none() && binary.system_calls().is_empty() {
        return None;
    }
    let entries = allocator.iter().flat_map(|allocator| &allocator.entries);
    let entries = entries.map(|entry| (probe_of(entry.role), entry.start, &entry.site, &[][..]));
    let timed = timed_functions(binary)
        .into_iter()
        .map(|(probe, f)| (probe, f.start, &f.entry, &f.exits[..]));
    let probed = entries
        .chain(timed)
        .find(|(_, start, ..)| function.as_ref().is_some_and(|f| f.start == *start));
    if let Some((probe, _, site, exits)) = probed {
        let follows = exits.iter().chain([site]).any(|site| site.resumes_at.contains(&address));
        return Some(if follows { Mark::AfterProbe(probe) } else { Mark::Probed(probe) });
    }
    if allocator?.inner_code.iter().any(|range| range.contains(&address)) {
        return Some(Mark::Inner);
    }
    let mut meanings = Tables::default().meanings(name);
    let inside = allocator?.dedicated
        || meanings.any(|m| matches!(m, Meaning::Allocator | Meaning::AllocatorInItsFile));
    inside.then_some(Mark::Allocator)
}
