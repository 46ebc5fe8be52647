//! A better bound for tight loops. A probe slows such a loop a hundredfold, so a window flattens it.
//! CPU samples do not, and the time that they find in `malloc`'s fast path takes so many calls.

use crate::capture::{StackId, ThreadId};
use crate::profile::weights::{Weight, Weights};
use rustc_hash::FxHashMap;

/// In a tight loop, whose memory is in the cache, the fast path takes less than this.
const SLOWEST_FAST_PATH_NS: f64 = 30.0;

/// The samples, and their time, by the stack that the probe on `malloc` sees.
#[derive(Default)]
pub struct FastPaths(FxHashMap<(ThreadId, StackId), (f64, f64)>);

impl FastPaths {
    pub fn merge(&mut self, other: &FastPaths) {
        other.0.iter().for_each(|(key, part)| self.add(*key, *part));
    }

    pub fn add_cpu_sample(&mut self, thread: ThreadId, stack: StackId, period_ns: u64) {
        self.add((thread, stack), (1.0, period_ns as f64));
    }

    fn add(&mut self, key: (ThreadId, StackId), (samples, time_ns): (f64, f64)) {
        let sum = self.0.entry(key).or_default();
        *sum = (sum.0 + samples, sum.1 + time_ns);
    }

    pub fn raise_bounds(&self, allocations: &mut Weights) {
        let mut stacks = FxHashMap::<_, (f64, bool)>::default();
        for (key, _, weight) in allocations.rows() {
            let (calls, is_dense) = stacks.entry((key.thread, key.stack)).or_default();
            (*calls, *is_dense) = (*calls + weight.count, *is_dense || weight.lower_bound);
        }
        *allocations = allocations.map(|key, weight| {
            let (calls, is_dense) = stacks[&(key.thread, key.stack)];
            let (samples, time_ns) =
                self.0.get(&(key.thread, key.stack)).copied().unwrap_or((1.0, 0.0));
            let sure_ns = time_ns * (1.0 - 2.0 / samples.sqrt());
            let factor = sure_ns / SLOWEST_FAST_PATH_NS / calls;
            let raised = Weight { lower_bound: true, ..weight.times(factor) };
            Some((key, if is_dense && factor > 1.0 { raised } else { weight }))
        });
    }
}
