//! The calls of tight loops, from CPU samples.
//!
//! A probe slows such a loop a hundredfold, so a window tells only that it is one, and its sizes. Samples
//! do not slow it, and in a warm loop a call takes much the same time in any program.

use super::calibration::Calibration;
use super::windows::Counted;
use crate::capture::StackId;
use crate::observation::HitKind;
use crate::profile::estimate::Weight;
use crate::profile::weights::{Key, Weights, add_all};
use derive_more::AddAssign;
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// What a call takes, in units of the tracer's own `malloc` and `free` of one small block on this machine:
/// in the entry point itself, but for atomic instructions, and in all if it goes to an arena.
const ENTRY_COST: f64 = 0.37;
const ARENA_COST: f64 = 2.7;
const RELEASE_COST: f64 = 1.2;
/// The factors by which those differ between programs. A release often misses the cache.
const ALLOCATION_MARGIN: f64 = 1.5;
const RELEASE_MARGIN: f64 = 4.0;
/// Calls that no window saw may be warm, or many times slower.
const UNSEEN_SLOWDOWN: f64 = 3.0;
const UNSEEN_MARGIN: f64 = 5.0;
/// The smallest there are, so that a count by page faults is never too high.
const PAGE_BYTES: f64 = 4096.0;
/// So many samples tell as much as that count.
const SAMPLES_AS_PAGES: f64 = 20.0;
/// What an entry point takes in a large program whose calls are dense, and yet no tight loop. The error of
/// that, as a logarithm, grows by one with each such gap between the calls, since the code cools.
const DENSE_ENTRY_COST: f64 = 0.6;
const DENSE_ERROR: f64 = 0.25;
const COOLING_GAP_COST: f64 = 300.0;
/// That of the windows, for a loop that has too few samples.
const WINDOW_MARGIN: f64 = 2.5;
const MOST_LEADERS: usize = 8;
/// With this many, samples tell more than windows that agree with them.
const ENOUGH_SAMPLES: f64 = 8.0;
const FEWEST_SAMPLES: f64 = 3.0;
/// If this share of its hits were deep in it, a loop is longer than a window, and one sample tells more.
const LONG_LOOP_SHARE: f64 = 0.9;

/// What CPU samples and windows found of some stacks.
#[derive(Clone, Copy, Default, AddAssign)]
struct Found {
    samples: f64,
    time_ns: f64,
    /// The part of it in the entry point itself.
    entry_ns: f64,
    /// Page faults inside the allocator.
    faults: f64,
    hits: f64,
    tight_hits: f64,
    bytes: f64,
    /// The windows' estimate.
    calls: f64,
}

/// How time is turned into calls.
#[derive(Clone, Copy)]
pub struct CallCosts {
    /// One `malloc` and `free` of the tracer's own.
    pub pair_ns: f64,
    pub are_releases: bool,
}

impl Found {
    /// The blocks that fit into the pages which the allocator touched for the first time.
    fn fresh_blocks(&self) -> f64 {
        let chunk_bytes = ((self.bytes / self.hits + 8.0) / 16.0).ceil().max(2.0) * 16.0;
        self.faults * (PAGE_BYTES / chunk_bytes).max(1.0)
    }
}

/// The calls of a loop, by its samples.
#[derive(Clone, Copy)]
struct Estimate {
    calls: f64,
    margin: f64,
    /// The share of the samples' own noise that it has.
    noise: f64,
}

impl CallCosts {
    fn margin(self) -> f64 {
        if self.are_releases { RELEASE_MARGIN } else { ALLOCATION_MARGIN }
    }

    fn calls(self, found: &Found) -> f64 {
        if self.are_releases || found.samples == 0.0 {
            return found.time_ns / (RELEASE_COST * self.pair_ns);
        }
        // Where few samples fell into the entry point, the whole time tells more.
        let by_arena = found.time_ns / (ARENA_COST * self.pair_ns);
        let by_entry = found.entry_ns / (ENTRY_COST * self.pair_ns);
        let entry_samples = found.samples * found.entry_ns / found.time_ns;
        let is_mostly_entry = found.entry_ns >= found.time_ns / 2.0;
        let least_by_entry = by_entry * (1.0 - 1.0 / entry_samples.sqrt());
        if is_mostly_entry || least_by_entry > by_arena { by_entry } else { by_arena }
    }

