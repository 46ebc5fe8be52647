//! Keeps the kernel's records of processes, its unwind tables and the probes in step with the targets.

use crate::binary::Consolidate;
use crate::capture::Aspect;
use crate::collect::allocator::{AllocatorProbes, hazards};
use crate::collect::blind_spots::{self, BlindSpot};
use crate::collect::context::Context;
use crate::collect::host;
use crate::observation::Observation;
use crate::probes::Tables;
use crate::process::{ModuleIndex, Process, Space};
use stalltrace_common::events::Stack;
use stalltrace_common::records;
use stalltrace_common::shared::WATCHED;
use stalltrace_common::unwind::End;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

/// By then the kernel programs have seen the last of a process that has ended.
const WATCHED_AFTER_END_NS: u64 = 100_000_000;
const MOST_PIDS: u32 = 1 << 22;
const MOST_MAPPINGS: usize = 1 << records::MAPPING_SEARCH_STEPS;

pub struct Processes {
    pub tables: Tables,
    /// The kernel met code in these that it did not know.
    stale: BTreeSet<u32>,
    /// Some came and went while the tracker's feed had no room to say so.
    pub has_missed_some: bool,
    /// The blind spots of the last layout and provider of `malloc`. Forked children have the same.
    last_spots: (Arc<Space>, Option<ModuleIndex>, Vec<BlindSpot>),
    /// Those that have ended and are still watched, each with the time at which we knew that.
    ended: VecDeque<(u64, u32)>,
    /// Their blind spots are to be found anew.
    reconsidered: BTreeSet<u32>,
}

impl Processes {
    pub fn new(tables: Tables) -> Processes {
        let (stale, last_spots, ended, reconsidered) = Default::default();
        Processes { tables, stale, has_missed_some: false, last_spots, ended, reconsidered }
    }

    /// A file that turns out to have no table is a blind spot of those that map it.
    fn upload_reached(&mut self, cx: &Context) {
        if self.tables.upload_reached() {
            self.last_spots = Default::default();
            self.reconsidered.extend(cx.tracker.live_pids());
        }
    }

    pub fn add_stack(&mut self, stack: &Stack, addresses: &[u64], cx: &mut Context) {
        if stack.end == End::UnknownCode as u32 {
            cx.tracker.catch_up_past(stack.at_ns);
            self.stale.insert(stack.who.pid);
        }
        if let Some(walk) = cx.stacks.read(stack, addresses, &self.tables, &cx.tracker) {
            cx.stacks.announce(stack.id, walk, &cx.tracker.modules, &mut cx.out);
        }
        if stack.end == End::UnknownCode as u32 {
            self.upload_reached(cx);
        }
    }

    /// Acts on all that the tracker has learnt, up to `known_ns`.
    pub fn update(&mut self, known_ns: u64, allocator: &mut AllocatorProbes, cx: &mut Context) {
        cx.tracker.bind_allocators();
        self.upload_reached(cx);
        let (changes, is_recording) = (cx.tracker.take_changes(), cx.maps.control.is_recording());
        self.forget(&changes.ended, known_ns, cx);
        let (stale, mut spots) = (std::mem::take(&mut self.stale), Vec::new());
        for process in changes.remapped.union(&stale).filter_map(|pid| cx.tracker.current(*pid)) {
            let is_adopted = changes.adopted.contains(&process.pid);
            let is_prepared = self.tables.has_published(process);
            spots.extend(self.publish(process, known_ns, cx).map(|spot| (process, spot)));
            // A forked child is under its parent's quota.
            if is_adopted || process.family == process.serial {
                host::watch_throttling(process.pid, cx);
            }
            if is_adopted && process.is_target() {
                allocator.withdraw(hazards::under_debugger(process), &cx.probes, &mut cx.out);
            }
            for region in process.space.regions().iter().filter(|_| !is_prepared) {
                let is_new = process.is_target() && allocator.add(&region.module, &mut cx.probes);
                if is_new && is_recording {
                    cx.out.push(Observation::MissedCalls);
                    cx.out.warn(format!(
                        "{} was probed only once it had been loaded, so its first calls are missing",
                        region.module.path
                    ));
                }
            }
        }
        // Processes that have ended already have their names and allocators too.
        let remapped = changes.remapped.iter().flat_map(|pid| cx.tracker.images(*pid));
        let renamed = changes.renamed.iter().filter_map(|pid| cx.tracker.latest(*pid));
        cx.out.refresh(&remapped.clone().chain(renamed).collect::<Vec<_>>());
        let reconsidered = std::mem::take(&mut self.reconsidered).into_iter();
        for process in remapped.chain(reconsidered.filter_map(|pid| cx.tracker.current(pid))) {
            let counts_calls = cx.options.kinds.alloc && process.is_target();
            let own = self.blind_spots(process, cx).iter().filter(|(aspect, _)| {
                counts_calls
                    || !matches!(aspect, Aspect::Allocations | Aspect::RuntimeHeap | Aspect::Other)
            });
            spots.extend(own.map(|spot| (process, spot.clone())));
        }
        for (process, (aspect, why)) in spots {
            let process = Some(cx.out.process(process));
            cx.out.push(Observation::Blind { process, aspect, why });
        }
        allocator.regroup(&changes, is_recording, cx);
    }

