//! Weights by thread, stack, cause, label, request and slice of time, in bounded memory.

use super::estimate::Weight;
use super::stacks::LOST;
use crate::budget::FIRST_SLICE_NS;
use crate::capture::{Cause, LabelId, Request, Sample, StackId, Table, ThreadId};
use rustc_hash::FxHashMap;
use std::hash::Hash;
use std::ops::AddAssign;

pub const MOST_SLICES: u64 = 256;
/// Past this many rows, slices are merged, as long as a few remain.
const COMFORTABLE_ROWS: usize = 50_000;
const FEWEST_SLICES: u64 = 4;
/// Past this many, weight keeps its thread and loses its stack.
const MOST_ROWS: usize = 2_000_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub thread: ThreadId,
    pub stack: StackId,
    pub cause: Cause,
    pub label: Option<LabelId>,
    pub request: Request,
}

impl Key {
    pub fn plain(thread: ThreadId, stack: StackId) -> Key {
        Key { thread, stack, cause: Cause::None, label: None, request: Request::default() }
    }

    pub fn because(self, cause: Cause) -> Key {
        Key { cause, ..self }
    }

    pub fn serving(self, request: Request) -> Key {
        Key { request, ..self }
    }
}

/// Adds each part to the sum of its key. Once there are `most` sums, new keys are left out.
pub fn add_all<'a, K: Copy + Eq + Hash + 'a, V: Copy + Default + AddAssign + 'a>(
    sums: &mut FxHashMap<K, V>,
    parts: impl IntoIterator<Item = (&'a K, &'a V)>,
    most: usize,
) {
    for (key, part) in parts {
        if sums.len() < most || sums.contains_key(key) {
            *sums.entry(*key).or_default() += *part;
        }
    }
}

/// Times count from the start of the recording.
#[derive(Clone)]
pub struct Weights {
    rows: FxHashMap<(Key, u32), Weight>,
    slice_ns: u64,
    /// The earliest and the latest time that have a weight.
    span_ns: (u64, u64),
    pub estimated: bool,
}

impl Default for Weights {
    fn default() -> Weights {
        let (rows, estimated) = Default::default();
        Weights { rows, slice_ns: FIRST_SLICE_NS, span_ns: (u64::MAX, 0), estimated }
    }
}

impl Weights {
    pub fn slice_ns(&self) -> u64 {
        self.slice_ns
    }

    pub fn add(&mut self, mut key: Key, at_ns: u64, weight: Weight) {
        if weight.is_zero() && weight.variance == 0.0 {
            return;
        }
        let crowded = self.rows.len() > COMFORTABLE_ROWS;
        self.span_ns = (self.span_ns.0.min(at_ns), self.span_ns.1.max(at_ns));
        while (self.span_ns.1 - self.span_ns.0) / self.slice_ns
            >= if crowded { 2 * FEWEST_SLICES } else { MOST_SLICES }
        {
            self.coarsen(self.slice_ns * 2);
            if crowded && self.rows.len() <= COMFORTABLE_ROWS {
                break;
            }
        }
        let slice = (at_ns / self.slice_ns) as u32;
        if self.rows.len() >= MOST_ROWS && !self.rows.contains_key(&(key, slice)) {
            (key.stack, key.request.session) = (LOST, None);
        }
        *self.rows.entry((key, slice)).or_default() += weight;
    }

    /// Spreads a weight evenly over a span. Its observations go to the span's start.
    pub fn spread(&mut self, key: Key, (from_ns, to_ns): (u64, u64), mut weight: Weight) {
        if to_ns <= from_ns || (weight.is_zero() && weight.variance == 0.0) {
            return self.add(key, from_ns, weight);
        }
        let mut at_ns = from_ns;
        while at_ns < to_ns {
            let next_ns = ((at_ns / self.slice_ns + 1) * self.slice_ns).min(to_ns);
            self.add(key, at_ns, weight.share((next_ns - at_ns) as f64 / (to_ns - from_ns) as f64));
            (at_ns, weight.observations) = (next_ns, 0);
        }
    }

    /// Makes its slices at least this long.
    pub fn coarsen(&mut self, slice_ns: u64) {
        let factor = (slice_ns / self.slice_ns) as u32;
        if factor > 1 {
            for ((key, slice), weight) in std::mem::take(&mut self.rows) {
                *self.rows.entry((key, slice / factor)).or_default() += weight;
            }
            self.slice_ns = slice_ns;
        }
    }