    /// The samples' estimate, unless the windows' is as likely.
    fn estimate(self, found: &Found) -> Option<Estimate> {
        let calls = self.calls(found);
        if found.hits == 0.0 {
            let is_fast = found.entry_ns * found.samples > (FEWEST_SAMPLES - 0.5) * found.time_ns;
            return is_fast.then_some(Estimate {
                calls: calls / UNSEEN_SLOWDOWN,
                margin: UNSEEN_MARGIN,
                noise: 1.0,
            });
        }
        // A loop that grows the heap has made at least the calls that fill its new pages. If those may be
        // all, a few samples add little to that.
        let (fresh, error) = (found.fresh_blocks(), 3.0 / found.samples.sqrt());
        let least = calls / error.hypot(self.margin().ln()).exp();
        if found.samples > 0.0 && fresh >= least.max(found.calls) && !self.are_releases {
            let noise = found.samples / (found.samples + SAMPLES_AS_PAGES);
            let calls = fresh * (calls / fresh).max(1.0).powf(noise);
            return Some(Estimate { calls, margin: self.margin(), noise });
        }
        let is_long = found.tight_hits >= LONG_LOOP_SHARE * found.hits;
        let is_better = found.samples >= ENOUGH_SAMPLES
            || (calls > 2.0 * found.calls && (is_long || found.samples >= FEWEST_SAMPLES));
        is_better.then_some(Estimate { calls, margin: self.margin(), noise: 1.0 })
    }
}

/// Of allocations, or of releases.
#[derive(Default)]
pub struct Loops {
    /// The time in the allocator over the recording, by the stacks that the probes have.
    samples: Weights,
    stacks: FxHashMap<StackId, Found>,
    /// The hits in windows, by their buckets of size.
    sizes: FxHashMap<(StackId, u8), f64>,
    /// A stack's tight hits, by the stack that had most of those in the same thread and window.
    companions: FxHashMap<(StackId, StackId), f64>,
}

impl Loops {
    pub fn merge(&mut self, other: &Loops) {
        self.samples.merge(&other.samples);
        add_all(&mut self.stacks, &other.stacks, usize::MAX);
        add_all(&mut self.companions, &other.companions, usize::MAX);
        add_all(&mut self.sizes, &other.sizes, usize::MAX);
    }

    pub fn add_cpu_sample(&mut self, key: Key, at_ns: u64, period_ns: u64, is_in_entry: bool) {
        self.samples.add(key, at_ns, Weight::time(period_ns));
        let (time_ns, entry_ns) = (period_ns as f64, period_ns as f64 * f64::from(is_in_entry));
        *self.stacks.entry(key.stack).or_default() +=
            Found { samples: 1.0, time_ns, entry_ns, ..Found::default() };
    }

    pub fn add_page_faults(&mut self, stack: StackId, faults: f64) {
        *self.stacks.entry(stack).or_default() += Found { faults, ..Found::default() };
    }

    /// Takes the hits of one window.
    pub fn add_window(&mut self, hits: &[Counted]) {
        let leaders = hits.iter().into_grouping_map_by(|own| own.key.thread);
        let leaders = leaders.max_by_key(|_, own| (own.tight, own.key.stack));
        for &Counted { key, kind, count, value, tight, .. } in hits {
            let [hits, tight_hits, mut bytes] = [count, tight, value].map(|own| own as f64);
            match kind {
                HitKind::Allocation(bucket) => {
                    *self.sizes.entry((key.stack, bucket)).or_default() += hits
                }
                _ => bytes = 0.0,
            }
            *self.stacks.entry(key.stack).or_default() +=
                Found { hits, tight_hits, bytes, ..Found::default() };
            if tight > 0 {
                *self.companions.entry((key.stack, leaders[&key.thread].key.stack)).or_default() +=
                    tight_hits;
            }
        }
    }

    /// For each stack that is in a tight loop, or that no window saw: one that stands for all of its loop.
    fn leaders(&self) -> FxHashMap<StackId, StackId> {
        let companions =
            self.companions.iter().map(|((own, other), hits)| (*own, (*hits as u64, *other)));
        let usual = companions.into_grouping_map().max();
        let leader = |stack| {
            // The way leads into a circle, whose least stack is the same for all that come to it.
            let way = std::iter::successors(Some(stack), |own| {
                Some(usual.get(own).map_or(*own, |next| next.1))
            });
            way.skip(MOST_LEADERS).take(MOST_LEADERS).min().unwrap_or(stack)
        };
        let tight = self.stacks.iter().filter(|(_, found)| found.tight_hits >= found.hits / 2.0);
        tight.map(|(stack, _)| (*stack, leader(*stack))).collect()
    }

