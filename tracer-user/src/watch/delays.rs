//! Reads from a snapshot what kept threads from their work in each new slice of time. It does no I/O.
//!
//! Times count from the start of the watch.

use super::snapshot::Snapshot;
use super::stacks::{Stacks, fingerprint};
use crate::analysis::episodes::{Delay, SHORTEST_NS, Slice, Waits, length, overlap};
use crate::analysis::{Class, Episode, Part, Series, View, share};
use crate::capture::{Cause, StackId};
use crate::render::words::nested;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

const MS: u64 = 1_000_000;
/// Twice what a report asks, since each episode here costs a saved capture.
const SHORTEST_QUEUE_NS: u64 = 2000 * MS;
const SHORTEST_PAUSE_NS: u64 = 50 * MS;

/// The waits for a CPU are kept apart, since a healthy process that is busy has them all the time.
pub struct Slices {
    pub blocked: Vec<Slice>,
    pub queued: Vec<Slice>,
    /// The parts of the load that are idling, though this snapshot has taken them for work.
    pub idling: Vec<Part>,
}

/// One part of the load that holds work up.
struct Waiting {
    waits: Waits,
    class: Class,
    /// The name without the class.
    site: String,
    /// When it began, if earlier snapshots saw it and could not tell that it was work.
    unexplained_from_ns: Option<u64>,
}

#[derive(Default)]
pub struct Reader {
    pub stacks: Stacks,
}

impl Reader {
    pub fn read(&mut self, snapshot: &Snapshot, freezes: Vec<Episode>) -> Slices {
        let (parts, idling) = self.waiting(snapshot);
        // The unexplained waits that an earlier snapshot has explained are among the parts.
        let is_rest = |part: &Part| match part.class {
            Class::Unexplained => parts.iter().all(|own| own.site != part.name),
            _ => !part.holds_up(),
        };
        let rest: Vec<_> = snapshot.series.iter().filter(|own| is_rest(&own.part)).collect();
        let mut events = self.frozen(snapshot, freezes);
        events.extend(pauses(snapshot).chain(deadlocks(snapshot)));

        let mut slices = Slices { blocked: Vec::new(), queued: Vec::new(), idling };
        for index in snapshot.new.clone() {
            let span_ns = snapshot.span_of(index..index + 1);
            let loads_ns = rest.iter().map(|own| &own.slices_ns);
            let load_ns: u64 = loads_ns
                .chain(parts.iter().map(|own| &own.waits.slices_ns))
                .map(|ns| ns[index])
                .sum();
            let [mut blocked, queued] = [false, true].map(|is_queue| {
                let own = parts.iter().filter(|own| (own.class == Class::RunQueue) == is_queue);
                Slice::new(index, span_ns.clone(), own.map(|own| &own.waits), load_ns)
            });
            for delay in blocked.delays.iter_mut().filter(|_| index == snapshot.new.start) {
                let part = parts.iter().find(|own| own.waits.name == delay.name);
                let from_ns = part.and_then(|own| own.unexplained_from_ns);
                delay.span_ns.start = from_ns.unwrap_or(u64::MAX).min(delay.span_ns.start);
            }
            blocked.delays.extend(events.iter().filter_map(|(name, own_ns)| {
                let ns = length(&overlap(own_ns, &span_ns)?);
                Some(Delay {
                    name: name.clone(),
                    ns,
                    span_ns: own_ns.start..own_ns.end.min(span_ns.end),
                    is_long: length(own_ns) >= SHORTEST_NS,
                    is_suspect: true,
                    least_ns: 0,
                })
            }));
            slices.blocked.push(blocked);
            slices.queued.push(queued);
        }
        slices
    }

    /// The parts that hold work up, and those that only seem to.
    fn waiting(&mut self, snapshot: &Snapshot) -> (Vec<Waiting>, Vec<Part>) {
        let (analysis, capture) = (snapshot.analysis, snapshot.analysis.capture);
        let (mut parts, mut places) = (Vec::new(), FxHashMap::<(StackId, Cause), usize>::default());
        let (earlier, mut idling) = (self.stacks.waits.clone(), Vec::new());
        for Series { part, slices_ns } in snapshot.series.iter().filter(|own| own.part.holds_up()) {
            let mut waiting = Waiting::new(part, slices_ns.clone());
            if part.class != Class::RunQueue && part.ns >= SHORTEST_PAUSE_NS {
                let own: FxHashSet<_> =
                    analysis.part_samples(part).map(|s| (s.stack, s.cause)).collect();
                if matches!(part.class, Class::Wait | Class::Network) {
                    let prints: FxHashSet<u64> =
                        own.iter().filter_map(|(stack, _)| fingerprint(analysis, *stack)).collect();
                    if self.stacks.was_idling(&prints, share(part.ns, capture.duration_ns)) {
                        idling.push(part.clone());
                        continue;
                    }
                    waiting.unexplained_from_ns = self.stacks.take_unexplained_from_ns(&prints);
                    self.stacks.waits.extend(prints.into_iter().map(|print| (print, part.clone())));
                }
                places.extend(own.into_iter().map(|place| (place, parts.len())));
            }
            parts.push(waiting);
        }
        if !earlier.is_empty() {
            add_hidden(snapshot, &earlier, &mut parts, &mut places);
        }
        for wait in &capture.long_waits {
            if let Some(index) = wait.stack.and_then(|stack| places.get(&(stack, wait.cause))) {
                let span_ns = snapshot.to_watch(wait.start_ns..wait.start_ns + wait.duration_ns);
                parts[*index].waits.longest_ns.push(span_ns);
            }
        }
        (parts, idling)
    }

