//! From the kernel walker's raw stacks to ours.

use super::{LOST, Location, NOT_SAMPLED, Stacks};
use crate::binary::KernelSymbols;
use crate::capture::StackId;
use crate::target::memory::{self, Copied, Place};
use crate::target::{Modules, Process, Space};
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::events::{Stack, StackBytes};
use stalltrace_common::records::NO_STACK;
use stalltrace_common::unwind::End;
use std::sync::Arc;

const MOST_IDS: usize = 3_000_000;
/// A copy waits only for the next event of its CPU, unless that was dropped.
const MOST_COPIES: usize = 1024;

/// The frames by which a tracepoint reaches our programs.
const HOOK_PREFIXES: [&str; 6] =
    ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_", "bpf_get_stack", "perf_trace_"];

pub struct Intake {
    symbols: KernelSymbols,
    names: FxHashSet<Arc<str>>,
    by_address: FxHashMap<u64, Option<Arc<str>>>,
    ids: FxHashMap<u64, StackId>,
    copies: FxHashMap<u64, Copied>,
}

impl Intake {
    pub fn new(symbols: KernelSymbols) -> Intake {
        let (names, by_address, ids, copies) = Default::default();
        Intake { symbols, names, by_address, ids, copies }
    }

    /// Our id for one of the kernel walker's.
    pub fn stack(&self, id: u64) -> StackId {
        if id == NO_STACK { NOT_SAMPLED } else { self.ids.get(&id).copied().unwrap_or(LOST) }
    }

    pub fn add_bytes(&mut self, bytes: &StackBytes) {
        if self.copies.len() >= MOST_COPIES {
            self.copies.clear();
        }
        self.copies.entry(bytes.id).or_default().0.push((bytes.address, bytes.words.to_vec()));
    }

    /// Takes a new stack, which was walked in `seen`. If it met code that the kernel did not yet
    /// know, the walk goes on here.
    pub fn add(
        &mut self,
        (stack, addresses): (&Stack, &[u64]),
        seen: Option<&Space>,
        process: Option<&Process>,
        stacks: &mut Stacks,
        modules: &Modules,
    ) {
        let mut copy = self.copies.remove(&stack.id);
        let Some((kernel, user)) = addresses.split_at_checked(stack.kernel_frames as usize) else {
            return;
        };
        let place = |address: &u64| {
            let region = seen?.region(*address)?;
            Some(Place { module: region.module.index, address: region.elf_address(*address).0 })
        };
        let Some(mut places) = user.iter().map(place).collect::<Option<Vec<Place>>>() else {
            return;
        };
        let mut end = End::from_code(stack.end as u8);
        if let (Some(copy), Some(process)) = (&mut copy, process) {
            end =
                Some(memory::walk(&process.space, stack.at_ns, stack.registers, copy, &mut places));
        }
        // All but the first are return addresses, which may lie past the function's end.
        let kernel = kernel.iter().enumerate().rev().map(|(index, a)| a - u64::from(index > 0));
        let is_hook = |name: &str| HOOK_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let names = kernel.filter_map(|address| self.kernel_name(address));
        let kernel: Vec<Arc<str>> = names.take_while(|name| !is_hook(name)).collect();
        let id = intern(stacks, &places, kernel, end, modules);
        if id != LOST && self.ids.len() < MOST_IDS {
            self.ids.insert(stack.id, id);
        }
    }

    fn kernel_name(&mut self, address: u64) -> Option<Arc<str>> {
        let (symbols, names) = (&self.symbols, &mut self.names);
        let name = || symbols.name_at(address).map(|name| shared(names, name));
        self.by_address.entry(address).or_insert_with(name).clone()
    }

    /// Takes a stack that userspace walked. Both lists are innermost first.
    pub fn add_walked(
        &mut self,
        (places, end): (&[Place], End),
        kernel: &[String],
        stacks: &mut Stacks,
        modules: &Modules,
    ) -> StackId {
        let kernel = kernel.iter().rev().map(|name| shared(&mut self.names, name)).collect();
        intern(stacks, places, kernel, Some(end), modules)
    }
}

fn shared(names: &mut FxHashSet<Arc<str>>, name: &str) -> Arc<str> {
    names.get(name).cloned().unwrap_or_else(|| {
        let name: Arc<str> = name.into();
        names.insert(name.clone());
        name
    })
}

fn intern(
    stacks: &mut Stacks,
    places: &[Place],
    kernel: Vec<Arc<str>>,
    end: Option<End>,
    modules: &Modules,
) -> StackId {
    // A thread that has yet to run is in `clone` like its parent, but on an empty stack.
    let newborn =
        places.len() == 1 && kernel.first().is_some_and(|name| name.starts_with("ret_from_fork"));
    let end = if newborn { Some(End::Root) } else { end };
    let user = places.iter().rev().copied().map(Location::User);
    stacks.intern(
        user.chain(kernel.into_iter().map(Location::Kernel)),
        end.and_then(End::reason),
        modules,
    )
}
