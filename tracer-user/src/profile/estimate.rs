//! The estimator: what a sample stands for, and how an exact total is split over its samples.
//!
//! A sample that had a chance `p` of being taken stands for `1/p` events like it. Where the total is
//! known, the samples only decide the shares, so the parts always sum to it. Samples are taken to
//! be independent, so variances add.

use std::ops::{Add, AddAssign};

/// A total is given whole to one sample if it is less than this share of all the totals.
const SLIGHT_SHARE: f64 = 1.0 / 512.0;

/// A count of events and their time or bytes, with how well those are known.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub count: f64,
    pub value: f64,
    /// The part of `count + value` that was not seen where it is booked.
    pub inferred: f32,
    /// That of `count + value`.
    pub variance: f32,
    pub observations: u32,
    /// By how much the inferred part may be off however many samples it has, as the percent of a logarithm.
    pub bias_percent: u8,
    pub lower_bound: bool,
}

impl Weight {
    /// Events that were each seen.
    pub fn seen(count: u64, value: u64) -> Weight {
        let observations = count.try_into().unwrap_or(u32::MAX);
        Weight { count: count as f64, value: value as f64, observations, ..Weight::default() }
    }

    /// One observation of a time, in a table that counts no events.
    pub fn time(ns: u64) -> Weight {
        Weight { count: 0.0, ..Weight::seen(1, ns) }
    }

    /// The estimate of all the events, if these had this chance of being seen.
    pub fn sampled(self, chance: f64) -> Weight {
        self + self.standing_for(1.0 / chance - 1.0)
    }

    /// The estimate of the unseen events, if there are `others` for each of these.
    pub fn standing_for(self, others: f64) -> Weight {
        let variance = (self.count + self.value).powi(2) / f64::from(self.observations.max(1));
        Weight { variance: variance as f32, observations: 0, ..self.inferred() }.times(others)
    }

    /// The same, with none of it known for certain.
    pub fn inferred(self) -> Weight {
        Weight { inferred: (self.count + self.value) as f32, ..self }
    }

    pub fn times(self, factor: f64) -> Weight {
        let variance = (f64::from(self.variance) * factor * factor) as f32;
        Weight { variance, ..self.share(factor) }
    }

    /// With its count and its value each times a factor of its own.
    pub fn scaled(self, for_count: f64, for_value: f64) -> Weight {
        let (count, value) = (self.count * for_count, self.value * for_value);
        let factor = (count + value) / (self.count + self.value);
        Weight { count, value, ..self.times(if self.is_zero() { for_value } else { factor }) }
    }

    /// The same, if its method can err by this factor.
    pub fn within(self, factor: f64) -> Weight {
        Weight { bias_percent: (100.0 * factor.ln()).round() as u8, ..self }
    }

    /// Nothing but this much more variance for it, as a share of it.
    pub fn noise(self, deviation: f64) -> Weight {
        Weight {
            variance: (deviation * (self.count + self.value)).powi(2) as f32,
            ..Weight::default()
        }
    }

    /// A share of it. The variances of all the shares sum to its own, since they err together.
    pub fn share(self, share: f64) -> Weight {
        let [inferred, variance] = [self.inferred, self.variance].map(|own| own * share as f32);
        Weight { count: self.count * share, value: self.value * share, inferred, variance, ..self }
    }

    /// Its count alone, which is as uncertain as the whole.
    pub fn without_value(self) -> Weight {
        let share = self.count / (self.count + self.value).max(f64::MIN_POSITIVE);
        Weight { count: self.count, value: 0.0, ..self.times(share) }
    }

    pub fn is_zero(&self) -> bool {
        self.count == 0.0 && self.value == 0.0
    }

    pub fn sum(weights: impl IntoIterator<Item = Weight>) -> Weight {
        weights.into_iter().fold(Weight::default(), Weight::add)
    }
}

impl Add for Weight {
    type Output = Weight;
    fn add(self, other: Weight) -> Weight {
        Weight {
            count: self.count + other.count,
            value: self.value + other.value,
            inferred: self.inferred + other.inferred,
            variance: self.variance + other.variance,
            observations: self.observations.saturating_add(other.observations),
            bias_percent: self.bias_percent.max(other.bias_percent),
            lower_bound: self.lower_bound || other.lower_bound,
        }
    }
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Weight) {
        *self = *self + other;
    }
}

