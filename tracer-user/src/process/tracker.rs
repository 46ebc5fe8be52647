//! Follows the targets through forks, execs, exits and new code.

use super::changes::{Change, Feed, What};
use super::memory;
use super::modules::Modules;
use super::namesakes::Namesakes;
use super::procfs::{self, CodeMapping};
use super::selector::is_traceable;
use super::space::Region;
use super::state::{Process, Serial};
use super::{Selector, libraries};
use crate::capture::Standing;
use crate::sys;
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::Who;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// Events of a process that has ended keep arriving for a while.
const KEPT_AFTER_END_NS: u64 = 10_000_000_000;

/// What has happened since it was last taken.
#[derive(Default)]
pub struct Changes {
    /// Found in `/proc`, and so unknown to the kernel programs.
    pub adopted: Vec<u32>,
    /// Their code is new, or has changed.
    pub remapped: BTreeSet<u32>,
    /// Some of that code is not inherited from a parent.
    new_code: bool,
    pub renamed: BTreeSet<u32>,
    pub ended: Vec<u32>,
    pub forks: u32,
    /// Some process has come, gone or lost a thread.
    pub regrouped: bool,
}

pub struct Tracker {
    feed: Feed,
    follow_children: bool,
    pub modules: Modules,
    /// For each pid, its images from the oldest on.
    processes: FxHashMap<u32, Vec<Process>>,
    /// The pids whose last image has not ended.
    live: BTreeSet<u32>,
    /// A launched command, before its `exec`.
    awaited: Option<u32>,
    /// Candidates of an open selection that cannot be traced.
    refused: FxHashSet<u32>,
    /// Set if the targets are chosen by a name that later processes may have too.
    namesakes: Option<Namesakes>,
    /// Those whose code has changed since it was last known which file serves their `malloc`.
    unbound: BTreeSet<u32>,
    /// The kernel has had no room for some forks, exits or mappings.
    pub has_lost_changes: bool,
    next_serial: u32,
    caught_up_ns: u64,
    changes: Changes,
}

impl Tracker {
    pub fn new(follow_children: bool) -> Result<Tracker> {
        Ok(Tracker {
            feed: Feed::open()?,
            follow_children,
            modules: Modules::default(),
            processes: FxHashMap::default(),
            live: BTreeSet::new(),
            awaited: None,
            refused: FxHashSet::default(),
            namesakes: None,
            unbound: BTreeSet::new(),
            has_lost_changes: false,
            next_serial: 0,
            caught_up_ns: 0,
            changes: Changes::default(),
        })
    }

