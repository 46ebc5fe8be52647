//! Weighs windows by how much of the CPU time was like theirs.
//!
//! A few dozen windows fall unevenly among a program's phases, but a thousand CPU samples do not. So each sample
//! goes to the windows that were held beside samples of the same code.

use super::windows::Settled;
use crate::capture::StackId;
use crate::observation::HitKind;
use crate::profile::weights::add_all;
use rustc_hash::FxHashMap;

/// More are even enough as they are.
const MOST_WINDOWS: usize = 256;
/// A window in which the target ran for less of the time says little of what the code beside it does.
const LEAST_BUSY_SHARE: f64 = 0.5;

#[derive(Clone)]
struct Window {
    /// The CPU time that it stands for, by its period.
    busy_ns: f64,
    /// The CPU samples just before and after it. None if it is to keep its weight.
    beside: Vec<StackId>,
    /// Its estimates of calls and bytes.
    stacks: Vec<(StackId, [f64; 2])>,
}

#[derive(Default)]
pub struct Strata {
    count: usize,
    windows: Vec<Window>,
    /// In the periods of those that have samples beside them.
    cpu_ns: FxHashMap<StackId, f64>,
}

impl Strata {
    pub fn merge(&mut self, other: &Strata) {
        if self.has_room_for(other.count) {
            self.windows.extend_from_slice(&other.windows);
            add_all(&mut self.cpu_ns, &other.cpu_ns, usize::MAX);
        }
    }

    /// Counts them, and forgets all else once they are too many.
    fn has_room_for(&mut self, windows: usize) -> bool {
        self.count += windows;
        if self.count > MOST_WINDOWS {
            *self = Strata { count: self.count, ..Strata::default() };
        }
        self.count <= MOST_WINDOWS
    }

    pub fn add_window(&mut self, window: &Settled) {
        if window.span_ns == 0 || !self.has_room_for(1) {
            return;
        }
        let busy: f64 = window.cpus.iter().map(|cpu| cpu.busy_ns / cpu.free_ns).sum();
        let calls =
            window.hits.iter().filter(|own| matches!(own.hits.kind, HitKind::Allocation(_)));
        let estimates = calls.map(|own| (own.hits.key.stack, own.estimate()));
        let is_weighed = busy >= LEAST_BUSY_SHARE && !window.beside.is_empty();
        for sample in window.samples.iter().filter(|_| is_weighed) {
            *self.cpu_ns.entry(sample.stack).or_default() += sample.period_ns as f64;
        }
        self.windows.push(Window {
            busy_ns: busy * window.span_ns as f64,
            beside: if is_weighed { window.beside.clone() } else { Vec::new() },
            stacks: estimates.map(|(stack, own)| (stack, [own.count, own.value])).collect(),
        });
    }

    /// By how much to multiply each window. Together they stand for the same CPU time as before.
    fn weights<I: Iterator<Item = u32>>(&self, nodes: impl Fn(StackId) -> I) -> Vec<f64> {
        // For each node: the windows beside a sample in or under it, with the time that this stands for.
        let mut strata = FxHashMap::<u32, Vec<(usize, f64)>>::default();
        for (index, Window { busy_ns, beside, .. }) in self.windows.iter().enumerate() {
            for node in beside.iter().flat_map(|stack| nodes(*stack)) {
                strata.entry(node).or_default().push((index, busy_ns / beside.len() as f64));
            }
        }
        let mut times = FxHashMap::<u32, f64>::default();
        for (stack, cpu_ns) in &self.cpu_ns {
            if let Some(node) = nodes(*stack).find(|node| strata.contains_key(node)) {
                *times.entry(node).or_default() += cpu_ns;
            }
        }
        let mut like_ns = vec![0.0; self.windows.len()];
        for (node, cpu_ns) in times {
            let all_ns: f64 = strata[&node].iter().map(|(_, own_ns)| own_ns).sum();
            for (index, own_ns) in &strata[&node] {
                like_ns[*index] += cpu_ns * own_ns / all_ns;
            }
        }
        let windows = || self.windows.iter().zip(&like_ns);
        let busy_ns: f64 = windows().filter(|own| *own.1 > 0.0).map(|own| own.0.busy_ns).sum();
        let scale = busy_ns / like_ns.iter().sum::<f64>();
        let weight = |(window, like_ns): (&Window, &f64)| scale * like_ns / window.busy_ns;
        windows().map(|own| if *own.1 > 0.0 { weight(own) } else { 1.0 }).collect()
    }

