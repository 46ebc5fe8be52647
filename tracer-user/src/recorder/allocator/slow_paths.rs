//! The time in each slow path: from its probes while they stay armed, else from CPU samples.

use super::Hits;
use crate::capture::{Cause, SlowPath, SlowPathId, SlowPathStatus, Span, StackId, ThreadId};
use crate::recorder::ledger::{Key, Ledger, Weight};
use rustc_hash::FxHashMap;
use stalltrace_common::control::Lane;
use stalltrace_common::events::Call;

/// In the order of their ids.
pub const PATHS: [(Lane, &str); 6] = [
    (Lane::Consolidate, "malloc_consolidate"),
    (Lane::Trim, "malloc_trim"),
    (Lane::Brk, "brk"),
    (Lane::Mmap, "mmap"),
    (Lane::Munmap, "munmap"),
    (Lane::Madvise, "madvise"),
];

/// A run of samples is taken for one long call if chance would give fewer such runs than this.
const CHANCE_RUNS: f64 = 0.02;
const SHORTEST_RUN: u32 = 3;

fn index(lane: Lane) -> usize {
    lane as usize - Lane::Consolidate as usize
}

fn with_cause(key: Key, lane: Lane) -> Key {
    Key { cause: Cause::SlowPath(SlowPathId(index(lane) as u32)), ..key }
}

#[derive(Clone, Copy, Default)]
struct Totals {
    sampled: bool,
    longest: Option<(u64, StackId)>,
    bytes: f64,
}

struct Open {
    key: Key,
    call: Call,
    /// The time of slow paths that it called, and of their probes.
    inner_ns: u64,
}

#[derive(Clone, Copy)]
struct Run {
    key: Key,
    samples: u32,
    length_ns: u64,
    last_ns: u64,
}

#[derive(Default)]
struct Sampled {
    samples: u64,
    run: Option<Run>,
    /// For each slow stack: its samples, and its longest run.
    stacks: FxHashMap<Key, (u64, Run)>,
}

#[derive(Default)]
pub struct SlowPaths {
    pub ledger: Ledger,
    totals: [Totals; PATHS.len()],
    open: FxHashMap<ThreadId, Vec<Open>>,
    sampled: FxHashMap<ThreadId, Sampled>,
}

impl SlowPaths {
    pub fn mark_sampled(&mut self, lane: Lane) {
        self.totals[index(lane)].sampled = true;
        self.ledger.estimated = true;
    }

    pub fn enter(&mut self, key: Key, lane: Lane, call: &Call, at_ns: u64) {
        let key = with_cause(key, lane);
        let open = self.open.entry(key.thread).or_default();
        // None calls itself, so an open one was disarmed before its exit.
        open.retain(|open| open.call.lane != call.lane);
        open.push(Open { key, call: *call, inner_ns: 0 });
        self.ledger.add(key, at_ns, Weight::seen(1, 0));
        self.totals[index(lane)].bytes += call.size_bytes as f64;
    }

    /// The entry's trap ends, and the exit's begins, between the two times: about one trap in all.
    pub fn leave(
        &mut self,
        thread: ThreadId,
        lane: Lane,
        exit: &Call,
        at_ns: u64,
        traps_ns: [u32; 2],
    ) -> Option<Span> {
        let open = self.open.get_mut(&thread)?;
        let Open { key, call, inner_ns } =
            open.remove(open.iter().position(|o| o.call.lane == exit.lane)?);
        if call.spell != exit.spell {
            return None;
        }
        let wall_ns = exit.at_ns.saturating_sub(call.at_ns);
        let on_cpu_ns = wall_ns.saturating_sub(exit.off_cpu_ns.saturating_sub(call.off_cpu_ns));
        let own_ns = on_cpu_ns.saturating_sub(traps_ns[0].into());
        if let Some(outer) = open.last_mut() {
            outer.inner_ns += on_cpu_ns + u64::from(traps_ns[1]);
        }
        // Views add up, so time in an inner slow path is that one's alone.
        let start_ns = at_ns.saturating_sub(wall_ns);
        self.ledger.spread(key, start_ns, at_ns, Weight::seen(0, own_ns.saturating_sub(inner_ns)));
        let longest = &mut self.totals[index(lane)].longest;
        *longest = (*longest).max(Some((own_ns.saturating_sub(inner_ns), key.stack)));
        Some(Span {
            thread,
            start_ns,
            duration_ns: wall_ns,
            cause: key.cause,
            stack: Some(key.stack),
            ..Span::default()
        })
    }

