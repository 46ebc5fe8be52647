//! Keeps the kernel's tables and the probes in step with the targets.

use super::scope::Scoper;
use super::servers::Servers;
use super::setup::Probes;
use super::sight::{self, Spot};
use super::translate::Translator;
use super::{Options, hazards};
use crate::binary::Consolidate;
use crate::capture::Aspect;
use crate::observation::Observation;
use crate::probes::{Maps, Order, Tables, Wanted};
use crate::process::{Module, ModuleIndex, Process, Space, Tracker, cgroup};
use stalltrace_common::control::Probe;
use stalltrace_common::records;
use stalltrace_common::shared::WATCHED;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

/// By then the kernel programs have seen the last of a process that has ended.
const WATCHED_AFTER_END_NS: u64 = 100_000_000;
const MOST_PIDS: u32 = 1 << 22;
const MOST_MAPPINGS: usize = 1 << records::MAPPING_SEARCH_STEPS;

pub struct Follower {
    pub tables: Tables,
    wanted: Wanted,
    scoper: Scoper,
    /// The probes that have a site somewhere.
    pub probed: BTreeSet<Probe>,
    /// No probe is armed any more.
    pub is_withdrawn: bool,
    counts_allocations: bool,
    /// The last layout that was looked over, with its process's provider of `malloc`, and what cannot
    /// be seen in it. Forked children come with the same.
    looked_over: (Arc<Space>, Option<ModuleIndex>, Vec<Spot>),
    /// Those that have ended and are still watched, each with the time at which we knew that.
    ended: VecDeque<(u64, u32)>,
}

impl Follower {
    pub fn new(options: &Options, tables: Tables, scoper: Scoper) -> Follower {
        let exact = options.budget.is_none();
        Follower {
            tables,
            wanted: Wanted { returns: options.lifetimes, trap_timers: !exact },
            scoper,
            probed: BTreeSet::new(),
            is_withdrawn: false,
            counts_allocations: options.kinds.alloc,
            looked_over: Default::default(),
            ended: VecDeque::new(),
        }
    }

    /// Readies a module's table and probes. True if it has probes that are new.
    pub fn prepare(&mut self, module: &Module, probes: &mut Probes) -> bool {
        self.tables.upload(module);
        let Some(uprobes) = &mut probes.uprobes else { return false };
        let added =
            uprobes.add(&mut probes.programs, module, self.wanted, probes.driver.watchdog_pid());
        self.probed.extend(added.iter().map(|defined| defined.probe));
        let allocates = added.iter().any(|defined| defined.probe.allocates());
        if !added.is_empty() {
            probes.driver.order(Order::Add(added));
        }
        allocates
    }

    /// Has each allocation reported with its result, and each release with its block, or no longer.
    pub fn set_pairing(&mut self, pair: bool, tracker: &Tracker, probes: &mut Probes) {
        let Some(uprobes) = &mut probes.uprobes else { return };
        for module in tracker.modules.all().iter().filter(|_| pair) {
            let watchdog = probes.driver.watchdog_pid();
            probes.driver.order(Order::Add(uprobes.add_returns(
                &mut probes.programs,
                module,
                watchdog,
            )));
        }
        probes.driver.order(Order::SeekBlocks(pair));
        probes.driver.settle();
        probes.programs.maps.control.set_report_calls(pair);
    }

    /// Acts on all that the tracker has learnt, up to `known_ns`.
    pub fn follow(
        &mut self,
        tracker: &mut Tracker,
        known_ns: u64,
        probes: &mut Probes,
        translator: &mut Translator,
    ) {
        let (changes, maps) = (tracker.take_changes(), probes.programs.maps.clone());
        let recording = maps.control.is_recording();
        for pid in changes.ended.iter().filter(|pid| tracker.current(**pid).is_none()) {
            // A newer process with this pid may be one that we have yet to hear of.
            if maps.processes.get(pid).is_some_and(|record| record.born_ns <= known_ns) {
                maps.processes.remove(pid);
            }
            self.ended.push_back((known_ns, *pid));
        }
        self.unwatch_ended(tracker, known_ns, &maps);
        let mut missed = Vec::new();
        let stale = std::mem::take(&mut translator.stale_processes);
        for process in changes.remapped.union(&stale).filter_map(|pid| tracker.current(*pid)) {
            let adopted = changes.adopted.contains(&process.pid);
            let is_prepared = self.tables.has_published(process);
            let old = maps.processes.get(&process.pid);
            let born_ns = old.map(|record| record.born_ns);
            // If it has run `exec` again since, this layout is no longer its own.
            if born_ns.is_none_or(|born_ns| born_ns <= known_ns) {
                let failure = self.publish(process, old, &maps, &mut translator.servers).err();
                missed.extend(failure.map(|spot| (process, spot)));
            }
            // A forked child is under its parent's quota.
            if (adopted || process.family == process.serial)
                && probes.programs.can_see_throttling
                && !maps.control.watches_throttling()
                && cgroup::may_be_throttled(process.pid)
            {
                maps.control.watch_throttling();
            }
            if adopted {
                self.withdraw(hazards::under_debugger(process), probes, translator);
            }
            for region in process.space.regions().iter().filter(|_| !is_prepared) {
                if self.prepare(&region.module, probes) && recording {
                    translator.out.push(Observation::MissedCalls);
                    translator.warn(format!(
                        "{} was probed only once it had been loaded, so its first calls are missing",
                        region.module.path
                    ));
                }
            }
        }
        // Processes that have ended already have their names and allocators too.
        let remapped: Vec<_> =
            changes.remapped.iter().flat_map(|pid| tracker.images(*pid)).collect();
        let renamed = changes.renamed.iter().filter_map(|pid| tracker.latest(*pid));
        let changed: Vec<_> = remapped.iter().copied().chain(renamed).collect();
        translator.threads.refresh(&changed, &mut translator.servers, &mut translator.out);
        for process in remapped {
            let spots = self.look_over(process, &mut translator.servers);
            missed.extend(spots.iter().map(|spot| (process, spot.clone())));
        }
        for (process, (aspect, why)) in missed {
            let process = Some(translator.process(process));
            translator.out.push(Observation::Blind { process, aspect, why });
        }
        let lost_host_thread = changes.regrouped && self.scoper.has_lost_host_thread(tracker);
        if lost_host_thread || (changes.forks > 0 && !self.scoper.host_wide) {
            translator.out.push(Observation::MissedCalls);
        }
        self.scoper.note_forks(changes.forks);
        if changes.regrouped || !recording {
            self.rescope(tracker, probes);
        }
    }

