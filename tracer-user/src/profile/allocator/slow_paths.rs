//! The time in each slow path: from its probes while they stay armed, else from CPU samples.

use super::windows::Counted;
use crate::capture::{
    Cause, Request, SlowPath, SlowPathId, SlowPathStatus, Span, StackId, ThreadId,
};
use crate::observation::Call;
use crate::profile::estimate::Weight;
use crate::profile::weights::{Key, Weights};
use rustc_hash::FxHashMap;
use stalltrace_common::control::Probe;

/// In the order of their ids.
const PATHS: [Probe; 6] =
    [Probe::Consolidate, Probe::Trim, Probe::Brk, Probe::Mmap, Probe::Munmap, Probe::Madvise];

/// A run of samples is taken for one long call if chance would give fewer such runs than this.
const CHANCE_RUNS: f64 = 0.02;
const MOST_PAUSES: usize = 16;

fn index(probe: Probe) -> usize {
    probe as usize - Probe::Consolidate as usize
}

pub fn slow_path_cause(probe: Probe) -> Cause {
    Cause::SlowPath(SlowPathId(index(probe) as u32))
}

#[derive(Clone, Copy, Default)]
struct Totals {
    sampled: bool,
    longest: Option<(u64, StackId)>,
    bytes: f64,
    calls_variance: f64,
}

/// One consolidation, or a run of CPU samples in what may be one.
#[derive(Clone, Copy)]
pub struct Pause {
    pub thread: ThreadId,
    /// When the one before it ended, as far as that was seen.
    pub previous_ns: u64,
    pub start_ns: u64,
    pub length_ns: u64,
}

struct Open {
    key: Key,
    call: Call,
    /// The time of slow paths that it called, and of their probes.
    inner_ns: u64,
    /// That of those which CPU samples have timed.
    sampled_ns: u64,
}

#[derive(Clone, Copy)]
struct Run {
    key: Key,
    samples: u32,
    length_ns: u64,
    first_ns: u64,
    last_ns: u64,
}

impl Run {
    /// From its first sample to its last, on the CPU.
    fn least_ns(&self) -> u64 {
        self.length_ns - self.length_ns / u64::from(self.samples)
    }
}

/// One thread's CPU samples.
#[derive(Default)]
struct Sampled {
    samples: u64,
    /// For each slow stack: its samples, and its longest run.
    stacks: FxHashMap<Key, (u64, Run)>,
}

impl Sampled {
    fn add(&mut self, samples: u64, run: Run) {
        let (count, longest) = self.stacks.entry(run.key).or_insert((0, run));
        *count += samples;
        if run.length_ns > longest.length_ns {
            *longest = run;
        }
    }
}

/// The calls, and the runs of samples, that each thread is in.
#[derive(Default)]
pub struct SlowPaths {
    open: FxHashMap<ThreadId, Vec<Open>>,
    runs: FxHashMap<ThreadId, Run>,
    /// When each arena was last consolidated, by address space and address.
    timed_merges: FxHashMap<(u32, u64), u64>,
    /// A sample does not tell the arena. For each thread: its last such sample before its latest run
    /// of them, and its last of all.
    sampled_merges: FxHashMap<ThreadId, [u64; 2]>,
}

impl SlowPaths {
    pub fn enter(&mut self, sums: &mut SlowPathSums, key: Key, call: &Call, at_ns: u64) {
        let key = key.because(slow_path_cause(call.probe));
        let open = self.open.entry(key.thread).or_default();
        // None calls itself, so an open one was disarmed before its exit.
        open.retain(|open| open.call.probe != call.probe);
        open.push(Open { key, call: *call, inner_ns: 0, sampled_ns: 0 });
        sums.weights.add(key, at_ns, Weight::seen(1, 0));
        sums.totals[index(call.probe)].bytes += call.size_bytes as f64;
    }

    /// The entry's trap ends, and the exit's begins, between the two times: about one trap in all.
    pub fn leave(&mut self, sums: &mut SlowPathSums, exit: &Call, at_ns: u64) -> Option<Span> {
        let open = self.open.get_mut(&exit.thread)?;
        let Open { key, call, inner_ns, sampled_ns } =
            open.remove(open.iter().position(|o| o.call.probe == exit.probe)?);
        if call.generation != exit.generation {
            return None;
        }
        let wall_ns = exit.at_ns.saturating_sub(call.at_ns);
        let on_cpu_ns = wall_ns.saturating_sub(exit.off_cpu_since(&call));
        if let Some(outer) = open.last_mut() {
            outer.inner_ns += on_cpu_ns + u64::from(exit.traps_ns[1]);
        }
        // Views add up, so time in an inner slow path is that one's alone.
        let own_ns = on_cpu_ns.saturating_sub(u64::from(exit.traps_ns[0]) + inner_ns);
        let start_ns = at_ns.saturating_sub(wall_ns);
        let unsampled = Weight::seen(0, own_ns.saturating_sub(sampled_ns));
        sums.weights.spread(key, (start_ns, at_ns), unsampled);
        let longest = &mut sums.totals[index(exit.probe)].longest;
        *longest = (*longest).max(Some((own_ns, key.stack)));
        let Key { thread, stack, cause, .. } = key;
        if exit.probe == Probe::Consolidate {
            let arena = (call.address_space, call.pointer);
            let previous_ns = self.timed_merges.insert(arena, at_ns).unwrap_or(0);
            sums.add_pause(Pause { thread, previous_ns, start_ns, length_ns: own_ns });
        }
        let (duration_ns, stack) = (wall_ns, Some(stack));
        Some(Span { thread, start_ns, duration_ns, cause, stack, ..Span::default() })
    }

