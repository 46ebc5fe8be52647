//! One program image of a traced process.

use super::modules::Module;
use super::procfs::CodeMapping;
use super::space::{Region, Space};
use crate::binary::Binary;
use crate::capture::Standing;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::RENAMING_NS;
use std::collections::VecDeque;
use std::sync::Arc;

const EARLIER_NAMES_KEPT: usize = 256;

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
    /// The names that threads had before, each with the time at which it ended.
    pub(super) earlier_names: FxHashMap<u32, VecDeque<(u64, String)>>,
    /// Its parent is not a target.
    pub is_top: bool,
    pub standing: Standing,
    /// It began with an `exec` by another thread than the first, which took that one's place.
    pub has_new_first_thread: bool,
    /// Of several files that offer `malloc`, the one that the loader has bound, once that is known.
    pub(super) bound: Option<Arc<Module>>,
}

impl Process {
    pub fn is_target(&self) -> bool {
        self.standing == Standing::Target
    }

    /// A thread through which to reach the process. The first may have exited.
    pub fn live_thread(&self) -> Option<u32> {
        self.live_threads.get(&self.pid).or_else(|| self.live_threads.iter().min()).copied()
    }

    pub fn binaries(&self) -> impl Iterator<Item = (&Region, &Binary)> {
        self.space.regions().iter().filter_map(|region| Some((region, region.module.binary()?)))
    }

    /// A thread's name at some time, or just after it.
    pub fn thread_name(&self, tid: u32, at_ns: u64) -> &str {
        let mut earlier = self.earlier_names.get(&tid).into_iter().flatten();
        let earlier = earlier.find(|(until_ns, _)| *until_ns > at_ns.saturating_add(RENAMING_NS));
        earlier.map(|(_, name)| name).or(self.thread_names.get(&tid)).unwrap_or(&self.name)
    }

    pub(super) fn rename(&mut self, tid: u32, name: String, at_ns: u64) {
        if self.pid == tid {
            self.name.clone_from(&name);
        }
        if let Some(old) = self.thread_names.insert(tid, name) {
            let earlier = self.earlier_names.entry(tid).or_default();
            earlier.drain(..earlier.len().saturating_sub(EARLIER_NAMES_KEPT - 1));
            earlier.push_back((at_ns, old));
        }
    }

    /// The region for a mapping that lies where the code of a file that is never unloaded belongs, and
    /// is not of that file.
    pub(super) fn as_copy(&self, mapping: &CodeMapping, at_ns: u64) -> Option<Region> {
        let (original, _) = self.binaries().find(|(region, binary)| {
            let [start, end] =
                [mapping.start, mapping.end].map(|at| at.saturating_sub(region.bias));
            binary.has_code_in(start..end)
                && !mapping.path.starts_with(&region.module.path)
                && self.permanent_modules().iter().any(|kept| kept.index == region.module.index)
        })?;
        Some(Region::copy(
            mapping.start..mapping.end,
            original.module.clone(),
            original.bias,
            at_ns,
        ))
    }

    /// The static variable at an address, and how far into it that lies.
    pub fn variable_at(&self, address: u64) -> Option<(&str, u64)> {
        const LARGEST_MODULE_BYTES: u64 = 1 << 36;
        self.binaries()
            .filter(|(region, binary)| {
                region.elf_address(address).0.wrapping_sub(binary.base()) < LARGEST_MODULE_BYTES
            })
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
