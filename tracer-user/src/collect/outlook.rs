//! What a recording could do and would miss, found without tracing anything.

use super::setup::{self, Ability, Probes};
use super::sight::{self, Spot};
use super::{Options, hazards, resources};
use crate::capture::Aspect;
use crate::probes::kernel;
use crate::process::{Selector, Tracker};
use crate::sys;
use anyhow::Result;
use std::collections::BTreeSet;

pub use sight::of_host as host_spots;

/// Tries every kind of probe, on no process. Also gives the memory that a recording needs.
pub fn abilities() -> Result<(Vec<Ability>, usize)> {
    sys::process::raise_limits();
    kernel::check_proc()?;
    resources::check_descriptors()?;
    let options = Options::new(Selector::Pids(Vec::new()));
    let capacity = setup::capacity(&options, &Tracker::new(false)?, 0);
    let needed_bytes = resources::memory_bytes(&capacity);
    resources::check_memory(needed_bytes)?;
    // A recording does not load them in the first thread either, where they can behave differently.
    let load = move || {
        Ok((std::mem::take(&mut Probes::load(&options, capacity)?.abilities), needed_bytes))
    };
    std::thread::spawn(load).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn process_spots(tracker: &mut Tracker) -> BTreeSet<Spot> {
    let mut servers = setup::study(tracker.modules.all(), false);
    servers.reads_sessions = true;
    tracker.bind_allocators();
    let mut spots = BTreeSet::new();
    for process in tracker.live() {
        spots.extend(sight::of_process(process, &mut servers));
        let hazard = hazards::under_debugger(process).or_else(|| hazards::real_time(process));
        spots.extend(hazard.map(|why| (Aspect::Allocations, why)));
    }
    spots
}
