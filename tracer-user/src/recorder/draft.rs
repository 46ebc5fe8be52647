//! Puts a capture together, but for the names of its frames.

use super::allocator::{MOST_LIVE_BLOCKS, PATHS, Tally};
use super::ledger::Ledger;
use super::session::Session;
use super::setup::{CPU_CLOCK, PAGE_FAULTS, SCHEDULER, UPROBES};
use super::stacks::{Location, MOST_STACKS};
use super::waits::{OpenWait, Spell, Summary, Waiter};
use crate::binary::Consolidate;
use crate::capture::{
    Capture, Cause, Overhead, SlowPath, SlowPathId, SlowPathStatus, Span, Table, Tables,
    TriggerCount,
};
use crate::sys;
use crate::target::{Module, procfs};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::control::Lane;
use stalltrace_common::records::Thread;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

pub struct Draft {
    /// Its stacks hold the numbers of locations in place of frames.
    pub capture: Capture,
    pub new_locations: Vec<Location>,
    pub modules: Vec<Arc<Module>>,
}

impl Session {
    pub(super) fn draft(&mut self, known_locations: usize) -> Result<Draft> {
        if self.end_ns.is_none() {
            self.catch_sleepers()?;
            self.read_events();
        }
        // Read after the events, so that no wait is both among them and still open.
        let (waiting, end_ns) = (self.waiting_threads()?, self.end_ns.unwrap_or_else(sys::now_ns));
        let duration_ns = self.collector.since_start(end_ns).max(1);
        let mut timeline = self.collector.timeline.spans.clone();
        let waits = self.waits(&waiting, end_ns, timeline.as_mut());
        timeline
            .iter_mut()
            .for_each(|spans| spans.sort_by_key(|span| (span.start_ns, span.thread)));
        let (locks, deadlocks) = (waits.locks.clone(), waits.deadlocks.clone());
        let tally = self.collector.allocator.tally(self.collector.costs.between_windows);
        let sizes = tally.sizes();
        let (tables, slice_ns) = self.tables(tally, waits, duration_ns);
        let unix_ns =
            SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let capture = Capture {
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            started_unix_ns: unix_ns.saturating_sub(self.collector.since_start(sys::now_ns())),
            duration_ns,
            slice_ns,
            partial: self.end_ns.is_none(),
            overhead: Overhead {
                budget: self.options.budget,
                estimated: (self.collector.costs.overhead_ns / duration_ns as f64).min(1.0),
            },
            processes: self.collector.roster.processes.clone(),
            threads: self.collector.roster.threads.clone(),
            stacks: self.collector.stacks.unnamed(),
            sizes,
            slow_paths: tables
                .slow_paths
                .as_ref()
                .map(|table| self.slow_paths(table))
                .unwrap_or_default(),
            warnings: self.warnings(),
            tables,
            locks,
            deadlocks,
            timeline,
            ..Capture::default()
        };
        let new_locations = self.collector.stacks.locations_after(known_locations);
        Ok(Draft { capture, new_locations, modules: self.tracker.modules.all().to_vec() })
    }

    fn waits(&mut self, waiting: &[Thread], end_ns: u64, spans: Option<&mut Vec<Span>>) -> Summary {
        let (start_ns, collector) = (self.collector.start_ns, &mut self.collector);
        let taken: Vec<_> = waiting
            .iter()
            .map(|t| collector.wait_stack(t.who, t.since_ns, t.class, t.stack))
            .collect();
        let mut waiters = Vec::new();
        for (thread, taken) in
            waiting.iter().zip(taken).filter(|(thread, _)| thread.since_ns < end_ns)
        {
            let blocked = thread.woken_ns < thread.since_ns
                && !thread.class.has(stalltrace_common::records::WaitClass::PREEMPTED);
            let woken_ns =
                if blocked { end_ns } else { thread.woken_ns.clamp(thread.since_ns, end_ns) };
            // A thread that slept before the attach was found a moment after the start.
            let since_ns = if thread.last_switch_ns == 0 && thread.since_ns - start_ns < 100_000_000
            {
                start_ns
            } else {
                thread.since_ns
            };
            let [since_ns, woken_ns, running_ns] =
                [since_ns, woken_ns, end_ns].map(|ns| ns.saturating_sub(start_ns));
            let waiter = Waiter::new(
                thread.who,
                taken,
                &self.tracker,
                &mut collector.roster,
                &collector.stacks,
            );
            waiters.extend(
                waiter.map(|waiter| {
                    (waiter, Spell { since_ns, woken_ns, running_ns, throttled_ns: 0 })
                }),
            );
        }
        let known = RefCell::new((&mut collector.roster, FxHashMap::default()));
        let thread_by_own_id = |waiter: &Waiter, own_id: u32| {
            let (roster, by_process) = &mut *known.borrow_mut();
            let tids: &FxHashMap<u32, u32> =
                by_process.entry(waiter.process.serial).or_insert_with(|| {
                    waiter
                        .process
                        .live_threads
                        .iter()
                        .map(|tid| (procfs::own_id(*tid), *tid))
                        .collect()
                });
            Some(roster.thread(waiter.process, *tids.get(&own_id)?))
        };
        let open = waiters.into_iter().map(|(waiter, spell)| OpenWait {
            waiter,
            spell,
            start_ns,
            thread_by_own_id: &thread_by_own_id,
        });
        collector.waits.clone().summarize(&open.collect::<Vec<_>>(), spans)
    }