    /// Moves the estimates of the other calls towards what their samples suggest, as far as those are surer.
    /// That matters where the calls are dense and the windows few.
    pub fn weigh_in(&self, estimates: &mut Weights, pair_ns: f64, windows: &Calibration) {
        let (leaders, mut found) = (self.leaders(), Found::default());
        let is_loop =
            |stack: &StackId| leaders.contains_key(stack) && self.stacks[stack].hits > 0.0;
        self.stacks.iter().filter(|(stack, _)| !is_loop(stack)).for_each(|(_, own)| found += *own);
        let (mut calls, mut deviations) = (0.0, FxHashMap::<u64, f64>::default());
        for (_, at_ns, own) in
            estimates.rows().filter(|row| !is_loop(&row.0.stack) && !row.2.is_zero())
        {
            calls += own.count;
            *deviations.entry(at_ns).or_default() +=
                f64::from(own.variance).sqrt() * own.count / (own.count + own.value);
        }
        let own_variance = deviations.values().map(|own| (own / calls).powi(2)).sum::<f64>();
        let own_variance = own_variance + (2.0 * windows.sparseness()).powi(2);
        let error = DENSE_ERROR + windows.gap_ns() / (COOLING_GAP_COST * pair_ns);
        let variance = error * error + found.time_ns / (found.entry_ns * found.samples);
        let ratio = found.entry_ns / (DENSE_ENTRY_COST * pair_ns) / calls;
        // Samples that say many times more have met calls that are slow, and tell little of their number.
        let variance = variance.max(ratio.ln().max(0.0).powi(2));
        let factor = ratio.powf(own_variance / (own_variance + variance));
        if factor.is_normal() {
            estimates.update(|key, own| if is_loop(&key.stack) { own } else { own.times(factor) });
        }
    }

    /// Replaces the windows' estimates of tight loops, and adds the calls that no window saw. Gives those
    /// last, each as one byte, since their sizes are not known.
    pub fn correct(&self, estimates: &mut Weights, costs: CallCosts) -> Weights {
        let (leaders, mut loops) =
            (self.leaders(), FxHashMap::<StackId, (Found, Vec<StackId>)>::default());
        for (stack, leader) in &leaders {
            let (found, stacks) = loops.entry(*leader).or_default();
            *found += self.stacks[stack];
            stacks.push(*stack);
        }
        for (key, _, weight) in estimates.rows() {
            let own = leaders.get(&key.stack).and_then(|leader| loops.get_mut(leader));
            own.into_iter().for_each(|(found, _)| found.calls += weight.count);
        }
        let sampled = loops.iter().filter_map(|(leader, (found, stacks))| {
            Some((*leader, (found, stacks, costs.estimate(found)?)))
        });
        let sampled: FxHashMap<_, _> = sampled.collect();
        let better = |stack| sampled.get(leaders.get(&stack)?).copied();
        estimates.extract(|key, _| better(key.stack).is_some());
        estimates.update(|key, weight| match leaders.contains_key(&key.stack) {
            true => weight.within(WINDOW_MARGIN),
            false => weight,
        });

        let mut unsized_calls = Weights::default();
        for (key, at_ns, time) in self.samples.rows() {
            let Some((all, stacks, Estimate { calls, margin, noise })) = better(key.stack) else {
                continue;
            };
            // The stacks of a loop share its samples, by their hits.
            for own in
                stacks.iter().map(|stack| (Key { stack: *stack, ..key }, &self.stacks[stack]))
            {
                let (key, Found { hits, bytes, .. }) = own;
                let share = if all.hits > 0.0 { hits / all.hits } else { 1.0 };
                let count = share * calls * time.value / all.time_ns;
                let value = count * bytes / hits.max(1.0);
                let variance =
                    ((noise * (count + value)).powi(2) / f64::from(time.observations)) as f32;
                estimates.add(
                    key,
                    at_ns,
                    Weight { count, value, variance, ..time }.inferred().within(margin),
                );
                if *hits == 0.0 && !costs.are_releases {
                    unsized_calls.add(
                        key,
                        at_ns,
                        Weight { value: count, lower_bound: true, ..time },
                    );
                }
            }
            estimates.estimated = true;
        }
        unsized_calls
    }

