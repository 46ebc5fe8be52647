//! What a file says about a place in its code.

use super::servers::Servers;
use crate::binary::{Binary, Consolidate, ElfAddress, Role};
use crate::capture::Trigger;
use crate::observation::{Code, Function, Mark, Place};
use crate::probes::{probe_of, timed_functions};
use crate::process::{ModuleIndex, Modules, memory};
use crate::programs::{CLibrary, Meaning, Tables};
use stalltrace_common::control::Probe;
use stalltrace_common::rule::Rule;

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

pub fn observed(place: memory::Place) -> Place {
    Place { module: place.module.0, address: place.address }
}

fn in_file<'a>(code: &Code, modules: &'a Modules) -> Option<(&'a Binary, Place)> {
    let Code::User(place) = *code else { return None };
    Some((modules.get(ModuleIndex(place.module)).binary()?, place))
}

pub fn mark(code: &Code, modules: &Modules) -> Mark {
    match code {
        Code::Kernel(name) if UPROBE_NAMES.contains(&&**name) => Mark::Uprobe,
        Code::Kernel(name) if INTERRUPT_PREFIXES.iter().any(|p| name.starts_with(p)) => {
            Mark::Interrupt
        }
        _ => in_file(code, modules)
            .and_then(|(binary, place)| in_binary(binary, ElfAddress(place.address)))
            .unwrap_or(Mark::Plain),
    }
}

/// For [`Location::entry`](crate::observation::Location::entry).
pub fn entry(code: &Code, mark: Mark, modules: &Modules) -> Option<Code> {
    let (binary, place) = in_file(code, modules).filter(|_| mark != Mark::Plain)?;
    // `free` may have jumped there, and left no frame of its own.
    let is_part_of_free = || {
        let name = binary.function_at(ElfAddress(place.address)).and_then(|function| function.name);
        name.is_some_and(|name| name.starts_with("_int_free"))
    };
    let site = match mark.probe() {
        Some(probe) if probe.is_slow_path() => {
            &timed_functions(binary).into_iter().find(|(own, _)| *own == probe)?.1.entry
        }
        Some(Probe::Malloc) => {
            let start = binary.function_at(ElfAddress(place.address))?.start;
            &binary.allocator()?.entries.iter().find(|entry| entry.start == start)?.site
        }
        probe if probe == Some(Probe::Free) || is_part_of_free() => {
            &binary.allocator()?.entries.iter().find(|entry| entry.role == Role::Free)?.site
        }
        _ => return None,
    };
    Some(Code::User(Place { address: site.address.0, ..place }))
}

pub fn trigger(code: &Code, modules: &Modules) -> Option<Trigger> {
    let (binary, place) = in_file(code, modules)?;
    let Consolidate::Found { triggers, .. } = &binary.allocator()?.consolidate else { return None };
    triggers.iter().find(|(returns_to, _)| returns_to.0 == place.address + 1).map(|(_, t)| *t)
}

pub fn function(place: memory::Place, modules: &Modules, servers: &mut Servers) -> Function {
    let module = modules.get(place.module);
    let Some(binary) = module.binary() else { return Function::default() };
    let library = binary.allocator().and_then(|allocator| CLibrary::of_allocator(&allocator.name));
    let library = library.or(binary.has_early_rwlocks().then_some(CLibrary::EarlyPthreads));
    let Some(function) = binary.function_at(ElfAddress(place.address)) else {
        return Function { library, ..Function::default() };
    };
    let mut recognised = servers.of_module(module).into_iter().flat_map(|server| &server.functions);
    let name = recognised.find(|(start, _)| *start == function.start).map(|(_, name)| *name);
    let name = name.or(function.name).unwrap_or_default().to_owned();
    Function { start: Some(function.start.0), name, library }
}

fn in_binary(binary: &Binary, address: ElfAddress) -> Option<Mark> {
    if binary.rule_at(address.0) == Rule::SIGNAL {
        return Some(Mark::SignalReturn);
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