    /// Gives the kernel its record of a process.
    fn publish(
        &mut self,
        process: &Process,
        old: Option<records::Process>,
        maps: &Maps,
        servers: &mut Servers,
    ) -> Result<(), Spot> {
        let lacks = |what: &str| format!("no room for {what}. Trace fewer processes");
        // Without its code it is still counted, and its stacks are marked.
        let with_image = self.tables.record(process);
        let sessions = servers.sessions(process).map(|(of, bias)| of.layout(bias));
        let consolidate = process.allocator().map(|allocator| &allocator.consolidate);
        let record = records::Process {
            born_ns: old.map_or(0, |old| old.born_ns).max(process.started_ns),
            wait_events: servers.wait_events(process).unwrap_or_default(),
            sessions: sessions.unwrap_or_default(),
            fastbins: matches!(consolidate, Some(Consolidate::Found { .. })).into(),
            image: with_image.or(old).unwrap_or_default().image,
        };
        if old == Some(record) {
            maps.watch(process.pid, &record);
        } else if maps.trace(process.pid, record).is_err() {
            return Err((Aspect::Process, lacks("more processes, so some are not traced")));
        }
        match with_image.is_some() && process.space.regions().len() <= MOST_MAPPINGS {
            true => Ok(()),
            false => Err((
                Aspect::Stacks,
                lacks("all the mappings of code, so some stacks are incomplete"),
            )),
        }
    }

    fn look_over(&mut self, process: &Process, servers: &mut Servers) -> &[Spot] {
        let provider = process.malloc_provider().map(|module| module.index);
        if !Arc::ptr_eq(&self.looked_over.0, &process.space) || self.looked_over.1 != provider {
            let mut spots = sight::of_process(process, servers);
            spots.retain(|(aspect, _)| {
                self.counts_allocations
                    || !matches!(aspect, Aspect::Allocations | Aspect::RuntimeHeap | Aspect::Other)
            });
            self.looked_over = (process.space.clone(), provider, spots);
        }
        &self.looked_over.2
    }

    /// Otherwise the strangers that get those pids would pass for targets where no record is looked up.
    fn unwatch_ended(&mut self, tracker: &Tracker, now_ns: u64, maps: &Maps) {
        while let Some((_, pid)) =
            self.ended.pop_front_if(|(ns, _)| *ns + WATCHED_AFTER_END_NS <= now_ns)
        {
            let mut sharers = (pid % WATCHED as u32..MOST_PIDS).step_by(WATCHED);
            if sharers.all(|pid| tracker.current(pid).is_none())
                && maps.processes.get(&pid).is_none()
            {
                maps.unwatch(pid);
            }
        }
    }

    /// Disarms all probes for good, if there is a reason.
    pub fn withdraw(&mut self, why: Option<String>, probes: &Probes, translator: &mut Translator) {
        if let Some(why) = why.filter(|_| !self.is_withdrawn && probes.uprobes.is_some()) {
            self.is_withdrawn = true;
            probes.driver.order(Order::Withdraw);
            translator.miss(Aspect::Allocations, why);
        }
    }

    /// Moves the probes off threads that they have slowed in the last `elapsed_ns`.
    pub fn review_scope(&mut self, tracker: &Tracker, probes: &Probes, elapsed_ns: u64) {
        self.scoper.review(tracker, &probes.programs.maps, elapsed_ns);
        self.rescope(tracker, probes);
    }

    fn rescope(&mut self, tracker: &Tracker, probes: &Probes) {
        if let Some(scope) = self.scoper.rescope(tracker) {
            probes.driver.order(Order::Scope(scope));
        }
    }
}
