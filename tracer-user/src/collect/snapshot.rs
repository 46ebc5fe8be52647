//! What a capture needs to know of the moment at which it is made, and the end of a recording.

use super::sleepers::CROWD_AGE_NS;
use super::{Collector, Sink};
use crate::binary::Consolidate;
use crate::capture::{Aspect, SlowPathStatus};
use crate::observation::{Observation, Snapshot};
use crate::programs::CLibrary;
use crate::sys;
use anyhow::Result;
use stalltrace_common::control::{CpuCosts, Probe};

impl Collector {
    /// Does nothing once the recording has stopped, whose last snapshot holds.
    pub fn snapshot(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if self.end_ns.is_none() {
            self.catch_open_waits(sink)?;
            self.read_events(sink);
            self.observe_snapshot(sink);
        }
        Ok(())
    }

    /// Stops the programs, disarms the probes, and reads all that is left.
    pub fn stop(&mut self, sink: &mut dyn Sink) {
        // Once the programs have stopped, nothing tells whether a thread is still asleep.
        let caught = self.catch_open_waits(sink).and_then(|()| self.take_census(sink));
        self.maps.control.set_recording(false);
        let end_ns = sys::now_ns();
        self.follow();
        self.observe_byte_counts(end_ns);
        self.surroundings.check_cpus(&mut self.translator);
        self.probes.hooks = None;
        self.probes.driver.stop();
        self.follow();
        self.end_ns = Some(end_ns);
        if let Err(error) = self.observe_last_sums(end_ns, sink).and(caught) {
            self.translator.warn(format!("the last events could not be read: {error:#}"));
        }
        self.census.release_until(u64::MAX, &mut self.translator.out);
        self.choose_priority(true);
        self.read_settings();
        self.read_memory(true);
        self.translator.out.push(Observation::Stop { at_ns: end_ns, steady: self.steady() });
        self.observe_snapshot(sink);
    }

    /// Takes the stacks of the open waits, but for a crowd of those that are less than a tenth of
    /// the recording.
    fn catch_open_waits(&mut self, sink: &mut dyn Sink) -> Result<()> {
        self.take_census(sink)?;
        self.catch_sleepers(CROWD_AGE_NS.min(self.since_start(sys::now_ns()) / 10), sink)?;
        self.look_at_queues(sink)
    }

    /// Called after the events have been read, so that no wait is both among them and still open.
    fn observe_snapshot(&mut self, sink: &mut dyn Sink) {
        let waiting = self.waiting_threads().unwrap_or_else(|error| {
            self.translator.warn(format!("the open waits could not be read: {error:#}"));
            Vec::new()
        });
        let at_ns = self.end_ns.unwrap_or_else(sys::now_ns);
        let open_waits = self.translator.open_waits(
            &waiting,
            (self.start_ns, at_ns),
            &self.tracker,
            &self.sleepers,
        );
        let of_probes =
            self.probes.uprobes.iter_mut().flat_map(|uprobes| uprobes.warnings.drain(..));
        let of_code =
            self.follower.tables.warnings.drain(..).chain(self.tracker.modules.warnings.drain(..));
        self.translator.out.extend(of_probes.chain(of_code).map(Observation::Warning));
        self.confirm_stops(at_ns);
        self.observe_blind_spots();
        self.observe_costs();
        if let Some(end_ns) = self.end_ns {
            self.surroundings.read(end_ns, &mut self.translator.out);
        }

        let (drain_gap_ns, slow_paths, losses) =
            (self.cadence.drain_ns(), self.slow_paths(), self.losses());
        self.flush(sink);
        let snapshot = Snapshot { at_ns, drain_gap_ns, open_waits, slow_paths, losses };
        sink.take(Observation::Snapshot(Box::new(snapshot)));
    }

    fn slow_paths(&self) -> Vec<(Probe, SlowPathStatus, Option<String>)> {
        let (consolidate, why) = self.consolidate_status();
        let mut allocators = self.translator.threads.allocators();
        let has_trim = consolidate != SlowPathStatus::NotApplicable
            || allocators.any(|name| CLibrary::of_allocator(name) == Some(CLibrary::Glibc));
        let status = |probe| match probe {
            _ if self.follower.is_withdrawn && self.follower.probed.contains(&probe) => {
                (probe, SlowPathStatus::Sampled, Some("its probes were withdrawn".to_owned()))
            }
            Probe::Consolidate => (probe, consolidate, why.clone()),
            Probe::Trim if !has_trim => (probe, SlowPathStatus::NotApplicable, None),
            _ if self.follower.probed.contains(&probe) => (probe, SlowPathStatus::Traced, None),
            _ => (probe, SlowPathStatus::NotFound, None),
        };
        Probe::ALL.into_iter().filter(|probe| probe.is_slow_path()).map(status).collect()
    }

    /// How `malloc_consolidate` stands in the best of the allocators that the targets use.
    fn consolidate_status(&self) -> (SlowPathStatus, Option<String>) {
        let all =
            self.tracker.modules.all().iter().filter_map(|module| module.binary()?.allocator());
        let used = all.filter(|a| self.translator.threads.allocators().any(|name| name == a.name));
        let statuses = used.map(|allocator| match &allocator.consolidate {
            Consolidate::Found { .. } if self.follower.probed.contains(&Probe::Consolidate) => {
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

    fn observe_blind_spots(&mut self) {
        let Collector { maps, probes, translator, surroundings, .. } = self;
        surroundings.check_cpus(translator);
        for why in probes.uprobes.iter_mut().flat_map(|uprobes| uprobes.failures.drain(..)) {
            translator.miss(Aspect::Allocations, why);
        }
        if translator.has_missed_processes {
            translator.miss(Aspect::Process, "processes started or mapped code faster than we could follow, so the work of some is missing");
        }
        let cpus = maps.costs();
        if cpus.iter().any(|cpu| cpu.dropped_processes > 0) {
            translator.miss(Aspect::Process, "too many processes: some children are not traced");
        }
        if cpus.iter().any(|cpu| cpu.dropped_threads > 0) {
            translator.miss(
                Aspect::Process,
                format!("more than {} threads: the rest were not traced", maps.capacity.threads),
            );
        }
    }

    fn losses(&self) -> Vec<String> {
        let cpus = self.maps.costs();
        let total = |counter: fn(&CpuCosts) -> u64| cpus.iter().map(counter).sum::<u64>();
        let mut losses = Vec::new();
        if let dropped @ 1.. = total(|cpu| cpu.dropped_events) {
            losses.push(format!(
                "{dropped} events were lost because the tracer fell behind; sums of calls and \
                 waits are not affected"
            ));
        }
        if self.translator.threads.merged_some {
            losses.push(
                "there were too many processes or threads to list: later ones are merged under \
                 the id 0"
                    .to_owned(),
            );
        }
        losses
    }
}
