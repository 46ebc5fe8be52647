//! A better bound for tight loops. A probe slows such a loop a hundredfold, so a window flattens it.
//! CPU samples do not, and the time that they find in `malloc`'s fast path takes so many calls.

use crate::capture::{StackId, ThreadId};
use crate::profile::estimate::Weight;
use crate::profile::weights::{Key, Weights};
use rustc_hash::FxHashMap;

/// In a tight loop, whose memory is in the cache, the fast path takes less than this.
const SLOWEST_FAST_PATH_NS: f64 = 30.0;
/// Elsewhere it can miss the cache. More time than that explains is of a loop that a window only grazed.
const COLD_SLOWDOWN: f64 = 10.0;

#[derive(Clone, Copy)]
struct Sampled {
    samples: f64,
    time_ns: f64,
    first_ns: u64,
    last_ns: u64,
}

impl Sampled {
    fn least_calls(&self) -> f64 {
        self.time_ns * (1.0 - 2.0 / self.samples.sqrt()) / SLOWEST_FAST_PATH_NS
    }
}

/// By the stack that the probe on `malloc` sees.
#[derive(Default)]
pub struct FastPaths(FxHashMap<(ThreadId, StackId), Sampled>);

impl FastPaths {
    pub fn merge(&mut self, other: &FastPaths) {
        other.0.iter().for_each(|(key, part)| self.add(*key, *part));
    }

    pub fn add_cpu_sample(&mut self, thread: ThreadId, stack: StackId, at_ns: u64, period_ns: u64) {
        let sample =
            Sampled { samples: 1.0, time_ns: period_ns as f64, first_ns: at_ns, last_ns: at_ns };
        self.add((thread, stack), sample);
    }

    fn add(&mut self, key: (ThreadId, StackId), more: Sampled) {
        let merge = |sum: &mut Sampled| {
            *sum = Sampled {
                samples: sum.samples + more.samples,
                time_ns: sum.time_ns + more.time_ns,
                first_ns: sum.first_ns.min(more.first_ns),
                last_ns: sum.last_ns.max(more.last_ns),
            }
        };
        self.0.entry(key).and_modify(merge).or_insert(more);
    }

    pub fn raise_bounds(&self, allocations: &mut Weights) {
        let mut stacks = FxHashMap::<_, (f64, bool)>::default();
        for (key, _, weight) in allocations.rows() {
            let (calls, is_dense) = stacks.entry((key.thread, key.stack)).or_default();
            (*calls, *is_dense) = (*calls + weight.count, *is_dense || weight.lower_bound);
        }
        allocations.update(|key, weight| {
            let (calls, is_dense) = stacks[&(key.thread, key.stack)];
            let sampled = self.0.get(&(key.thread, key.stack));
            let factor = sampled.map_or(0.0, Sampled::least_calls) / calls;
            let is_flattened = factor > if is_dense { 1.0 } else { COLD_SLOWDOWN };
            if is_flattened { Weight { lower_bound: true, ..weight.times(factor) } } else { weight }
        });
        // Short loops can fall between all the windows. Their sizes are not known.
        for (&(thread, stack), sampled) in &self.0 {
            let (count, span_ns) = (sampled.least_calls(), (sampled.first_ns, sampled.last_ns));
            if count > 0.0 && !stacks.contains_key(&(thread, stack)) {
                let observations = sampled.samples as u32;
                let weight = Weight { count, observations, lower_bound: true, ..Weight::default() };
                allocations.spread(Key::plain(thread, stack), span_ns, weight.inferred());
                allocations.estimated = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_that_no_window_met_gets_its_bound_and_a_stray_sample_none() {
        let (mut paths, mut allocations) = (FastPaths::default(), Weights::default());
        for sample in 0..16 {
            paths.add_cpu_sample(ThreadId(0), StackId(7), sample * 10_000_000, 3_000_000);
        }
        paths.add_cpu_sample(ThreadId(0), StackId(8), 0, 3_000_000);
        paths.raise_bounds(&mut allocations);
        assert!(allocations.rows().all(|(key, _, row)| key.stack == StackId(7) && row.lower_bound));
        assert_eq!(Weight::sum(allocations.rows().map(|row| row.2)).count.round(), 800_000.0);
    }
}