    /// Reports the code and the processes that could not be followed.
    pub fn report_failures(&self, cx: &mut Context) {
        for why in cx.probes.uprobes.iter_mut().flat_map(|uprobes| uprobes.failures.drain(..)) {
            cx.out.blind(Aspect::Allocations, why);
        }
        if self.has_missed_some {
            let why = "processes started or mapped code faster than we could follow, so the work \
                       of some is missing";
            cx.out.blind(Aspect::Process, why);
        }
    }

    pub fn report_warnings(&mut self, cx: &mut Context) {
        let of_probes = cx.probes.uprobes.iter_mut().flat_map(|own| own.warnings.drain(..));
        let of_code = self.tables.warnings.drain(..).chain(cx.tracker.modules.warnings.drain(..));
        of_probes.chain(of_code).for_each(|warning| cx.out.warn(warning));
    }

    /// Gives the kernel its record of a process. Says what is lost if there is no room.
    fn publish(&mut self, process: &Process, known_ns: u64, cx: &Context) -> Option<BlindSpot> {
        let old = cx.maps.processes.get(&process.pid);
        // If it has run `exec` again since, this layout is no longer its own.
        old.is_none_or(|old| old.born_ns <= known_ns).then_some(())?;
        let lacks = |what: &str| format!("no room for {what}. Trace fewer processes");
        // Without its code it is still counted, and its stacks are marked.
        let with_image = self.tables.record(process);
        let sessions = cx.servers.sessions(process).map(|(of, bias)| of.layout(bias));
        let consolidate = process.allocator().map(|allocator| &allocator.consolidate);
        let file = process.allocator_file().filter(|_| cx.options.budget.is_some());
        let gates = process.allocator().zip(file).map(|(own, (_, file))| own.size_gates(file));
        let gate = |index: usize| Some(gates?[index].as_ref()?.record());
        let record = records::Process {
            born_ns: old.map_or(0, |old| old.born_ns).max(process.started_ns),
            wait_events: cx.servers.wait_events(process).unwrap_or_default(),
            sessions: sessions.unwrap_or_default(),
            fastbins: matches!(consolidate, Some(Consolidate::Found { .. })).into(),
            is_followed: (!process.is_target()).into(),
            size_gates: [0, 1].map(|index| gate(index).unwrap_or_default()),
            image: with_image.or(old).unwrap_or_default().image,
        };
        if old == Some(record) {
            cx.maps.watch(process.pid, &record);
        } else if cx.maps.trace(process.pid, record).is_err() {
            return Some((Aspect::Process, lacks("more processes, so some are not traced")));
        }
        let what = "all the mappings of code, so some stacks are incomplete";
        let fits = with_image.is_some() && process.space.regions().len() <= MOST_MAPPINGS;
        (!fits).then(|| (Aspect::Stacks, lacks(what)))
    }

    fn blind_spots(&mut self, process: &Process, cx: &Context) -> &[BlindSpot] {
        let provider = process.malloc_provider().map(|module| module.index);
        if !Arc::ptr_eq(&self.last_spots.0, &process.space) || self.last_spots.1 != provider {
            let spots = blind_spots::of_process(process, &cx.servers);
            self.last_spots = (process.space.clone(), provider, spots);
        }
        &self.last_spots.2
    }

    /// Otherwise the strangers that get these pids would pass for targets.
    fn forget(&mut self, ended: &[u32], known_ns: u64, Context { tracker, maps, .. }: &Context) {
        for pid in ended.iter().filter(|pid| tracker.current(**pid).is_none()) {
            // A newer process with this pid may be one that we have yet to hear of.
            if maps.processes.get(pid).is_some_and(|record| record.born_ns <= known_ns) {
                maps.processes.remove(pid);
            }
            self.ended.push_back((known_ns, *pid));
        }
        let is_over = |(ended_ns, _): &mut (u64, u32)| *ended_ns + WATCHED_AFTER_END_NS <= known_ns;
        while let Some((_, pid)) = self.ended.pop_front_if(is_over) {
            let mut sharers = (pid % WATCHED as u32..MOST_PIDS).step_by(WATCHED);
            if sharers.all(|pid| tracker.current(pid).is_none())
                && maps.processes.get(&pid).is_none()
            {
                maps.unwatch(pid);
            }
        }
    }
}
