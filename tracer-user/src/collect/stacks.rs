//! From raw stacks to observations of them, and of each new location.

use super::marks;
use super::servers::Servers;
use crate::binary::KernelSymbols;
use crate::observation::{self, Code, LOCK_DEPTH, Location, LocationId, Observation, StackKey};
use crate::process::memory::{self, Copied, Place};
use crate::process::{Modules, Process, Space};
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::events::{Stack, StackBytes};
use stalltrace_common::unwind::End;
use std::hash::{DefaultHasher, Hash, Hasher};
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
    places: Vec<Place>,
    kernel: Vec<Arc<str>>,
    end: Option<End>,
    /// It was taken in the kernel, as those of waits and wakers are.
    in_kernel: bool,
}

impl Walk {
    /// For a stack that the kernel has given no hash.
    pub fn key(&self) -> StackKey {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish() | 1 << 63
    }
}

#[derive(Default)]
pub struct StackReader {
    symbols: KernelSymbols,
    /// Traced calls need the function of every frame.
    all_functions: bool,
    names: FxHashSet<Arc<str>>,
    by_address: FxHashMap<u64, Option<Arc<str>>>,
    copies: FxHashMap<u64, Copied>,
    locations: Vec<Code>,
    location_ids: FxHashMap<Code, LocationId>,
    /// The locations whose functions have been announced.
    described: FxHashSet<LocationId>,
}

impl StackReader {
    pub fn new(symbols: KernelSymbols, all_functions: bool) -> StackReader {
        StackReader { symbols, all_functions, ..StackReader::default() }
    }

    pub fn locations(&self) -> &[Code] {
        &self.locations
    }

    pub fn add_bytes(&mut self, bytes: &StackBytes) {
        if self.copies.len() >= MOST_COPIES {
            self.copies.clear();
        }
        self.copies.entry(bytes.id).or_default().0.push((bytes.address, bytes.words.to_vec()));
    }

    /// Takes a new stack, which was walked in `seen`. If it met code that the kernel did not yet
    /// know, the walk goes on here, over a copy of the stack's memory and by the mappings of that
    /// moment. The copy holds the target's data, so only the frames found in it are passed on.
    pub fn read(
        &mut self,
        stack: &Stack,
        addresses: &[u64],
        seen: Option<&Space>,
        process: Option<&Process>,
    ) -> Option<Walk> {
        let mut copy = self.copies.remove(&stack.id);
        let (kernel, user) = addresses.split_at_checked(stack.kernel_frames as usize)?;
        let place = |address: &u64| {
            let region = seen?.region(*address)?;
            Some(Place { module: region.module.index, address: region.elf_address(*address).0 })
        };
        let mut places = user.iter().map(place).collect::<Option<Vec<Place>>>()?;
        let mut end = End::from_code(stack.end as u8);
        if let (Some(copy), Some(process)) = (&mut copy, process) {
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
        let (symbols, names) = (&self.symbols, &mut self.names);
        let name = || symbols.name_at(address).map(|name| shared(names, name));
        self.by_address.entry(address).or_insert_with(name).clone()
    }

    /// Takes a sleeping thread's stack, which userspace walked. Both lists are innermost first.
    pub fn walked(&mut self, places: Vec<Place>, end: End, kernel: &[String]) -> Walk {
        let kernel = kernel.iter().map(|name| shared(&mut self.names, name)).collect();
        Walk { places, kernel, end: Some(end), in_kernel: true }
    }

    pub fn announce(
        &mut self,
        key: StackKey,
        walk: Walk,
        modules: &Modules,
        servers: &mut Servers,
        out: &mut Vec<Observation>,
    ) -> Option<()> {
        let Walk { places, kernel, end, in_kernel } = walk;
        // A thread that has yet to run is in `clone` like its parent, but on an empty stack.
        let newborn = places.len() == 1
            && kernel.last().is_some_and(|name| name.starts_with("ret_from_fork"));
        let incomplete = end.filter(|_| !newborn).and_then(End::reason).map(str::to_owned);
        let described_depth = match (self.all_functions, in_kernel) {
            (true, _) => usize::MAX,
            (false, true) => LOCK_DEPTH,
            (false, false) => 0,
        };

        let mut locations = Vec::with_capacity(places.len() + kernel.len());
        for (depth, place) in places.into_iter().enumerate().rev() {
            let id = self.location(Code::User(marks::observed(place)), modules, out)?;
            if depth < described_depth && self.described.insert(id) {
                out.push(Observation::Function(id, marks::function(place, modules, servers)));
            }
            locations.push(id);
        }
        for name in kernel.into_iter().rev() {
            locations.push(self.location(Code::Kernel(name), modules, out)?);
        }
        out.push(Observation::Stack(observation::Stack { key, locations, incomplete }));
        Some(())
    }

    fn location(
        &mut self,
        code: Code,
        modules: &Modules,
        out: &mut Vec<Observation>,
    ) -> Option<LocationId> {
        if let Some(id) = self.location_ids.get(&code) {
            return Some(*id);
        }
        if self.locations.len() >= MOST_LOCATIONS {
            return None;
        }
        let (mark, trigger) = (marks::mark(&code, modules), marks::trigger(&code, modules));
        let entry = match marks::entry(&code, mark, modules) {
            Some(entry) if entry == code => Some(self.locations.len() as LocationId),
            Some(entry) => self.location(entry, modules, out),
            None => None,
        };
        let id = self.locations.len() as LocationId;
        self.locations.push(code.clone());
        self.location_ids.insert(code.clone(), id);
        out.push(Observation::Location(Location { code, mark, entry, trigger }));
        Some(id)
    }
}

fn shared(names: &mut FxHashSet<Arc<str>>, name: &str) -> Arc<str> {
    names.get(name).cloned().unwrap_or_else(|| {
        let name: Arc<str> = name.into();
        names.insert(name.clone());
        name
    })
}
