//! Puts a capture together, but for the names of its frames.

mod slow_paths;
mod tables;
mod waits;

use super::allocator::MOST_LIVE_BLOCKS;
use super::session::Session;
use super::stacks::{Location, MOST_STACKS};
use crate::capture::{Capture, Overhead};
use crate::sys;
use crate::target::Module;
use anyhow::Result;
use stalltrace_common::control::Lane;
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
            self.catch_for_draft()?;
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
        let overhead_parts = self.overhead_parts(duration_ns);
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
            overhead_parts,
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

    fn overhead_parts(&self, duration_ns: u64) -> BTreeMap<String, f64> {
        let costs = &self.collector.costs;
        let lanes_ns =
            |lanes: &[Lane]| lanes.iter().map(|lane| costs.lanes_ns[*lane as usize]).sum::<f64>();
        let parts = [
            ("uprobes", lanes_ns(&Lane::UPROBES)),
            ("arming", costs.arming_ns),
            ("switches", lanes_ns(&[Lane::Switches])),
            ("wait-stacks", lanes_ns(&[Lane::WaitStacks, Lane::WakerStacks])),
            ("samples", lanes_ns(&[Lane::CpuSamples, Lane::PageFaults, Lane::FaultCounting])),
            ("forks", lanes_ns(&[Lane::Forks])),
            ("tracer", costs.own_ns),
        ];
        parts
            .into_iter()
            .map(|(name, cost_ns)| (name.to_owned(), cost_ns / duration_ns as f64))
            .collect()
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
