//! Fits the sampled holders of each lock to the time that was waited for it, slice by slice.

use crate::capture::{Cause, LockId};
use crate::profile::weights::{Key, Weight, Weights};
use std::collections::BTreeMap;

/// Waits may be booked a slice later than their releases, so a release counts for the nearest slice
/// that has waits. One that then has no release takes the holders of the nearest that has.
pub fn to_waits(
    mut holders: Weights,
    off_cpu: &Weights,
    lock_of: impl Fn(Cause) -> Option<LockId>,
) -> Weights {
    holders.match_slices(off_cpu.slice_ns());
    let mut waited_ns = BTreeMap::<(LockId, u64), f64>::new();
    for (key, at_ns, weight) in off_cpu.rows() {
        let Some(lock) = lock_of(key.cause) else { continue };
        *waited_ns.entry((lock, at_ns - at_ns % holders.slice_ns())).or_default() += weight.value;
    }

    let mut sampled = BTreeMap::<(LockId, u64), Vec<(Key, Weight)>>::new();
    for (key, at_ns, weight) in holders.rows().filter(|(.., weight)| weight.value > 0.0) {
        if let Some(slice) = lock_of(key.cause).and_then(|lock| nearest(&waited_ns, lock, at_ns)) {
            sampled.entry(slice).or_default().push((key, weight));
        }
    }

    let mut fitted = holders.map(|_, _| None);
    for ((lock, at_ns), wait_ns) in waited_ns {
        let Some((_, own_ns)) = nearest(&sampled, lock, at_ns) else { continue };
        let rows = &sampled[&(lock, own_ns)];
        let factor = wait_ns / rows.iter().map(|(_, weight)| weight.value).sum::<f64>();
        for (key, weight) in rows {
            let observations = if own_ns == at_ns { weight.observations } else { 0 };
            fitted.add(*key, at_ns, Weight { observations, ..weight.times(factor) });
        }
    }
    fitted
}

fn nearest<T>(
    slices: &BTreeMap<(LockId, u64), T>,
    lock: LockId,
    at_ns: u64,
) -> Option<(LockId, u64)> {
    let before = slices.range((lock, 0)..(lock, at_ns)).next_back();
    let after = slices.range((lock, at_ns)..=(lock, u64::MAX)).next();
    after
        .into_iter()
        .chain(before)
        .map(|(slice, _)| *slice)
        .min_by_key(|(_, ns)| ns.abs_diff(at_ns))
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
