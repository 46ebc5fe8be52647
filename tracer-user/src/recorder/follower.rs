//! Keeps the kernel's tables and the probes in step with the targets.

use super::Options;
use super::collector::Collector;
use super::scope::Scoper;
use super::setup::Probes;
use crate::probes::{Knob, Order, Tables, Wanted, timed_functions};
use crate::target::{Module, Process, Tracker, cgroup};
use stalltrace_common::control::Lane;
use stalltrace_common::records;
use std::collections::BTreeSet;

pub struct Follower {
    pub tables: Tables,
    wanted: Wanted,
    scoper: Scoper,
    /// The lanes that have a probe somewhere.
    pub probed: BTreeSet<Lane>,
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
            uprobes.add(&mut probes.programs, module, self.wanted, probes.driver.warden_pid());
        self.probed.extend(added.iter().map(|probe| probe.lane));
        let allocates = added.iter().any(|probe| probe.lane.allocates());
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
        collector: &mut Collector,
    ) {
        let (changes, maps) = (tracker.take_changes(), probes.programs.maps.clone());
        let recording = maps.knobs.get(Knob::RECORDING) != 0;
        for pid in changes.ended.iter().filter(|pid| tracker.current(**pid).is_none()) {
            // A newer process with this pid may be one that we have yet to hear of.
            if maps.processes.get(pid).is_some_and(|record| record.born_ns <= known_ns) {
                maps.processes.remove(pid);
            }
        }
        let stale = std::mem::take(&mut collector.stale_processes);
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
                let record = records::Process { born_ns, ..record };
                if old != Some(record) && maps.trace(process.pid, record).is_err() {
                    collector.warn("too many processes: some are not traced".to_owned());
                }
            }
            // A forked child is under its parent's quota.
            if (adopted || process.family == process.serial)
                && probes.programs.can_see_throttling
                && maps.knobs.get(Knob::WATCH_THROTTLING) == 0
            {
                maps.knobs.set(Knob::WATCH_THROTTLING, cgroup::may_be_throttled(process.pid));
            }
            if adopted {
                collector.warn_all(unprobed_text(process));
            }
            for region in process.space.regions().iter().filter(|_| !is_prepared) {
                if self.prepare(&region.module, probes) && recording {
                    collector.allocator.note_missed_calls();
                    collector.warn(format!(
                        "{} was probed only once it had been loaded, so its first calls are missing",
                        region.module.path
                    ));
                }
            }
        }
        // Processes that have ended already have their names and allocators too.
        for process in changes.remapped.iter().flat_map(|pid| tracker.images(*pid)) {
            collector.roster.refresh(process, process.pid);
        }
        for (pid, tid) in changes.renamed {
            tracker
                .latest(pid)
                .into_iter()
                .for_each(|process| collector.roster.refresh(process, tid));
        }
        let lost_bearer = changes.regrouped && self.scoper.has_lost_bearer(tracker);
        if lost_bearer || (changes.forks > 0 && !self.scoper.host_wide) {
            collector.allocator.note_missed_calls();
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
