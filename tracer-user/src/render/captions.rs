//! What the graphical formats call a capture, and the causes of its samples.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::analysis::LockRow;
use crate::capture::Overhead;
use crate::capture::{Capture, Cause, LockId};

/// The distinct ones of `names`, as far as they fit a line.
pub fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const SHOWN: usize = 3;
    let mut seen = BTreeSet::new();
    let names: Vec<&str> = names.filter(|name| !name.is_empty() && seen.insert(*name)).collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub fn title(capture: &Capture) -> String {
    // A server goes by its first process, whatever the roles of the others.
    let mut servers = FxHashMap::default();
    let mut processes: Vec<_> = capture.processes.iter().collect();
    processes.sort_by_key(|process| !process.is_top);
    listed(processes.into_iter().map(|process| match &process.server {
        Some(server) => *servers.entry(server).or_insert(process.name.as_str()),
        None => process.name.as_str(),
    }))
}

pub struct CauseNames<'a> {
    capture: &'a Capture,
    locks: FxHashMap<LockId, &'a str>,
}

impl<'a> CauseNames<'a> {
    pub fn new(capture: &'a Capture, locks: &'a [LockRow]) -> Self {
        Self { capture, locks: locks.iter().map(|row| (row.id, row.name.as_str())).collect() }
    }

    /// Empty for [`Cause::None`].
    pub fn get(&self, cause: Cause) -> &'a str {
        match cause {
            Cause::None => "",
            Cause::Wait(reason) => reason.name(),
            Cause::Lock(id) => {
                let own = self.capture[id].name.as_deref();
                self.locks.get(&id).copied().or(own).unwrap_or("lock")
            }
            Cause::SlowPath(id) => &self.capture[id].name,
            Cause::Throttled => "throttled",
        }
    }
}

/// What the start and the stop cost, if the recording was too short to pay for them.
pub fn over_budget(capture: &Capture) -> Option<String> {
    let parts = [Overhead::START, Overhead::STOP].map(|name| capture.overhead_parts.get(name));
    let ends: f64 = parts.into_iter().flatten().sum();
    let excess = capture.overhead.estimated - capture.overhead.budget?;
    (excess > 0.0 && ends >= excess / 2.0)
        .then(|| format!("{} to start and stop", super::quantity::percent(ends)))
}