    pub fn merge(&mut self, other: &Weights) {
        self.coarsen(other.slice_ns);
        other.rows().for_each(|(key, at_ns, weight)| self.add(key, at_ns, weight));
        self.estimated |= other.estimated;
    }

    /// Each row, with the start of its slice.
    pub fn rows(&self) -> impl Iterator<Item = (Key, u64, Weight)> {
        let start_ns = |slice: &u32| u64::from(*slice) * self.slice_ns;
        self.rows.iter().map(move |((key, slice), weight)| (*key, start_ns(slice), *weight))
    }

    /// The sum of the values of each group of rows.
    pub fn totals<G: Eq + Hash>(&self, group: impl Fn(Key) -> Option<G>) -> FxHashMap<G, f64> {
        let mut totals = FxHashMap::default();
        for (key, _, weight) in self.rows() {
            group(key).into_iter().for_each(|own| *totals.entry(own).or_default() += weight.value);
        }
        totals
    }

    pub fn update(&mut self, change: impl Fn(Key, Weight) -> Weight) {
        self.rows.iter_mut().for_each(|((key, _), weight)| *weight = change(*key, *weight));
    }

    /// Takes out the rows that are `wanted`, by their keys and the starts of their slices.
    pub fn extract(&mut self, wanted: impl Fn(Key, u64) -> bool) -> Vec<(Key, u64, Weight)> {
        let start_ns = |slice: u32| u64::from(slice) * self.slice_ns;
        let rows = self.rows.extract_if(|(key, slice), _| wanted(*key, start_ns(*slice)));
        rows.map(|((key, slice), weight)| (key, start_ns(slice), weight)).collect()
    }

    /// `slice_ns` is this table's, or a later one. What rounding takes from one row goes to the
    /// next of its stack, so totals stay right.
    pub fn into_table(mut self, slice_ns: u64) -> Table {
        self.coarsen(slice_ns);
        let mut rows: Vec<_> = self.rows.into_iter().collect();
        rows.sort_unstable_by_key(|((key, slice), _)| {
            (key.stack, key.cause, key.label, key.thread, key.request, *slice)
        });
        let mut carried = [0.0; 2];
        let mut round = |which: usize, exact: f64| {
            let rounded = (exact + carried[which]).round().max(0.0);
            carried[which] += exact - rounded;
            rounded as u64
        };
        let mut samples = Vec::with_capacity(rows.len());
        rows.retain(|(_, weight)| !weight.is_zero());
        for ((Key { thread, stack, cause, label, request }, slice), weight) in rows {
            let Weight {
                count,
                value,
                inferred,
                variance,
                observations,
                bias_percent,
                lower_bound,
            } = weight;
            let percent = |part: f32| (100.0 * part / (count + value) as f32).ceil();
            let inferred_percent = percent(inferred).min(100.0) as u8;
            // With neither an error nor an observation, a reader would take it for a single sample.
            let least_error = u16::from(inferred > 0.0 && observations == 0);
            let error_percent = least_error.max(percent(variance.sqrt()) as u16);
            let (count, value) = (round(0, count), round(1, value));
            if count > 0 || value > 0 {
                samples.push(Sample {
                    thread,
                    stack,
                    slice,
                    cause,
                    label,
                    request,
                    count,
                    value,
                    observations,
                    inferred_percent,
                    error_percent,
                    bias_percent,
                    lower_bound,
                });
            }
        }
        let lost = samples.iter().filter(|sample| sample.stack == LOST).map(|s| s.count).sum();
        Table { samples, estimated: self.estimated, lost, ..Table::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_takes_no_more_slices_than_a_minute_and_loses_no_weight() {
        let (mut weights, key) = (Weights::default(), Key::plain(ThreadId(0), StackId(5)));
        for from_ns in (0..86_400).map(|second| second * 1_000_000_000) {
            weights.spread(key, (from_ns, from_ns + 1_000_000_000), Weight::seen(1, 7));
        }
        let slice_ns = weights.slice_ns();
        let samples = weights.into_table(slice_ns).samples;
        assert!((128..=256).contains(&samples.len()), "{}", samples.len());
        assert_eq!(samples.iter().map(|sample| sample.count).sum::<u64>(), 86_400);
        assert_eq!(samples.iter().map(|sample| sample.value).sum::<u64>(), 7 * 86_400);
    }
}