    /// The freezes of event loops, with those that go on from before this snapshot.
    fn frozen(&mut self, snapshot: &Snapshot, freezes: Vec<Episode>) -> Vec<(String, Range<u64>)> {
        let (analysis, runs) = (snapshot.analysis, &snapshot.analysis.capture.runs);
        let mut found = Vec::new();
        for Episode { from_ns, to_ns, freeze, .. } in freezes {
            let place = freeze.map(|freeze| freeze.command.unwrap_or(nested(&freeze.code)));
            let name = format!("freeze: {}", place.unwrap_or_default());
            let is_same =
                |start_ns, duration_ns| (start_ns, duration_ns) == (from_ns, to_ns - from_ns);
            let own = runs.iter().filter(|run| is_same(run.start_ns, run.duration_ns));
            let prints = own.filter_map(|run| fingerprint(analysis, run.stack));
            self.stacks.freezes.extend(prints.map(|print| (print, name.clone())));
            found.push((name, snapshot.to_watch(from_ns..to_ns)));
        }
        for run in runs.iter().filter(|run| run.start_ns == 0 && !self.stacks.freezes.is_empty()) {
            let name =
                fingerprint(analysis, run.stack).and_then(|own| self.stacks.freezes.get(&own));
            let freeze = name.map(|name| (name.clone(), snapshot.to_watch(0..run.duration_ns)));
            found.extend(freeze.filter(|freeze| !found.contains(freeze)));
        }
        found
    }
}

/// Adds the waits at `earlier` stacks that this snapshot has not taken for a delay.
fn add_hidden(
    snapshot: &Snapshot,
    earlier: &FxHashMap<u64, Part>,
    parts: &mut Vec<Waiting>,
    places: &mut FxHashMap<(StackId, Cause), usize>,
) {
    let (analysis, capture) = (snapshot.analysis, snapshot.analysis.capture);
    let slices = capture.duration_ns.div_ceil(capture.slice_ns.max(1)).max(1) as usize;
    let mut hidden = FxHashMap::default();
    for (sample, ns) in analysis.samples(View::OffCpu) {
        let place = (sample.stack, sample.cause);
        let index = hidden.entry(place).or_insert_with(|| {
            let known = earlier.get(&fingerprint(analysis, sample.stack)?);
            let part = known.filter(|_| !places.contains_key(&place))?;
            Some(parts.iter().position(|own| own.waits.name == part.title()).unwrap_or_else(|| {
                parts.push(Waiting::new(part, vec![0; slices]));
                parts.len() - 1
            }))
        });
        if let Some(index) = index {
            parts[*index].waits.slices_ns[(sample.slice as usize).min(slices - 1)] += ns;
        }
    }
    places.extend(hidden.into_iter().filter_map(|(place, index)| Some((place, index?))));
}

impl Waiting {
    fn new(part: &Part, slices_ns: Vec<u64>) -> Waiting {
        let least_ns = if part.class == Class::RunQueue { SHORTEST_QUEUE_NS } else { SHORTEST_NS };
        Waiting {
            waits: Waits::new(part.title(), slices_ns, least_ns),
            class: part.class,
            site: part.name.clone(),
            unexplained_from_ns: None,
        }
    }
}

/// Long calls in the allocator's slow paths. Only the slice in which each ended is known.
fn pauses<'a>(snapshot: &'a Snapshot) -> impl Iterator<Item = (String, Range<u64>)> + 'a {
    let (analysis, slice_ns) = (snapshot.analysis, snapshot.analysis.capture.slice_ns);
    let rows = analysis.slow_paths().into_iter();
    let timed =
        rows.map(|row| (analysis.sampled_call_ns(row.path).unwrap_or(row.path.max_ns), row));
    timed.filter(|(max_ns, _)| *max_ns >= SHORTEST_PAUSE_NS).flat_map(move |(max_ns, row)| {
        let own = || {
            let all = analysis.samples(View::SlowPath);
            all.filter(|(sample, _)| sample.cause == Cause::SlowPath(row.id))
        };
        let at_longest = own().filter(|(sample, _)| Some(sample.stack) == row.path.max_stack);
        let longest = at_longest.max_by_key(|(_, ns)| *ns).map(|(s, _)| (s.slice, max_ns));
        let means = own().map(|(s, ns)| (s.slice, (ns / s.count.max(1)).min(max_ns)));
        let others = means.filter(|(slice, ns)| {
            *ns >= SHORTEST_PAUSE_NS && longest.is_none_or(|(known, _)| known != *slice)
        });
        let pause = |(slice, pause_ns): (u32, u64)| {
            let from_ns = u64::from(slice) * slice_ns;
            let span_ns = from_ns.saturating_sub(pause_ns)..from_ns + slice_ns + pause_ns;
            (format!("allocator: {}", row.path.name), snapshot.to_watch(span_ns))
        };
        others.chain(longest).map(pause).collect::<Vec<_>>()
    })
}

/// A deadlock is a stall however few threads it has. It began with the last of their waits.
fn deadlocks<'a>(snapshot: &'a Snapshot) -> impl Iterator<Item = (String, Range<u64>)> + 'a {
    let capture = snapshot.analysis.capture;
    capture.deadlocks.iter().map(|deadlock| {
        let own = capture.long_waits.iter().filter(|wait| {
            let place = (wait.thread, wait.cause);
            deadlock.cycle.iter().any(|stuck| (stuck.thread, Cause::Lock(stuck.waits_for)) == place)
        });
        let from_ns = own.map(|wait| wait.start_ns).max().unwrap_or(0);
        let tids = deadlock.cycle.iter().map(|stuck| capture[stuck.thread].tid);
        let name = format!("deadlock: tid {}", tids.min().unwrap_or(0));
        (name, snapshot.to_watch(from_ns..capture.duration_ns))
    })
}
