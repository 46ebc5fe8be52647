//! Fits the sampled holders of each lock to the time that was waited for it, slice by slice.

use crate::capture::{Cause, LockId};
use crate::profile::weights::{Key, Weight, Weights};
use std::collections::BTreeMap;

/// A slice in which no release of a lock was sampled takes the holders of the nearest that has one.
pub fn to_waits(
    mut holders: Weights,
    off_cpu: &Weights,
    lock_of: impl Fn(Cause) -> Option<LockId>,
) -> Weights {
    holders.match_slices(off_cpu.slice_ns());
    let mut sampled = BTreeMap::<(LockId, u64), Vec<(Key, Weight)>>::new();
    for (key, at_ns, weight) in holders.rows().filter(|(.., weight)| weight.value > 0.0) {
        let Some(lock) = lock_of(key.cause) else { continue };
        sampled.entry((lock, at_ns)).or_default().push((key, weight));
    }
    let mut waited_ns = BTreeMap::<(LockId, u64), f64>::new();
    for (key, at_ns, weight) in off_cpu.rows() {
        let Some(lock) = lock_of(key.cause) else { continue };
        *waited_ns.entry((lock, at_ns - at_ns % holders.slice_ns())).or_default() += weight.value;
    }

    let mut fitted = holders.map(|_, _| None);
    for ((lock, at_ns), wait_ns) in waited_ns {
        let before = sampled.range((lock, 0)..(lock, at_ns)).next_back();
        let after = sampled.range((lock, at_ns)..=(lock, u64::MAX)).next();
        let nearest = after.into_iter().chain(before).min_by_key(|((_, ns), _)| ns.abs_diff(at_ns));
        let Some((&(_, own_ns), rows)) = nearest else { continue };
        let factor = wait_ns / rows.iter().map(|(_, weight)| weight.value).sum::<f64>();
        for (key, weight) in rows {
            let observations = if own_ns == at_ns { weight.observations } else { 0 };
            fitted.add(*key, at_ns, Weight { observations, ..weight.times(factor) });
        }
    }
    fitted
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::budget::FIRST_SLICE_NS;
    use crate::capture::{StackId, ThreadId};

    /// Of one lock, from stacks, slices and times.
    fn weights(rows: &[(u32, u64, u64)]) -> Weights {
        let mut weights = Weights::default();
        for &(stack, slice, ns) in rows {
            let key =
                Key { cause: Cause::Lock(LockId(0)), ..Key::plain(ThreadId(0), StackId(stack)) };
            weights.add(key, slice * FIRST_SLICE_NS, Weight::seen(1, ns));
        }
        weights
    }

    #[test]
    fn one_long_hold_keeps_its_own_time_among_short_ones_that_were_seldom_sampled() {
        let waits = weights(&[(9, 0, 100), (9, 1, 100), (9, 4, 5000), (9, 8, 100)]);
        let holders = weights(&[(1, 0, 10), (2, 4, 5000), (1, 7, 10)]);
        let fitted = to_waits(holders, &waits, |_| Some(LockId(0))).into_table(FIRST_SLICE_NS);
        let rows: Vec<_> = fitted.samples.iter().map(|s| (s.stack.0, s.slice, s.value)).collect();
        assert_eq!(rows, [(1, 0, 100), (1, 1, 100), (1, 8, 100), (2, 4, 5000)]);
    }
}
