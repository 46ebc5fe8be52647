//! What the recorder needs to know about a place in the code, found once for each.

use super::Location;
use crate::binary::{Binary, ElfAddress};
use crate::probes::{lane_of, timed_functions};
use crate::target::Modules;
use stalltrace_common::control::Lane;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Plain,
    /// In a function that has a probe of this lane.
    Probed(Lane),
    /// At the instruction that follows that probe. Interrupts that came during the trap land here.
    AfterProbe(Lane),
    /// In code that an entry point jumps to.
    Inner,
    /// Elsewhere in an allocator.
    Allocator,
    /// The kernel's way into an interrupt's handler.
    Interrupt,
    /// The kernel's handling of a uprobe.
    Uprobe,
}

const ALLOCATOR_PREFIXES: [&str; 13] = [
    "_int_",
    "sysmalloc",
    "systrim",
    "munmap_chunk",
    "mtrim",
    "je_",
    "_rjem_",
    "tcmalloc::",
    "tc_",
    "mi_",
    "_mi_",
    "__libc_malloc",
    "__libc_free",
];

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

impl Mark {
    pub(super) fn of(location: &Location, modules: &Modules) -> Mark {
        match location {
            Location::Kernel(name) if UPROBE_NAMES.contains(&&**name) => Mark::Uprobe,
            Location::Kernel(name) if INTERRUPT_PREFIXES.iter().any(|p| name.starts_with(p)) => {
                Mark::Interrupt
            }
            Location::Kernel(_) => Mark::Plain,
            Location::User(place) => {
                let binary = modules.get(place.module).binary();
                binary
                    .and_then(|binary| in_binary(binary, ElfAddress(place.address)))
                    .unwrap_or(Mark::Plain)
            }
        }
    }

    pub fn lane(self) -> Option<Lane> {
        match self {
            Mark::Probed(lane) | Mark::AfterProbe(lane) => Some(lane),
            _ => None,
        }
    }

    pub fn is_entry_point(self) -> bool {
        self == Mark::Inner || self.lane().is_some_and(|lane| lane.allocates() || lane.releases())
    }

    /// libc's wrappers of system calls have probes too, but serve everybody.
    pub fn is_allocator(self) -> bool {
        matches!(self, Mark::Allocator | Mark::Inner)
            || self.lane().is_some_and(|lane| lane <= Lane::Trim)
    }
}

fn in_binary(binary: &Binary, address: ElfAddress) -> Option<Mark> {
    let allocator = binary.allocator();
    if allocator.is_none() && binary.system_calls().is_empty() {
        return None;
    }
    let function = binary.function_at(address);
    let entries = allocator.iter().flat_map(|allocator| &allocator.entries);
    let entries = entries.map(|entry| (lane_of(entry.role), entry.start, &entry.site, &[][..]));
    let timed = timed_functions(binary)
        .into_iter()
        .map(|(lane, f)| (lane, f.start, &f.entry, &f.exits[..]));
    let probed = entries
        .chain(timed)
        .find(|(_, start, ..)| function.as_ref().is_some_and(|f| f.start == *start));
    if let Some((lane, _, site, exits)) = probed {
        let follows = exits.iter().chain([site]).any(|site| site.resumes_at.contains(&address));
        return Some(if follows { Mark::AfterProbe(lane) } else { Mark::Probed(lane) });
    }
    if allocator?.inner_code.iter().any(|range| range.contains(&address)) {
        return Some(Mark::Inner);
    }
    let name = function.and_then(|function| function.name).unwrap_or_default();
    let inside =
        allocator?.dedicated || ALLOCATOR_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    inside.then_some(Mark::Allocator)
}
