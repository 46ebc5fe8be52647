//! From raw stacks to observations of them, and of each new location.

mod locations;
pub mod symbolize;

use super::cache::{Cache, hash};
use super::output::Output;
use super::servers::Servers;
use crate::observation::{self, Code, LOCK_DEPTH, Location, LocationId, Observation, StackKey};
use crate::probes::{KernelNames, Tables};
use crate::process::memory::{self, Copied, Place};
use crate::process::{Modules, Tracker};
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::events::{Stack, StackBytes};
use stalltrace_common::unwind::End;
use std::rc::Rc;
use std::sync::Arc;

/// Past this many, a stack with a new location is not announced, and so counts as lost.
const MOST_LOCATIONS: usize = 2_000_000;
/// A copy waits only for the next event of its CPU, unless that was dropped.
const MOST_COPIES: usize = 1024;

/// The frames by which a tracepoint reaches our programs.
const HOOK_PREFIXES: [&str; 6] =
    ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_", "bpf_get_stack", "perf_trace_"];

/// One stack. Both lists are innermost first.
#[derive(Hash)]
pub struct Walk {
    pub places: Vec<Place>,
    pub kernel: Vec<Arc<str>>,
    pub end: Option<End>,
    /// It was taken in the kernel, as those of waits and wakers are.
    pub in_kernel: bool,
}

impl Walk {
    /// For a stack that the kernel has given no hash.
    pub fn key(&self) -> StackKey {
        hash(self) | 1 << 63
    }
}

pub struct Stacks {
    symbols: KernelNames,
    servers: Rc<Servers>,
    /// Traced calls need the function of every frame.
    all_functions: bool,
    kernel_names: FxHashMap<u64, Option<Arc<str>>>,
    copies: Cache<u64, Copied, MOST_COPIES>,
    pub locations: Vec<Code>,
    location_ids: FxHashMap<Code, LocationId>,
    /// The locations whose functions have been announced.
    described: FxHashSet<LocationId>,
}

impl Stacks {
    pub fn new(symbols: KernelNames, servers: Rc<Servers>, all_functions: bool) -> Stacks {
        let (kernel_names, copies, locations, location_ids, described) = Default::default();
        Stacks {
            symbols,
            servers,
            all_functions,
            kernel_names,
            copies,
            locations,
            location_ids,
            described,
        }
    }

    pub fn add_bytes(&mut self, bytes: &StackBytes) {
        let copy = self.copies.entries.get_or_insert_mut(bytes.id, Copied::default);
        copy.0.push((bytes.address, bytes.words.to_vec()));
    }

    /// Takes a stack that the kernel has walked. If that met code which it did not yet know, the
    /// walk goes on here, over a copy of the stack's memory and by the mappings of that moment.
    /// The copy holds the target's data, so only the frames found in it are passed on.
    pub fn read(
        &mut self,
        stack: &Stack,
        addresses: &[u64],
        tables: &Tables,
        tracker: &Tracker,
    ) -> Option<Walk> {
        let (mut copy, space) = (self.copies.entries.pop(&stack.id), tables.space(stack.image));
        let (kernel, user) = addresses.split_at_checked(stack.kernel_frames as usize)?;
        let place = |address: &u64| {
            let region = space?.region(*address)?;
            Some(Place { module: region.module.index, address: region.elf_address(*address).0 })
        };
        let mut places = user.iter().map(place).collect::<Option<Vec<Place>>>()?;
        let mut end = End::from_code(stack.end as u8);
        if let (Some(copy), Some(process)) = (&mut copy, tracker.process(stack.who)) {
            end =
                Some(memory::walk(&process.space, stack.at_ns, stack.registers, copy, &mut places));
        }
        // All but the first are return addresses, which may lie past the function's end.
        let kernel = kernel.iter().enumerate().rev().map(|(index, a)| a - u64::from(index > 0));
        let is_hook = |name: &str| HOOK_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let names = kernel.filter_map(|address| self.kernel_name(address));
        let mut kernel: Vec<Arc<str>> = names.take_while(|name| !is_hook(name)).collect();
        kernel.reverse();
        Some(Walk { places, kernel, end, in_kernel: stack.kernel_frames > 0 })
    }

    pub fn kernel_name(&mut self, address: u64) -> Option<Arc<str>> {
        let name = || self.symbols.at(address);
        self.kernel_names.entry(address).or_insert_with(name).clone()
    }

    pub fn announce(
        &mut self,
        key: StackKey,
        walk: Walk,
        modules: &Modules,
        out: &mut Output,
    ) -> Option<()> {
        let Walk { places, kernel, end, in_kernel } = walk;
        // A thread that has yet to run is in `clone` like its parent, but on an empty stack.
        let newborn = places.len() == 1
            && kernel.last().is_some_and(|name| name.starts_with("ret_from_fork"));
        let incomplete = end.filter(|_| !newborn).and_then(End::reason).map(str::to_owned);
        let mut locations = Vec::with_capacity(places.len() + kernel.len());
        for (depth, place) in places.into_iter().enumerate().rev() {
            let user = observation::Place { module: place.module.0, address: place.address };
            let id = self.location(Code::User(user), modules, out)?;
            let needs_function = self.all_functions || (in_kernel && depth < LOCK_DEPTH);
            if needs_function && self.described.insert(id) {
                let function =
                    locations::function(modules.get(place.module), place.address, &self.servers);
                out.push(Observation::Function(id, function));
            }
            locations.push(id);
        }
        for name in kernel.into_iter().rev() {
            locations.push(self.location(Code::Kernel(name), modules, out)?);
        }
        out.push(Observation::Stack(observation::Stack { key, locations, incomplete }));
        Some(())
    }

    fn location(&mut self, code: Code, modules: &Modules, out: &mut Output) -> Option<LocationId> {
        let known = self.location_ids.get(&code).copied();
        if known.is_some() || self.locations.len() >= MOST_LOCATIONS {
            return known;
        }
        let (mark, entry, trigger) = locations::classify(&code, modules);
        let entry = entry.and_then(|entry| match entry == code {
            true => Some(self.locations.len() as LocationId),
            false => self.location(entry, modules, out),
        });
        let id = self.locations.len() as LocationId;
        self.locations.push(code.clone());
        self.location_ids.insert(code.clone(), id);
        let is_after_atomic = entry.is_some() && locations::is_after_atomic(&code, modules);
        out.push(Observation::Location(Location { code, mark, entry, trigger, is_after_atomic }));
        Some(id)
    }
}