    /// By how much to multiply each stack's calls and bytes. `nodes` gives a stack's frames, from the
    /// innermost, each of which stands for its callers too.
    pub fn factors<I: Iterator<Item = u32>>(
        &self,
        nodes: impl Fn(StackId) -> I,
    ) -> FxHashMap<StackId, [f64; 2]> {
        let mut sums = FxHashMap::<StackId, [(f64, f64); 2]>::default();
        for (window, weight) in self.windows.iter().zip(self.weights(nodes)) {
            for (stack, amounts) in &window.stacks {
                for ((weighed, all), own) in sums.entry(*stack).or_default().iter_mut().zip(amounts)
                {
                    (*weighed, *all) = (*weighed + weight * own, *all + own);
                }
            }
        }
        let factor = |(weighed, all): (f64, f64)| if all > 0.0 { weighed / all } else { 1.0 };
        sums.into_iter().map(|(stack, sums)| (stack, sums.map(factor))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The factors of windows, each with its length and the samples beside it, and an allocating stack of
    /// its own. A sample's stack is a call under a common root.
    fn factors(windows: &[(f64, &[u32])], cpu_ns: &[(u32, u64)]) -> Vec<f64> {
        let mut strata = Strata::default();
        for (index, &(busy_ns, beside)) in (0..).zip(windows) {
            let beside = beside.iter().copied().map(StackId).collect();
            let stacks = vec![(StackId(index), [busy_ns, 0.0])];
            strata.merge(&Strata {
                count: 1,
                windows: vec![Window { busy_ns, beside, stacks }],
                ..Strata::default()
            });
        }
        strata.cpu_ns =
            cpu_ns.iter().map(|&(stack, own_ns)| (StackId(stack), own_ns as f64)).collect();
        let factors = strata.factors(|stack| [stack.0, 0].into_iter());
        let factor = |index| factors.get(&StackId(index)).map_or(1.0, |own| own[0]);
        (0..windows.len() as u32).map(|index| (factor(index) * 100.0).round() / 100.0).collect()
    }

    #[test]
    fn a_phase_that_had_too_many_windows_counts_for_its_own_time() {
        let windows = [(10.0, &[1][..]), (10.0, &[1]), (10.0, &[1]), (10.0, &[2]), (10.0, &[])];
        assert_eq!(factors(&windows, &[(1, 30), (2, 90)]), [0.33, 0.33, 0.33, 3.0, 1.0]);
    }

    #[test]
    fn code_that_no_window_was_beside_changes_nothing() {
        assert_eq!(factors(&[(30.0, &[1]), (10.0, &[2])], &[(1, 3), (2, 1), (3, 900)]), [1.0; 2]);
    }

    #[test]
    fn the_window_of_a_burst_does_not_stand_for_the_code_before_it() {
        assert_eq!(factors(&[(990.0, &[1]), (10.0, &[1, 2])], &[(1, 995), (2, 5)]), [1.0; 2]);
    }

    #[test]
    fn many_windows_are_forgotten() {
        let mut windows = vec![(10.0, &[1][..]); MOST_WINDOWS];
        windows.push((10.0, &[2]));
        assert_eq!(factors(&windows, &[(1, 1), (2, 9)]), [1.0; MOST_WINDOWS + 1]);
    }
}