    /// The share of each stack's hits in windows that each bucket of size had.
    pub fn size_shares(&self) -> impl Iterator<Item = ((StackId, u8), f64)> {
        self.sizes.iter().map(|(key, hits)| (*key, hits / self.stacks[&key.0].hits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::ThreadId;
    use stalltrace_common::control::Probe;

    /// The millions of calls and of bytes of a stack that the windows put at a million calls, and of bytes
    /// that stand for unknown sizes. Each sample is of 5 ms.
    fn corrected([in_entry, inside]: [u64; 2], [hits, tight]: [u64; 2]) -> [f64; 3] {
        let (key, mut loops, mut estimates) =
            (Key::plain(ThreadId(0), StackId(7)), Loops::default(), Weights::default());
        (0..in_entry + inside)
            .for_each(|n| loops.add_cpu_sample(key, n << 26, 5_000_000, n < in_entry));
        if hits > 0 {
            let (probe, kind) = (Probe::Malloc, HitKind::Allocation(6));
            loops.add_window(&[Counted { key, probe, kind, count: hits, value: 40 * hits, tight }]);
            estimates.add(key, 0, Weight::seen(1_000_000, 40_000_000));
        }
        let unsized_calls = loops
            .correct(&mut estimates, CallCosts { pair_ns: 2.0 / ENTRY_COST, are_releases: false });
        let [all, unknown] =
            [estimates, unsized_calls].map(|own| Weight::sum(own.rows().map(|row| row.2)));
        [all.count, all.value, unknown.value].map(|sum| (sum / 1e6).round())
    }

    #[test]
    fn a_tight_loop_has_its_calls_from_samples_and_its_sizes_from_windows() {
        assert_eq!(corrected([20, 0], [900, 850]), [50.0, 2000.0, 0.0]);
        assert_eq!(corrected([2, 23], [900, 850]), [9.0, 343.0, 0.0]);
    }

    #[test]
    fn the_stacks_of_one_loop_share_its_samples_and_two_loops_do_not() {
        let (mut loops, mut estimates) = (Loops::default(), Weights::default());
        let key = |stack| Key::plain(ThreadId(0), StackId(stack));
        let hits = |(stack, count)| Counted {
            key: key(stack),
            probe: Probe::Malloc,
            kind: HitKind::Allocation(0),
            count,
            value: 0,
            tight: count,
        };
        for window in [&[(7, 600), (8, 200)][..], &[(9, 800)], &[(9, 800)]] {
            loops.add_window(&window.iter().copied().map(hits).collect_vec());
        }
        (0..48).for_each(|n| loops.add_cpu_sample(key(8 + u32::from(n < 8)), 0, 1000, true));
        loops.correct(&mut estimates, CallCosts { pair_ns: 1.0 / ENTRY_COST, are_releases: false });
        let calls = estimates.rows().map(|(key, _, own)| (key.stack.0, own.count.round() as u64));
        assert_eq!(calls.sorted().collect_vec(), [(7, 30_000), (8, 10_000), (9, 8000)]);
    }

    #[test]
    fn a_loop_that_grows_the_heap_is_counted_by_its_new_pages() {
        let found = Found {
            samples: 9.0,
            time_ns: 90e6,
            hits: 10.0,
            tight_hits: 10.0,
            bytes: 2000.0,
            ..Found::default()
        };
        let costs = CallCosts { pair_ns: 10.0 / ARENA_COST, are_releases: false };
        let calls = |faults| costs.estimate(&Found { faults, ..found }).unwrap().calls.round();
        assert_eq!([0.0, 13e3, 312e3, 520e3].map(calls), [9e6, 9e6, 6_916_776.0, 10_240_000.0]);
    }

    #[test]
    fn slow_calls_are_not_taken_for_many() {
        assert_eq!(corrected([20, 500], [900, 0]), [1.0, 40.0, 0.0]);
        assert_eq!(corrected([0, 500], [0, 0]), [0.0; 3]);
    }

    #[test]
    fn a_loop_that_no_window_met_is_in_both_views_and_a_stray_sample_in_neither() {
        assert_eq!(corrected([12, 0], [0, 0]), [10.0, 0.0, 10.0]);
        assert_eq!(corrected([1, 0], [0, 0]), [0.0; 3]);
    }
}