    /// Descriptors that become readable when there are changes.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.feed.fds()
    }

    pub fn process(&self, who: Who) -> Option<&Process> {
        let images = self.processes.get(&who.pid)?;
        images.iter().rev().find(|image| image.started_ns <= who.born_ns).or(images.first())
    }

    /// All that we know to have had this pid, from the oldest on.
    pub fn images(&self, pid: u32) -> &[Process] {
        self.processes.get(&pid).map_or(&[], Vec::as_slice)
    }

    pub fn latest(&self, pid: u32) -> Option<&Process> {
        self.images(pid).last()
    }

    pub fn current(&self, pid: u32) -> Option<&Process> {
        self.latest(pid).filter(|process| process.ended_ns.is_none())
    }

    /// No target is left, and none is to come.
    pub fn is_deserted(&self) -> bool {
        self.awaited.is_none() && self.targets().next().is_none()
    }

    pub fn known(&self) -> impl Iterator<Item = &Process> {
        self.processes.values().flatten()
    }

    pub fn live(&self) -> impl Iterator<Item = &Process> {
        self.live.iter().filter_map(|pid| self.latest(*pid))
    }

    /// Those that live, without the ones that are only followed.
    pub fn targets(&self) -> impl Iterator<Item = &Process> {
        self.live().filter(|process| process.is_target())
    }

    pub fn live_pids(&self) -> impl Iterator<Item = u32> {
        self.live().map(|process| process.pid)
    }

    pub fn live_thread_count(&self) -> usize {
        self.live().map(|process| process.live_threads.len()).sum()
    }

    pub fn awaited(&self) -> Option<u32> {
        self.awaited
    }

    /// Follows `pid` from its `exec`, and opens the modules that it is likely to map.
    pub fn await_command(&mut self, pid: u32, command: &[OsString]) {
        self.awaited = Some(pid);
        libraries::foresee(command, &mut self.modules);
    }

    /// Begins to follow processes that are running, and their children.
    pub fn adopt(&mut self, pids: &[u32]) {
        let pids =
            if self.follow_children { procfs::with_descendants(pids) } else { pids.to_vec() };
        self.adopt_as(&pids, Standing::Target);
    }

    /// The same for just these, parents first. A child stands as its parent does.
    pub fn adopt_as(&mut self, pids: &[u32], standing: Standing) {
        for &pid in pids {
            let is_new = self.current(pid).is_none();
            let parent = procfs::stat(pid).and_then(|stat| self.current(stat.parent));
            let inherited =
                parent.map(|parent| parent.standing).filter(|_| standing == Standing::Target);
            self.adopt_one(pid);
            if let Some(process) = self.current_mut(pid).filter(|_| is_new) {
                process.standing = inherited.unwrap_or(standing);
            }
        }
        for &pid in pids {
            let parent = procfs::stat(pid).and_then(|stat| self.current(stat.parent));
            let is_top =
                parent.map(|own| own.standing) != self.current(pid).map(|own| own.standing);
            self.current_mut(pid).into_iter().for_each(|process| process.is_top = is_top);
        }
    }

    /// Finds out which file serves `malloc` where several offer it.
    pub fn bind_allocators(&mut self) {
        for pid in std::mem::take(&mut self.unbound) {
            let Some(process) = self.current_mut(pid).filter(|p| p.has_rival_providers()) else {
                continue;
            };
            process.bound = process.read_binding();
            let list = if process.bound.is_some() {
                &mut self.changes.remapped
            } else {
                &mut self.unbound
            };
            list.insert(pid);
        }
    }

    /// From now on, each thread has had only its present name.
    pub fn forget_earlier_names(&mut self) {
        self.processes.values_mut().flatten().for_each(|process| process.earlier_names.clear());
    }

    /// From now on, processes that get the targets' name are newcomers too.
    pub fn expect_namesakes(&mut self) {
        self.namesakes = Some(Namesakes::default());
    }

    /// Adopts those that have joined an open selection. True if there were any.
    pub fn adopt_newcomers(&mut self, selector: &Selector) -> bool {
        if let (Selector::Name(name), Some(namesakes)) = (selector, &mut self.namesakes) {
            let mut found = namesakes.search(name);
            found.retain(|pid| self.current(*pid).is_none());
            if !found.is_empty() {
                self.adopt(&found);
            }
        }
        let candidates: FxHashSet<u32> = selector.candidates().into_iter().collect();
        self.refused.retain(|pid| candidates.contains(pid));
        for pid in candidates {
            if self.current(pid).is_none() && !self.refused.contains(&pid) {
                self.adopt_one(pid);
                self.refused.extend(self.current(pid).is_none().then_some(pid));
            }
        }
        !self.changes.adopted.is_empty()
    }

    fn adopt_one(&mut self, pid: u32) {
        if self.current(pid).is_some() || !is_traceable(pid) {
            return;
        }
        self.begin(pid, procfs::thread_name(pid, pid).unwrap_or_default(), sys::now_ns());
        self.reread(pid);
        let parent = procfs::stat(pid).and_then(|stat| self.current(stat.parent));
        let layout = |process: &Process| {
            let program = process.program.as_ref()?.index;
            Some((program, process.binaries().map(|(region, _)| region.start).min()))
        };
        if let (Some(parent), Some(child)) = (parent, self.current(pid))
            && layout(parent) == layout(child)
        {
            let family = parent.family;
            self.current_mut(pid).into_iter().for_each(|child| child.family = family);
        }
        self.changes.adopted.push(pid);
    }

    /// Reads a process's threads and code from `/proc`.
    fn reread(&mut self, pid: u32) {
        let mut tids = procfs::tids(pid);
        if procfs::stat(pid).is_none_or(|stat| stat.is_zombie) {
            tids.retain(|tid| *tid != pid);
        }
        let Some(process) = self.current_mut(pid) else { return };
        let names = tids.iter().filter_map(|tid| Some((*tid, procfs::thread_name(pid, *tid)?)));
        process.thread_names.extend(names);
        process.live_threads = tids.into_iter().collect();
        let Some(tid) = process.live_thread() else { return self.end(pid, sys::now_ns()) };
        let program = procfs::program(tid).unwrap_or_default();
        let (program, (mut mappings, after_files)) =
            (program.to_string_lossy(), procfs::code_of(tid));
        if mappings.iter().all(|mapping| mapping.path != program) {
            self.map_moved_program(pid, tid, &program);
        }
        // The first to be added is taken for the program, as after an `exec`. A copy of a file's code
        // is known by the rest of that file.
        mappings
            .sort_by_key(|m| (m.path != program, m.inode == 0 || m.path.ends_with(" (deleted)")));
        mappings.iter().for_each(|mapping| self.map(pid, tid, mapping, 0));
        for (code, file) in after_files {
            self.map_moved_library(pid, tid, &code, &file);
        }
    }

    /// All its code has been copied elsewhere, and its headers are still in front of that.
    fn map_moved_library(
        &mut self,
        pid: u32,
        tid: u32,
        code: &CodeMapping,
        file: &CodeMapping,
    ) -> Option<()> {
        memory::read::<[u8; 4]>(tid, file.start).filter(|start| start == b"\x7fELF")?;
        let Region { module, bias, .. } =
            Region::new(file, self.modules.of_mapping(pid, tid, file), 0);
        let [start, end] = [code.start, code.end].map(|address| address.wrapping_sub(bias));
        module.binary()?.has_code_in(start..end).then_some(())?;
        self.add_region(pid, Region::copy(code.start..code.end, module, bias, 0))
    }

    /// All its code has been copied elsewhere, so only its entry point tells where it lies.
    fn map_moved_program(&mut self, pid: u32, tid: u32, path: &str) -> Option<()> {
        let (module, entry) = (self.modules.of_program(tid, path).ok()?, procfs::entry_point(tid)?);
        let bias = entry.wrapping_sub(module.binary()?.elf.entry());
        self.add_region(pid, Region::copy(entry..entry + 1, module, bias, 0))
    }

    /// Catches up with the kernel, to a time that has passed.
    pub fn catch_up(&mut self, now_ns: u64) {
        for change in self.feed.until(now_ns) {
            self.apply(change);
        }
        self.caught_up_ns = now_ns;
    }

    /// Makes sure that all which happened before an event is known.
    pub fn catch_up_past(&mut self, event_ns: u64) {
        if event_ns > self.caught_up_ns {
            self.catch_up(sys::now_ns());
        }
    }

    pub fn has_new_code(&self) -> bool {
        self.changes.new_code
    }

    pub fn take_changes(&mut self) -> Changes {
        std::mem::take(&mut self.changes)
    }

    fn apply(&mut self, Change { at_ns, pid, tid, what }: Change) {
        // What `/proc` showed at an adoption already includes older changes.
        let followed = self.current(pid).is_some_and(|process| process.started_ns <= at_ns);
        if let Some(namesakes) = self.namesakes.as_mut().filter(|_| !followed && pid == tid) {
            match what {
                What::Executed { .. } | What::Renamed { .. } => namesakes.note_name(pid),
                What::Exited => namesakes.note_exit(pid),
                What::Lost => namesakes.note_lost_changes(),
                What::Forked { parent_pid, .. } => namesakes.note_fork(pid, parent_pid),
                What::Mapped(_) => {}
            }
        }
        match what {
            What::Lost => {
                self.has_lost_changes = true;
                let pids: Vec<u32> = self.live_pids().collect();
                let (kept, gone): (Vec<u32>, _) =
                    pids.into_iter().partition(|pid| self.is_same(*pid));
                gone.into_iter().for_each(|pid| self.end(pid, at_ns));
                kept.iter().for_each(|pid| self.reread(*pid));
                let is_target = |pid: &u32| self.current(*pid).is_some_and(Process::is_target);
                self.adopt(&kept.into_iter().filter(is_target).collect::<Vec<_>>());
            }
            What::Executed { name } if followed || self.awaited == Some(pid) => {
                let is_command = self.awaited.take_if(|awaited| *awaited == pid).is_some();
                let old = self.current(pid);
                let is_top = is_command || old.is_some_and(|old| old.is_top);
                let has_new_first_thread = old.is_some_and(|old| !old.live_threads.contains(&pid));
                let standing = old.map(|old| old.standing).unwrap_or_default();
                let new = self.begin(pid, name, at_ns);
                new.standing = standing;
                (new.is_top, new.has_new_first_thread) = (is_top, has_new_first_thread);
            }
            // The `exec` of a set-uid program is reported as an exit first.
            What::Executed { .. } if self.has_just_ended(pid, at_ns) && self.is_same(pid) => {
                self.adopt_as(&[pid], self.latest(pid).map(|old| old.standing).unwrap_or_default())
            }
            What::Exited if self.awaited == Some(pid) => self.awaited = None,
            What::Forked { parent_pid, parent_tid } if pid == tid => {
                self.fork(pid, parent_pid, parent_tid, at_ns);
            }
            _ if !followed => {}
            What::Forked { parent_tid, .. } => {
                let Some(process) = self.current_mut(pid) else { return };
                let name = process.thread_names.get(&parent_tid).unwrap_or(&process.name).clone();
                process.thread_names.insert(tid, name);
                process.earlier_names.remove(&tid);
                process.live_threads.insert(tid);
            }
            What::Renamed { name } => {
                let Some(process) = self.current_mut(pid) else { return };
                process.rename(tid, name, at_ns);
                self.changes.renamed.insert(pid);
            }
            What::Mapped(mapping) => self.map(pid, tid, &mapping, at_ns),
            What::Exited => self.exit(pid, tid, at_ns),
            What::Executed { .. } => {}
        }
    }

    /// Whether the process that has this pid now is the last that we knew, and no stranger.
    fn is_same(&self, pid: u32) -> bool {
        let born_ns = procfs::stat(pid).map(|stat| sys::now_ns().saturating_sub(stat.age_ns));
        born_ns
            .zip(self.latest(pid))
            .is_some_and(|(born_ns, known)| born_ns <= known.started_ns + 1_000_000)
    }

    fn has_just_ended(&self, pid: u32, at_ns: u64) -> bool {
        let ended_ns = self.processes.get(&pid).and_then(|images| images.last()?.ended_ns);
        ended_ns.is_some_and(|ended_ns| at_ns.saturating_sub(ended_ns) < 100_000_000)
    }

    fn exit(&mut self, pid: u32, tid: u32, at_ns: u64) {
        let Some(process) = self.current_mut(pid) else { return };
        process.has_lost_threads |= process.live_threads.remove(&tid);
        if process.live_threads.is_empty() {
            self.end(pid, at_ns);
        }
        self.changes.regrouped = true;
    }

    fn fork(&mut self, pid: u32, parent_pid: u32, parent_tid: u32, at_ns: u64) {
        let parent = self.current(parent_pid).filter(|_| self.follow_children);
        let Some(parent) = parent.filter(|_| self.current(pid).is_none()) else { return };
        let name = parent.thread_names.get(&parent_tid).unwrap_or(&parent.name).clone();
        let inherited =
            (parent.family, parent.space.clone(), parent.program.clone(), parent.bound.clone());
        let standing = parent.standing;
        self.unbound.extend(self.unbound.contains(&parent_pid).then_some(pid));
        let child = self.begin(pid, name, at_ns);
        (child.family, child.space, child.program, child.bound) = inherited;
        child.standing = standing;
        self.changes.remapped.insert(pid);
        self.changes.forks += u32::from(standing == Standing::Target);
    }

    fn begin(&mut self, pid: u32, name: String, started_ns: u64) -> &mut Process {
        self.current_mut(pid).into_iter().for_each(|old| old.ended_ns = Some(started_ns));
        let serial = Serial(self.next_serial);
        self.next_serial += 1;
        self.live.insert(pid);
        self.changes.regrouped = true;
        self.processes.entry(pid).or_default().push_mut(Process {
            serial,
            family: serial,
            pid,
            thread_names: [(pid, name.clone())].into_iter().collect(),
            name,
            started_ns,
            ended_ns: None,
            space: Arc::default(),
            program: None,
            live_threads: [pid].into_iter().collect(),
            has_lost_threads: false,
            earlier_names: FxHashMap::default(),
            is_top: false,
            standing: Standing::Target,
            has_new_first_thread: false,
            bound: None,
        })
    }

    fn end(&mut self, pid: u32, at_ns: u64) {
        self.current_mut(pid).into_iter().for_each(|process| process.ended_ns = Some(at_ns));
        self.live.remove(&pid);
        self.changes.ended.push(pid);
        self.changes.regrouped = true;
    }

    fn map(&mut self, pid: u32, tid: u32, mapping: &CodeMapping, at_ns: u64) {
        if matches!(mapping.path.as_str(), "[uprobes]" | "[vsyscall]" | "[stack]") {
            return;
        }
        if self.caught_up_ns != 0 {
            self.modules.forget_if_changed(mapping);
        }
        let copy = self.current(pid).and_then(|process| process.as_copy(mapping, at_ns));
        let own = || Region::new(mapping, self.modules.of_mapping(pid, tid, mapping), at_ns);
        let region = copy.unwrap_or_else(own);
        self.add_region(pid, region);
    }

    fn add_region(&mut self, pid: u32, region: Region) -> Option<()> {
        let process = self.current_mut(pid)?;
        process.program.get_or_insert_with(|| region.module.clone());
        Arc::make_mut(&mut process.space).add(region).then(|| {
            self.changes.remapped.insert(pid);
            self.changes.new_code = true;
            self.unbound.insert(pid);
        })
    }

    fn current_mut(&mut self, pid: u32) -> Option<&mut Process> {
        self.processes.get_mut(&pid)?.last_mut().filter(|process| process.ended_ns.is_none())
    }

    /// Forgets processes that ended long ago, and the names of dead threads if there are many.
    pub fn forget_old(&mut self, now_ns: u64) {
        const DEAD_THREADS_KEPT: usize = 20_000;
        self.processes.retain(|_, images| {
            images.retain(|image| image.ended_ns.is_none_or(|ns| ns + KEPT_AFTER_END_NS > now_ns));
            for Process { thread_names, earlier_names, live_threads, .. } in images.iter_mut() {
                if thread_names.len() > live_threads.len() + DEAD_THREADS_KEPT {
                    thread_names.retain(|tid, _| live_threads.contains(tid));
                    earlier_names.retain(|tid, _| live_threads.contains(tid));
                }
            }
            !images.is_empty()
        });
    }
}