    fn tables(&self, tally: Tally, waits: Summary, duration_ns: u64) -> (Tables, u64) {
        let (kinds, allocator) = (self.options.kinds, &self.collector.allocator);
        let (alloc, wait) = (kinds.alloc, kinds.wait);
        let paired = alloc && self.options.lifetimes;
        // Samples inside windows are left out, and the others stand for them.
        let outside_ns =
            duration_ns.saturating_sub(self.collector.costs.armed_ns).max(duration_ns / 2);
        let mut cpu = self.collector.cpu.map(|key, weight| {
            Some((key, weight.times(duration_ns as f64 / outside_ns.max(1) as f64)))
        });
        cpu.estimated = true;
        // In the order of `Tables::slots_mut`.
        let ledgers: [(Option<Ledger>, &str); 11] = [
            (alloc.then_some(tally.allocations), UPROBES),
            (alloc.then_some(tally.frees), UPROBES),
            (paired.then_some(tally.temporary), UPROBES),
            (
                (paired && allocator.lifetimes.keep_live).then(|| allocator.lifetimes.live()),
                UPROBES,
            ),
            (alloc.then(|| allocator.slow_paths.ledger.clone()), UPROBES),
            (alloc.then(|| self.collector.page_faults.clone()), PAGE_FAULTS),
            (wait.then_some(waits.off_cpu), SCHEDULER),
            (wait.then_some(waits.holders), SCHEDULER),
            (wait.then_some(waits.wakers), SCHEDULER),
            (wait.then_some(waits.run_queue), SCHEDULER),
            (kinds.cpu.then_some(cpu), CPU_CLOCK),
        ];
        let mut slice_ns =
            ledgers.iter().flat_map(|(ledger, _)| ledger).map(Ledger::slice_ns).max().unwrap_or(1);
        while duration_ns / slice_ns >= super::ledger::MOST_SLICES {
            slice_ns *= 2;
        }
        let mut tables = Tables::default();
        for (slot, (ledger, source)) in tables.slots_mut().zip(ledgers) {
            *slot = ledger.map(|ledger| Table {
                empty_because: self.why_empty(source),
                ..ledger.into_table(slice_ns)
            });
            let last_slice = ((duration_ns - 1) / slice_ns) as u32;
            slot.iter_mut()
                .flat_map(|table| &mut table.samples)
                .for_each(|s| s.slice = s.slice.min(last_slice));
        }
        (tables, slice_ns)
    }

    fn why_empty(&self, source: &str) -> Option<String> {
        let failure =
            self.probes.abilities.iter().find(|ability| ability.name == source)?.failure.clone();
        let unknown = source == UPROBES && self.has_no_allocator();
        failure.or(unknown.then(|| "no known allocator was found in the target".to_owned()))
    }

    fn has_no_allocator(&self) -> bool {
        self.collector.roster.processes.iter().all(|process| process.allocator.is_none())
    }

    /// How `malloc_consolidate` stands in the allocators that the targets use.
    fn consolidate_status(&self) -> (SlowPathStatus, Option<String>) {
        let used: FxHashSet<_> =
            self.collector.roster.processes.iter().filter_map(|p| p.allocator.as_ref()).collect();
        let all =
            self.tracker.modules.all().iter().filter_map(|module| module.binary()?.allocator());
        let statuses =
            all.filter(|allocator| used.contains(&allocator.name)).map(|a| match &a.consolidate {
                Consolidate::Found { .. } if self.follower.probed.contains(&Lane::Consolidate) => {
                    (0, SlowPathStatus::Traced, None)
                }
                Consolidate::Found { .. } => {
                    (1, SlowPathStatus::NotFound, Some("it could not be probed".to_owned()))
                }
                Consolidate::NotFound(why) => (2, SlowPathStatus::NotFound, Some(why.clone())),
                Consolidate::NotApplicable(why) => {
                    (3, SlowPathStatus::NotApplicable, Some(why.clone()))
                }
            });
        let none = (SlowPathStatus::NotApplicable, Some("no known allocator was found".to_owned()));
        statuses.min_by_key(|(rank, ..)| *rank).map_or(none, |(_, status, why)| (status, why))
    }