    /// Calls that windows counted.
    pub(super) fn add_estimate(
        &mut self,
        hits: Hits,
        (from_ns, to_ns): (u64, u64),
        weight: Weight,
    ) {
        self.totals[index(hits.lane)].bytes += weight.value;
        self.ledger.spread(
            with_cause(hits.key, hits.lane),
            from_ns,
            to_ns,
            Weight { value: 0.0, ..weight },
        );
    }

    /// Takes each CPU sample of a thread, with the slow path that it fell into if no probe is
    /// timing that.
    pub fn add_cpu_sample(
        &mut self,
        thread: ThreadId,
        slow: Option<(Lane, StackId)>,
        at_ns: u64,
        period_ns: u64,
    ) {
        let sampled = self.sampled.entry(thread).or_default();
        sampled.samples += 1;
        let earlier = sampled.run.take();
        let Some((lane, stack)) = slow else { return };
        let key = with_cause(Key::plain(thread, stack), lane);
        // A thread that slept in between may have run anything.
        let unbroken =
            |run: &Run| run.key == key && at_ns.saturating_sub(run.last_ns) < 8 * period_ns;
        let (samples, length_ns) =
            earlier.filter(unbroken).map_or((0, 0), |run| (run.samples, run.length_ns));
        let run = *sampled.run.insert(Run {
            key,
            samples: samples + 1,
            length_ns: length_ns + period_ns,
            last_ns: at_ns,
        });
        let (count, longest) = sampled.stacks.entry(key).or_insert((0, run));
        *count += 1;
        if run.length_ns > longest.length_ns {
            *longest = run;
        }
        self.ledger.add(key, at_ns, Weight { count: 0.0, ..Weight::seen(1, period_ns) });
        self.mark_sampled(lane);
    }

    /// The longest call that samples prove. Many short calls make runs too, by chance.
    fn longest_run(&self, id: SlowPathId) -> Option<(u64, StackId)> {
        let runs = self.sampled.values().flat_map(|thread| {
            thread.stacks.values().filter(|(count, run)| {
                let share = (count - u64::from(run.samples)) as f64 / thread.samples as f64;
                let by_chance = thread.samples as f64 * share.powi(run.samples as i32);
                run.samples >= SHORTEST_RUN && by_chance < CHANCE_RUNS
            })
        });
        let own = runs.filter(|(_, run)| run.key.cause == Cause::SlowPath(id));
        own.map(|(_, run)| (run.length_ns, run.key.stack)).max()
    }

    /// `status` says how each stands if it was never sampled, and why.
    pub fn list(&self, status: impl Fn(Lane) -> (SlowPathStatus, Option<String>)) -> Vec<SlowPath> {
        let path = |(lane, name): (Lane, &str)| {
            let totals = self.totals[index(lane)];
            let longest = totals.longest.max(self.longest_run(SlowPathId(index(lane) as u32)));
            let (status, note) = match (totals.sampled, longest) {
                (true, _) => (SlowPathStatus::Sampled, None),
                (false, Some(_)) => (SlowPathStatus::Traced, None),
                (false, None) => status(lane),
            };
            SlowPath {
                name: name.to_owned(),
                status,
                note,
                max_ns: longest.map_or(0, |(ns, _)| ns),
                max_stack: longest.map(|(_, stack)| stack),
                bytes: totals.bytes as u64,
                ..SlowPath::default()
            }
        };
        PATHS.map(path).to_vec()
    }
}
