//! Findings: what is wrong, in words, with the evidence, the code at fault and a remedy.
//!
//! `docs/findings.md` states each threshold.

mod churn;
mod consolidation;
mod contention;
mod release;
mod scheduling;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use super::quantity::{self, Trust};
use super::waits::RunQueue;
use super::{Analysis, Site, View, share, shorten};
use crate::capture::{LockId, ProcessId};
use crate::programs::{self, Problem};

const MS: u64 = 1_000_000;
/// One pause of this length is an incident, however rare.
const LONG_PAUSE_NS: u64 = 10 * MS;

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// Such as `lock-contention`.
    pub id: &'static str,
    /// The evidence and the code at fault. It holds names from the target, unescaped.
    pub text: String,
    pub advice: String,
    pub evidence: Evidence,
    /// The thread time that it cost.
    pub cost_ns: u64,
}

/// Where a report shows what a finding rests on.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub view: View,
    /// A function to look for in that view.
    pub site: Option<String>,
    pub lock: Option<LockId>,
}

impl Evidence {
    fn at(view: View, site: Option<&Site>) -> Self {
        Self { view, site: site.map(|site| site.name.into()), lock: None }
    }
}

impl Analysis<'_> {
    /// Deadlocks, then stalls by cost, then what is merely wasteful. A healthy process has none.
    pub fn findings(&self) -> Vec<Finding> {
        let judge = Judge::new(self);
        let mut stalls = contention::find(&judge);
        stalls.extend(consolidation::find(&judge));
        stalls.extend(release::find(&judge));
        stalls.extend(scheduling::throttling(&judge));
        stalls.sort_by_key(|finding| (finding.id != "deadlock", Reverse(finding.cost_ns)));
        stalls
            .into_iter()
            .chain(churn::find(&judge))
            .chain(scheduling::starvation(&judge))
            .collect()
    }
}

/// What every finding weighs its evidence against.
struct Judge<'a> {
    analysis: &'a Analysis<'a>,
    duration_ns: u64,
    /// The CPU time of the targets. Without CPU samples, that of one busy thread.
    work_ns: u64,
    run_queue: RunQueue,
}

impl<'a> Judge<'a> {
    fn new(analysis: &'a Analysis<'a>) -> Self {
        let duration_ns = analysis.capture.duration_ns.max(1);
        let sampled = analysis.capture.tables.cpu.is_some();
        let work_ns = if sampled { analysis.total(View::Cpu) } else { duration_ns };
        Self { analysis, duration_ns, work_ns, run_queue: analysis.run_queue() }
    }

    /// Whether `cost_ns` reaches both a share of the capture's length and a share of the work.
    fn matters(&self, cost_ns: u64, of_duration: f64, of_work: f64) -> bool {
        share(cost_ns, self.duration_ns) >= of_duration
            && cost_ns as f64 >= of_work * self.work_ns as f64
    }

    /// A time that `view` measured, as in "about 1.20 s".
    fn time(&self, view: View, ns: u64) -> String {
        Trust::new(self.analysis.estimated(view), false).say(quantity::time(ns as f64))
    }

    fn duration(&self) -> String {
        quantity::time(self.duration_ns as f64)
    }

    /// " in NAME", where the capture holds several programs.
    fn within(&self, process: ProcessId) -> String {
        let capture = self.analysis.capture;
        let name = &capture[process].name;
        let alone = capture.processes.iter().all(|other| other.name == *name);
        if alone { String::new() } else { format!(" in {name}") }
    }

    /// What the allocator of a process offers against a problem, or nothing.
    fn allocator_remedy(&self, process: ProcessId, problem: Problem) -> String {
        let allocator = self.analysis.capture[process].allocator.as_deref();
        allocator.and_then(|name| programs::remedy(name, problem)).unwrap_or_default()
    }
}

/// "my_malloc (from alloc_root)": with its caller, since a site may be a mere wrapper.
fn code(site: &Site) -> String {
    match site.callers.first() {
        Some(caller) => format!("{} (from {})", shorten(site.name), shorten(caller)),
        None => shorten(site.name).into(),
    }
}
