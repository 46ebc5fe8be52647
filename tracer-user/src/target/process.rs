//! One program image of a traced process.

use super::modules::Module;
use super::space::{Region, Space};
use crate::binary::{Allocator, Binary};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// Tells images apart where pids do not: an `exec` begins a new one, and pids are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serial(pub u32);

pub struct Process {
    pub serial: Serial,
    /// The oldest traced ancestor that it was forked from without an `exec`, or itself. A
    /// family has its shared memory at the same addresses.
    pub family: Serial,
    pub pid: u32,
    pub name: String,
    pub started_ns: u64,
    pub ended_ns: Option<u64>,
    /// Shared with its parent until either maps more code.
    pub space: Arc<Space>,
    pub program: Option<Arc<Module>>,
    pub live_threads: FxHashSet<u32>,
    /// One has ended since it was adopted.
    pub has_lost_threads: bool,
    /// Those that have exited are kept for a while.
    pub thread_names: FxHashMap<u32, String>,
}

impl Process {
    /// A thread through which to reach the process. The first may have exited.
    pub fn live_thread(&self) -> Option<u32> {
        self.live_threads.get(&self.pid).or_else(|| self.live_threads.iter().min()).copied()
    }

    pub fn binaries(&self) -> impl Iterator<Item = (&Region, &Binary)> {
        self.space.regions().iter().filter_map(|region| Some((region, region.module.binary()?)))
    }

    /// Nearly every process has libc's, so any other is the one in use.
    pub fn allocator(&self) -> Option<&Allocator> {
        let allocators = self.binaries().filter_map(|(_, binary)| binary.allocator());
        allocators
            .min_by_key(|allocator| allocator.name.starts_with("glibc") || allocator.name == "musl")
    }

    /// The static variable at an address, and how far into it that lies.
    pub fn variable_at(&self, address: u64) -> Option<(&str, u64)> {
        const LARGEST_MODULE_BYTES: u64 = 1 << 36;
        self.binaries()
            .filter(|(region, _)| region.elf_address(address).0 < LARGEST_MODULE_BYTES)
            .find_map(|(region, binary)| binary.data_symbol_at(region.elf_address(address)))
    }

    /// The modules that can never be unloaded: the program, and all that it was linked with.
    pub fn permanent_modules(&self) -> Vec<&Arc<Module>> {
        let mut found: Vec<&Arc<Module>> = self.program.iter().collect();
        let mut next = 0;
        while let Some(module) = found.get(next) {
            let needed = module.binary().map(Binary::needed).unwrap_or_default();
            for Region { module, .. } in self.space.regions() {
                let wanted = module.name == "[vdso]"
                    || needed.iter().any(|name| library_stem(name) == library_stem(&module.name));
                if wanted && found.iter().all(|known| known.index != module.index) {
                    found.push(module);
                }
            }
            next += 1;
        }
        found
    }
}

/// What `libc.so.6` and `libc-2.31.so` have in common.
fn library_stem(name: &str) -> &str {
    let name = name.split(".so").next().unwrap_or(name);
    name.strip_suffix(|c: char| c.is_ascii_digit())
        .and_then(|_| name.split_once("-2.").map(|(stem, _)| stem))
        .unwrap_or(name)
}