/// Splits a total over samples, each already divided by its chance. The count goes by their counts,
/// and the value by their values. If they have only one of those, both go by that.
pub fn split(total: Weight, samples: &[Weight]) -> Vec<Weight> {
    let all = Weight::sum(samples.iter().copied());
    let effective_samples = (all.count + all.value).powi(2) / f64::from(all.variance);
    let part = |sample: &Weight| {
        let [by_count, by_value] = [(sample.count, all.count), (sample.value, all.value)]
            .map(|(own, all)| (all > 0.0).then(|| own / all));
        let by_count = by_count.or(by_value).unwrap_or(1.0 / samples.len() as f64);
        let by_value = by_value.unwrap_or(by_count);
        let (count, value) = (total.count * by_count, total.value * by_value);
        let scale = (count + value) / (sample.count + sample.value).max(f64::MIN_POSITIVE);
        let from_sample = if sample.is_zero() { 0.0 } else { sample.times(scale).variance };
        // A sample errs only against the others, and against half a sample that may be missing.
        let others = 1.0 - by_value / (1.0 + 0.5 / effective_samples.max(1.0));
        let variance = from_sample * others as f32 + total.share(by_value).variance;
        Weight { count, value, variance, ..Weight::default() }.inferred()
    };
    samples.iter().map(part).collect()
}

/// Splits several totals over the same samples. `give` gets the index of a total, that of a sample,
/// and the part.
///
/// Thousands of short-lived threads times dozens of stacks would make too many rows. So a slight
/// total goes whole to the sample that is furthest short of its share.
pub fn split_each(
    totals: &[Weight],
    samples: &[Weight],
    mut give: impl FnMut(usize, usize, Weight),
) {
    let all = Weight::sum(totals.iter().copied());
    let parts = split(all, samples);
    let mut shortfalls = [vec![0.0; parts.len()], vec![0.0; parts.len()]];
    for (row, total) in totals.iter().enumerate().filter(|(_, total)| !total.is_zero()) {
        let [for_counts, for_values] = &mut shortfalls;
        let counts = portions(total.count, all.count, parts.iter().map(|p| p.count), for_counts);
        let values = portions(total.value, all.value, parts.iter().map(|p| p.value), for_values);
        for (index, (part, (count, value))) in parts.iter().zip(counts.zip(values)).enumerate() {
            if count > 0.0 || value > 0.0 {
                let share = part.share((count + value) / (part.count + part.value));
                give(row, index, Weight { count, value, ..share });
            }
        }
    }
}

/// What each of the `parts` of `all` gets of one `amount` among it.
fn portions(
    amount: f64,
    all: f64,
    parts: impl Iterator<Item = f64> + Clone,
    shortfalls: &mut [f64],
) -> impl Iterator<Item = f64> {
    let due = parts.map(move |part| if amount > 0.0 { amount * part / all } else { 0.0 });
    let mut only = None;
    if amount > 0.0 && amount <= SLIGHT_SHARE * all {
        shortfalls.iter_mut().zip(due.clone()).for_each(|(shortfall, due)| *shortfall += due);
        only = (0..shortfalls.len()).max_by(|a, b| shortfalls[*a].total_cmp(&shortfalls[*b]));
        only.into_iter().for_each(|only| shortfalls[only] -= amount);
    }
    due.enumerate().map(move |(at, due)| only.map_or(due, |only| amount * f64::from(at == only)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of rows that result, and each sample's count and value.
    fn split_threads(threads: u64) -> (usize, [[f64; 2]; 3]) {
        let totals: Vec<_> = (0..threads).map(|n| Weight::seen(4, 1000 + n % 7 * 500)).collect();
        let samples = [(5, 1), (3, 2), (2, 7)].map(|(count, value)| Weight::seen(count, value));
        let (mut rows, mut sums) = (0, [Weight::default(); 3]);
        split_each(&totals, &samples, |_, sample, part| {
            rows += 1;
            sums[sample] += part;
        });
        (rows, sums.map(|sum| [sum.count, sum.value]))
    }

    #[test]
    fn a_few_totals_are_each_split() {
        assert_eq!(split_threads(1), (3, [[2.0, 100.0], [1.2, 200.0], [0.8, 700.0]]));
    }

    #[test]
    fn many_totals_stay_whole_and_keep_the_shares_to_within_one_of_them() {
        let (rows, sums) = split_threads(7000);
        assert!(rows < 2 * 7000, "{rows}");
        assert_eq!(sums.iter().map(|sum| sum[1]).sum::<f64>(), 17.5e6);
        for (sum, due) in sums.iter().zip([[14e3, 1.75e6], [8.4e3, 3.5e6], [5.6e3, 12.25e6]]) {
            assert!((sum[0] - due[0]).abs() <= 4.0 && (sum[1] - due[1]).abs() <= 4e3, "{sums:?}");
        }
    }

    #[test]
    fn samples_without_a_count_or_a_value_lose_none_of_the_total() {
        for samples in [[(1, 100), (0, 300)], [(0, 100), (0, 300)], [(0, 0), (0, 0)]] {
            let samples = samples.map(|(count, value)| Weight::seen(count, value));
            let sum = Weight::sum(split(Weight::seen(8, 1000), &samples));
            assert_eq!((sum.count, sum.value), (8.0, 1000.0));
        }
    }
}