    /// Takes each CPU sample of a thread, with the slow path that it fell into if no probe is
    /// timing that.
    pub fn add_cpu_sample(
        &mut self,
        sums: &mut SlowPathSums,
        (thread, request): (ThreadId, Request),
        slow: Option<(Probe, StackId)>,
        at_ns: u64,
        period_ns: u64,
    ) {
        let sampled = sums.sampled.entry(thread).or_default();
        sampled.samples += 1;
        let earlier = self.runs.remove(&thread);
        let Some((probe, stack)) = slow else { return };
        let key = Key::plain(thread, stack).because(slow_path_cause(probe));
        let outer = self.open.get_mut(&thread).into_iter().flatten();
        outer.for_each(|outer| outer.sampled_ns += period_ns);
        // A thread that slept in between may have run anything.
        let unbroken =
            |run: &Run| run.key == key && at_ns.saturating_sub(run.last_ns) < 8 * period_ns;
        let new = Run { key, samples: 0, length_ns: 0, first_ns: at_ns, last_ns: at_ns };
        let Run { samples, length_ns, first_ns, .. } = earlier.filter(unbroken).unwrap_or(new);
        let (samples, length_ns) = (samples + 1, length_ns + period_ns);
        let run = Run { samples, length_ns, first_ns, ..new };
        self.runs.insert(thread, run);
        sampled.add(1, run);
        if probe == Probe::Consolidate {
            let merges = self.sampled_merges.entry(thread).or_default();
            *merges = [merges[usize::from(samples == 1)], at_ns];
            sums.add_pause(Pause { thread, previous_ns: merges[0], start_ns: first_ns, length_ns });
        }
        sums.weights.add(key.serving(request), at_ns, Weight::time(period_ns).inferred());
        sums.mark_sampled(probe);
    }
}

/// An epoch's part.
#[derive(Default)]
pub struct SlowPathSums {
    pub weights: Weights,
    totals: [Totals; PATHS.len()],
    sampled: FxHashMap<ThreadId, Sampled>,
    /// The longest, in order of length.
    pauses: Vec<Pause>,
}

impl SlowPathSums {
    pub(super) fn merge(&mut self, other: &SlowPathSums) {
        self.weights.merge(&other.weights);
        for (sum, part) in self.totals.iter_mut().zip(other.totals) {
            sum.sampled |= part.sampled;
            sum.longest = sum.longest.max(part.longest);
            sum.bytes += part.bytes;
            sum.calls_variance += part.calls_variance;
        }
        other.pauses.iter().for_each(|pause| self.add_pause(*pause));
        for (thread, part) in &other.sampled {
            let sum = self.sampled.entry(*thread).or_default();
            sum.samples += part.samples;
            part.stacks.values().for_each(|(samples, run)| sum.add(*samples, *run));
        }
    }

    /// A run takes the place of its own beginning.
    fn add_pause(&mut self, pause: Pause) {
        self.pauses.retain(|old| (old.thread, old.start_ns) != (pause.thread, pause.start_ns));
        self.pauses
            .insert(self.pauses.partition_point(|old| old.length_ns >= pause.length_ns), pause);
        self.pauses.truncate(MOST_PAUSES);
    }

    pub fn pauses(&self) -> &[Pause] {
        &self.pauses
    }

    pub(super) fn mark_sampled(&mut self, probe: Probe) {
        self.totals[index(probe)].sampled = true;
        self.weights.estimated = true;
    }

    /// Calls that windows counted.
    pub(super) fn add_estimate(
        &mut self,
        hits: Counted,
        span_ns: (u64, u64),
        weight: Weight,
        bytes: f64,
    ) {
        self.totals[index(hits.probe)].bytes += bytes;
        self.add_noise(hits.probe, weight);
        let key = hits.key.because(slow_path_cause(hits.probe));
        self.weights.spread(key, span_ns, weight);
    }

    pub(super) fn add_noise(&mut self, probe: Probe, calls: Weight) {
        self.totals[index(probe)].calls_variance += f64::from(calls.variance);
    }

    /// The longest call that samples prove. Many short calls make runs too, by chance.
    fn longest_run(&self, cause: Cause) -> Option<(u64, StackId)> {
        let runs = self.sampled.values().flat_map(|thread| {
            thread.stacks.values().filter(|(count, run)| {
                let share =
                    (count + 1 - u64::from(run.samples).min(*count)) as f64 / thread.samples as f64;
                thread.samples as f64 * share.powi(run.samples as i32) < CHANCE_RUNS
            })
        });
        let own = runs.filter(|(_, run)| run.key.cause == cause);
        own.map(|(_, run)| (run.least_ns(), run.key.stack)).max()
    }

    /// `fallbacks` say how each stands if none of its calls was seen, and why.
    pub fn list(&self, fallbacks: &[(Probe, SlowPathStatus, Option<String>)]) -> Vec<SlowPath> {
        let path = |probe: Probe| {
            let totals = self.totals[index(probe)];
            let longest = totals.longest.max(self.longest_run(slow_path_cause(probe)));
            let (status, note) = match fallbacks.iter().find(|(own, ..)| *own == probe) {
                _ if totals.sampled => (SlowPathStatus::Sampled, None),
                _ if longest.is_some() => (SlowPathStatus::Traced, None),
                Some((_, status, note)) => (*status, note.clone()),
                None => (SlowPathStatus::NotFound, None),
            };
            SlowPath {
                name: probe.name().to_owned(),
                status,
                note,
                calls_error: (totals.calls_variance > 0.0)
                    .then(|| totals.calls_variance.sqrt() as u64),
                max_ns: longest.map_or(0, |(ns, _)| ns),
                max_stack: longest.map(|(_, stack)| stack),
                bytes: totals.bytes as u64,
                ..SlowPath::default()
            }
        };
        PATHS.map(path).to_vec()
    }
}
