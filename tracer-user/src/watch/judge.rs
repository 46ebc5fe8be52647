//! Tells the spans of time that stand out against the target's own recent load. It does no I/O.

use crate::analysis::{Analysis, Class, Series, View, share};
use crate::capture::Cause;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

const MS: u64 = 1_000_000;
/// Nothing is judged by less history than this.
const LEAST_HISTORY_NS: u64 = 6000 * MS;
const MOST_SLICES: usize = 1200;
/// A part stands out at this many times the threads that it has in all but its highest tenth of the time.
const USUAL_TIMES: f64 = 4.0;
const USUAL_QUANTILE: f64 = 0.9;
/// The latest slices are not usual yet, or in a short history a stall would hide its own end.
const UNSETTLED_SLICES: usize = 3;
/// In a longer slice, a part must have half of the load of this long.
const DOMINATED_NS: u64 = 500 * MS;
const SHORTEST_NS: u64 = 300 * MS;
/// A run queue comes and goes with all that the host does.
const SHORTEST_QUEUE_NS: u64 = 2000 * MS;
const SHORTEST_PAUSE_NS: u64 = 50 * MS;

/// Times count from the start of the watch.
#[derive(Clone, Debug, PartialEq)]
pub struct Surge {
    pub span_ns: Range<u64>,
    /// Such as `lock: relation`. The same trouble has the same name when it comes again.
    pub name: String,
    /// The time that threads lost.
    pub cost_ns: u64,
    /// It counts if it has lasted this long.
    pub least_ns: u64,
}

/// A capture of the latest seconds.
pub struct Look<'a> {
    pub analysis: &'a Analysis<'a>,
    pub series: &'a [Series],
    /// When the capture begins.
    pub start_ns: u64,
    /// The slices that no earlier look had, and that are complete.
    pub new: Range<usize>,
}

impl Surge {
    pub fn counts(&self) -> bool {
        (self.span_ns.end - self.span_ns.start).min(self.cost_ns) >= self.least_ns
    }
}

#[derive(Default)]
pub struct Judge {
    /// For each part, its threads in the latest slices in which it had any, with the slices' numbers.
    history: BTreeMap<String, VecDeque<(usize, f64)>>,
    slices: usize,
    history_ns: u64,
}

impl Judge {
    pub fn is_ready(&self) -> bool {
        self.history_ns >= LEAST_HISTORY_NS
    }

    fn usual_threads(&self, name: &str) -> f64 {
        let all = self.history.get(name).into_iter().flatten();
        let settled = all.filter(|(slice, _)| slice + UNSETTLED_SLICES < self.slices);
        let mut threads: Vec<f64> = settled.map(|(_, own)| *own).collect();
        threads.sort_unstable_by(|a, b| b.total_cmp(a));
        let higher = self.slices.min(MOST_SLICES) as f64 * (1.0 - USUAL_QUANTILE);
        threads.get(higher as usize).copied().unwrap_or(0.0)
    }

    /// In order of their starts. A piece of one may be too short to count yet.
    pub fn surges(&mut self, look: &Look) -> Vec<Surge> {
        let mut found = events(look);
        let slice_ns = look.analysis.capture.slice_ns;
        for slice in look.new.clone() {
            let all_ns: u64 = look.series.iter().map(|own| own.slices_ns[slice]).sum();
            let least_ns =
                (all_ns.max(slice_ns) as f64 * share(DOMINATED_NS, slice_ns).min(1.0)) as u64 / 2;
            let waits =
                || look.series.iter().filter(|own| own.part.holds_up() && own.slices_ns[slice] > 0);
            let from_ns = look.start_ns + slice as u64 * slice_ns;
            for Series { part, slices_ns } in waits().filter(|own| own.slices_ns[slice] >= least_ns)
            {
                let (name, cost_ns) = (part.title(), slices_ns[slice]);
                if self.is_ready()
                    && share(cost_ns, slice_ns) >= USUAL_TIMES * self.usual_threads(&name)
                {
                    let least_ns =
                        if part.class == Class::RunQueue { SHORTEST_QUEUE_NS } else { SHORTEST_NS };
                    found.push(Surge {
                        span_ns: from_ns..from_ns + slice_ns,
                        name,
                        cost_ns,
                        least_ns,
                    });
                }
            }
            for Series { part, slices_ns } in waits() {
                let threads = share(slices_ns[slice], slice_ns);
                self.history.entry(part.title()).or_default().push_back((self.slices, threads));
            }
            (self.slices, self.history_ns) = (self.slices + 1, self.history_ns + slice_ns);
        }
        self.history.retain(|_, own| {
            own.retain(|(slice, _)| slice + MOST_SLICES >= self.slices);
            !own.is_empty()
        });
        found.sort_by_key(|surge| surge.span_ns.start);
        found
    }
}

/// What is a stall however usual it is: a frozen event loop, a pause of the allocator, a deadlock.
fn events(look: &Look) -> Vec<Surge> {
    let (analysis, capture) = (look.analysis, look.analysis.capture);
    let slice_ns = capture.slice_ns;
    let new_ns = look.new.start as u64 * slice_ns..look.new.end as u64 * slice_ns;
    let mut found = Vec::new();
    for episode in analysis.freezes() {
        found.extend(
            episode.freeze.map(|name| (episode.from_ns..episode.to_ns, format!("freeze: {name}"))),
        );
    }
    for row in analysis.slow_paths().iter().filter(|row| row.path.max_ns >= SHORTEST_PAUSE_NS) {
        let own = analysis.samples(View::SlowPath).filter(|(sample, _)| {
            sample.cause == Cause::SlowPath(row.id) && Some(sample.stack) == row.path.max_stack
        });
        if let Some((sample, _)) = own.max_by_key(|(_, ns)| *ns) {
            let from_ns = u64::from(sample.slice) * slice_ns;
            let span_ns =
                from_ns.saturating_sub(row.path.max_ns)..from_ns + slice_ns + row.path.max_ns;
            found.push((span_ns, format!("allocator: {}", row.path.name)));
        }
    }
    found.extend((!capture.deadlocks.is_empty()).then(|| (new_ns.clone(), "deadlock".into())));
    found.retain(|(span_ns, _)| span_ns.start < new_ns.end && span_ns.end > new_ns.start);
    let surge = |(span_ns, name): (Range<u64>, String)| Surge {
        cost_ns: span_ns.end.min(new_ns.end) - span_ns.start.max(new_ns.start),
        span_ns: look.start_ns + span_ns.start..look.start_ns + span_ns.end,
        name,
        least_ns: 0,
    };
    found.into_iter().map(surge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After 14 s, with a stall of 800 ms at 10 s, and another that has lasted for so many slices.
    fn usual_in_second_stall(slices: usize) -> f64 {
        let first = (40..).zip([2.4, 4.0, 4.0, 2.4]);
        let own = first.chain((56..56 + slices).map(|slice| (slice, 4.0))).collect();
        let history = BTreeMap::from([("lock: a".to_owned(), own)]);
        Judge { history, slices: 56 + slices, history_ns: 0 }.usual_threads("lock: a")
    }

    #[test]
    fn a_stall_does_not_make_itself_usual_until_it_has_counted() {
        assert_eq!([1, 2, 3].map(usual_in_second_stall), [0.0; 3]);
        assert_eq!(usual_in_second_stall(12), 4.0);
    }
}
