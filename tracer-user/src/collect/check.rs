//! For `stalltrace check`: what a recording could do and would miss, found without tracing anything.

use super::allocator::hazards;
use super::blind_spots::{self, BlindSpot};
use super::host::resources;
use super::kernel::setup::{self, Ability, Probes};
use super::options::Options;
use super::servers::Servers;
use crate::capture::Aspect;
use crate::probes::kernel;
use crate::process::{Selector, Tracker};
use crate::sys;
use anyhow::Result;
use std::collections::BTreeSet;

/// Tries every kind of probe, on no process. Also gives the memory that a recording needs.
pub fn abilities() -> Result<(Vec<Ability>, usize)> {
    sys::process::raise_limits();
    kernel::check_proc()?;
    resources::check_descriptors()?;
    let options = Options::new(Selector::Pids(Vec::new()));
    let capacity = setup::capacity(&options, &Tracker::new(false)?);
    let needed_bytes = resources::memory_bytes(&capacity);
    resources::check_memory(needed_bytes)?;
    // A recording does not load them in the first thread either, where they can behave differently.
    let load = move || Ok((Probes::load(&options, capacity)?.0.abilities, needed_bytes));
    std::thread::spawn(load).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn process_spots(tracker: &mut Tracker) -> BTreeSet<BlindSpot> {
    // Without a budget, every file's table is read.
    let options = Options { budget: None, ..Options::new(Selector::Pids(Vec::new())) };
    let servers = Servers::study(tracker, &options)();
    tracker.bind_allocators();
    let mut spots = BTreeSet::new();
    for process in tracker.live() {
        spots.extend(blind_spots::of_process(process, &servers));
        let hazard = hazards::under_debugger(process).or_else(|| hazards::real_time(process));
        spots.extend(hazard.map(|why| (Aspect::Allocations, why)));
    }
    spots
}
