//! Scales a process's allocations to the bytes that jemalloc itself has counted.

use crate::capture::ThreadId;
use crate::profile::estimate::Weight;
use crate::profile::stacks::NOT_SAMPLED;
use crate::profile::weights::{Key, Weights};
use std::ops::Range;

/// The estimates of all sites err together by about this, as a logarithm.
const COMMON_ERROR: f64 = 0.25;
/// A count that is further from the estimate than this factor has bytes that no sample saw.
const GREATEST_FACTOR: f64 = 2.0;

/// What jemalloc counts for a request. Its classes are 16 bytes apart, and then four to each doubling.
fn size_class(size_bytes: f64) -> f64 {
    let step = (size_bytes.max(1.0).log2().ceil() - 3.0).exp2().max(16.0);
    if size_bytes <= 8.0 { 8.0 } else { (size_bytes / step - 1e-6).ceil() * step }
}

fn rounded_bytes(weight: Weight) -> f64 {
    if weight.value > 0.0 { weight.count * size_class(weight.value / weight.count) } else { 0.0 }
}

/// Makes the bytes of some threads sum to `bytes`. What their estimates are short of it, their calls
/// are short too, as far as the noise of a few large blocks does not explain it.
pub fn fit(
    [counted, estimated]: [&mut Weights; 2],
    is_own: impl Fn(ThreadId) -> bool,
    bytes: f64,
    span_ns: &Range<u64>,
) {
    let rows = |weights: &Weights| -> Vec<_> {
        weights.rows().filter(|row| is_own(row.0.thread)).collect()
    };
    let (exact, estimates) = (rows(counted), rows(estimated));
    let [exact_bytes, estimated_bytes] =
        [&exact, &estimates].map(|rows| rows.iter().map(|row| rounded_bytes(row.2)).sum::<f64>());
    let Some((Key { thread, .. }, ..)) = estimates.first().filter(|_| estimated_bytes > 0.0) else {
        return;
    };
    let all = Weight::sum(estimates.iter().map(|row| row.2));
    let noise = f64::from(all.variance).sqrt() / (all.count + all.value);
    let greatest = GREATEST_FACTOR * (2.0 * noise.min(1.0)).exp();
    let factor = ((bytes - exact_bytes) / estimated_bytes).max(1.0 / greatest);
    let is_explained = factor <= greatest;
    let factor = if is_explained { factor } else { 1.0 };
    let for_calls = factor.powf(COMMON_ERROR.powi(2) / (COMMON_ERROR.powi(2) + noise.powi(2)));

    // The rounding is shared out evenly, so that sites keep their shares of what was asked for.
    let asked_bytes = exact.iter().map(|row| row.2.value).sum::<f64>() + factor * all.value;
    let seen_bytes = if is_explained { bytes } else { exact_bytes + estimated_bytes };
    for (weights, for_calls, for_bytes) in
        [(counted, 1.0, 1.0), (&mut *estimated, for_calls, factor)]
    {
        weights.update(|key, weight| match is_own(key.thread) {
            true => weight.scaled(for_calls, for_bytes * seen_bytes / asked_bytes),
            false => weight,
        });
    }
    let unseen = Weight { value: bytes - seen_bytes, observations: 1, ..Weight::default() };
    estimated.spread(Key::plain(*thread, NOT_SAMPLED), (span_ns.start, span_ns.end), unseen);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::StackId;

    /// After 1,000 estimated calls for 24 bytes each, and one counted for 8,000: the calls and bytes of those, and
    /// the bytes without a stack.
    fn fitted(bytes: f64) -> [f64; 4] {
        let [mut counted, mut estimated] =
            [(8, 1, 8000), (9, 1000, 24_000)].map(|(stack, calls, bytes)| {
                let mut weights = Weights::default();
                weights.add(Key::plain(ThreadId(0), StackId(stack)), 0, Weight::seen(calls, bytes));
                weights
            });
        fit([&mut counted, &mut estimated], |_| true, bytes, &(0..1));
        estimated.merge(&counted);
        let of = |stack| {
            Weight::sum(estimated.rows().filter(|row| row.0.stack == stack).map(|row| row.2))
        };
        [of(StackId(9)).count, of(StackId(9)).value, of(StackId(8)).value, of(NOT_SAMPLED).value]
            .map(f64::round)
    }

    #[test]
    fn the_count_corrects_the_calls_but_not_by_its_rounding() {
        assert_eq!(fitted(8192.0 + 32_000.0), [1000.0, 30_144.0, 10_048.0, 0.0]);
        assert_eq!(fitted(8192.0 + 48_000.0)[0], 1500.0);
    }

    #[test]
    fn bytes_that_no_sample_explains_are_given_to_no_site() {
        assert_eq!(fitted(1e6), [1000.0, 30_144.0, 10_048.0, 959_808.0]);
    }
}
