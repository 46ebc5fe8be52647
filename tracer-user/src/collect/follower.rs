//! Keeps the kernel's tables and the probes in step with the targets.

use super::Options;
use super::scope::Scoper;
use super::setup::Probes;
use super::translate::Translator;
use crate::observation::Observation;
use crate::probes::{Order, Tables, Wanted, timed_functions};
use crate::target::{Module, Process, Tracker, cgroup};
use stalltrace_common::control::Probe;
use stalltrace_common::records;
use std::collections::BTreeSet;

pub struct Follower {
    pub tables: Tables,
    wanted: Wanted,
    scoper: Scoper,
    /// The probes that have a site somewhere.
    pub probed: BTreeSet<Probe>,
}

impl Follower {
    pub fn new(options: &Options, tables: Tables, scoper: Scoper) -> Follower {
        let exact = options.budget.is_none();
        Follower {
            tables,
            wanted: Wanted { returns: options.lifetimes, echoes: !exact },
            scoper,
            probed: BTreeSet::new(),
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
        }
        let stale = std::mem::take(&mut translator.stale_processes);
        for process in changes.remapped.union(&stale).filter_map(|pid| tracker.current(*pid)) {
            let adopted = changes.adopted.contains(&process.pid);
            let is_prepared = self.tables.has_published(process);
            let old = maps.processes.get(&process.pid);
            let born_ns = old.map(|record| record.born_ns);
            // If it has run `exec` again since, this layout is no longer its own.
            if born_ns.is_none_or(|born_ns| born_ns <= known_ns)
                && let Some(record) = self.tables.record(process)
            {
                let born_ns = born_ns.unwrap_or(0).max(process.started_ns);
                let wait_events = translator.servers.wait_events(process).unwrap_or_default();
                let sessions = translator.servers.sessions(process);
                let sessions = sessions.map(|(of, bias)| of.layout(bias)).unwrap_or_default();
                let record = records::Process { born_ns, wait_events, sessions, ..record };
                if old != Some(record) && maps.trace(process.pid, record).is_err() {
                    translator.warn("too many processes: some are not traced");
                }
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
                translator.out.extend(unprobed_text(process).into_iter().map(Observation::Warning));
            }
            if adopted || process.family == process.serial {
                let note = translator.servers.note_on_sessions(process);
                translator.out.extend(note.map(Observation::Warning));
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
        let remapped = changes.remapped.iter().flat_map(|pid| tracker.images(*pid));
        let renamed =
            changes.renamed.iter().filter_map(|(pid, tid)| Some((tracker.latest(*pid)?, *tid)));
        let changed: Vec<_> =
            remapped.map(|process| (process, process.pid)).chain(renamed).collect();
        translator.threads.refresh(&changed, &mut translator.servers, &mut translator.out);

        let lost_host_thread = changes.regrouped && self.scoper.has_lost_host_thread(tracker);
        if lost_host_thread || (changes.forks > 0 && !self.scoper.host_wide) {
            translator.out.push(Observation::MissedCalls);
        }
        self.scoper.note_forks(changes.forks);
        if changes.regrouped || !recording {
            self.rescope(tracker, probes);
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

/// Warnings for code that was copied to huge or anonymous pages, where uprobes cannot reach.
pub fn unprobed_text(process: &Process) -> Vec<String> {
    let mut warnings = Vec::new();
    for (region, binary) in process.binaries() {
        let entries = binary.allocator().into_iter().flat_map(|allocator| &allocator.entries);
        let timed = timed_functions(binary).into_iter().map(|(_, function)| &function.entry);
        let moved = entries.map(|entry| &entry.site).chain(timed).any(|site| {
            let holder = process.space.region(site.address.0.wrapping_add(region.bias));
            holder.is_none_or(|holder| holder.module.index != region.module.index)
        });
        if moved {
            warnings.push(format!(
                "part of {} was moved to anonymous or huge pages, where its calls cannot be probed",
                region.module.path
            ));
        }
    }
    if process.program.as_ref().is_some_and(|program| program.binary().is_none()) {
        warnings.push(format!(
            "the code of {} is not mapped from a file that we can read, as when it is moved to huge \
             pages: it cannot be probed or named",
            process.name
        ));
    }
    warnings
}