    fn slow_paths(&self, table: &Table) -> Vec<SlowPath> {
        let (collector, modules) = (&self.collector, &self.tracker.modules);
        let consolidate = self.consolidate_status();
        let mut paths = collector.allocator.slow_paths.list(|lane| match lane {
            Lane::Consolidate => consolidate.clone(),
            Lane::Trim if consolidate.0 == SlowPathStatus::NotApplicable && !self.uses_glibc() => {
                (SlowPathStatus::NotApplicable, None)
            }
            _ if self.follower.probed.contains(&lane) => (SlowPathStatus::Traced, None),
            _ => (SlowPathStatus::NotFound, None),
        });
        let id = PATHS.iter().position(|(lane, _)| *lane == Lane::Consolidate).unwrap_or(0);
        let (mut triggers, mut processes) = (BTreeMap::new(), FxHashSet::default());
        for sample in table
            .samples
            .iter()
            .filter(|sample| sample.cause == Cause::SlowPath(SlowPathId(id as u32)))
        {
            let trigger = collector.stacks.trigger(sample.stack, modules);
            let sum =
                triggers.entry(trigger).or_insert(TriggerCount { trigger, calls: 0, total_ns: 0 });
            (sum.calls, sum.total_ns) = (sum.calls + sample.count, sum.total_ns + sample.value);
            processes.insert(collector.roster.process_of(sample.thread));
        }
        let path = &mut paths[id];
        if !processes.is_empty() {
            let consolidates = |thread| processes.contains(&collector.roster.process_of(thread));
            (path.freed_by, path.note) =
                collector.allocator.fastbins.freed_by(path.max_ns, consolidates);
            path.triggers = triggers.into_values().collect();
            path.triggers.sort_by_key(|count| std::cmp::Reverse((count.total_ns, count.calls)));
        }
        paths
    }

    fn uses_glibc(&self) -> bool {
        self.collector
            .roster
            .processes
            .iter()
            .flat_map(|p| &p.allocator)
            .any(|name| name.starts_with("glibc"))
    }

    fn warnings(&mut self) -> Vec<String> {
        let Session { collector, probes, follower, tracker, .. } = self;
        collector.warn_all(probes.events.warnings());
        collector
            .warn_all(probes.uprobes.iter_mut().flat_map(|uprobes| uprobes.warnings.drain(..)));
        collector
            .warn_all(follower.tables.warnings.drain(..).chain(tracker.modules.warnings.drain(..)));
        let (collector, costs) = (&self.collector, self.collector.maps.costs());
        let dropped: u64 = costs.iter().map(|cpu| cpu.dropped_events).sum();
        let shortest_ns = collector.timeline.dropped_up_to_ns;
        let losses = [
            (self.options.kinds.alloc && self.has_no_allocator(), "no known allocator was found (Go and other runtimes have their own), so allocations are not recorded".to_owned()),
            (dropped > 0, format!("{dropped} events were lost because the tracer fell behind; sums of calls and waits are not affected")),
            (costs.iter().any(|cpu| cpu.dropped_threads > 0), format!("more than {} threads: the rest were not traced", collector.maps.capacity.threads)),
            (collector.stacks.is_full(), format!("the limit of {MOST_STACKS} distinct stacks was reached: later ones keep their weight as lost")),
            (collector.roster.merged_some, "there were too many processes or threads to list: later ones are merged under the id 0".to_owned()),
            (collector.allocator.lifetimes.overflowed, format!("more than {MOST_LIVE_BLOCKS} blocks were live: live-bytes is a lower bound")),
            (shortest_ns.is_some(), format!("the timeline was full, and left out events of up to {} ns", shortest_ns.unwrap_or(0))),
        ];
        let losses =
            losses.into_iter().filter_map(|(happened, warning)| happened.then_some(warning));
        collector.warnings.iter().cloned().chain(losses).collect()
    }
}
