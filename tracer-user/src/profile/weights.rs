//! Weights by thread, stack, cause, label, request and slice of time, in bounded memory.

use super::stacks::LOST;
use crate::budget::FIRST_SLICE_NS;
use crate::capture::{Cause, LabelId, Request, Sample, StackId, Table, ThreadId};
use rustc_hash::FxHashMap;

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

    pub fn serving(self, request: Request) -> Key {
        Key { request, ..self }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub count: f64,
    pub value: f64,
    /// The part of `count + value` that was not seen where it is booked.
    pub inferred: f64,
    pub observations: u32,
    pub lower_bound: bool,
}

impl Weight {
    /// Events that were each seen.
    pub fn seen(count: u64, value: u64) -> Weight {
        let observations = count.try_into().unwrap_or(u32::MAX);
        Weight { count: count as f64, value: value as f64, observations, ..Weight::default() }
    }

    pub fn times(self, factor: f64) -> Weight {
        Weight {
            count: self.count * factor,
            value: self.value * factor,
            inferred: self.inferred * factor,
            ..self
        }
    }

    /// The same, as an estimate.
    pub fn inferred(self) -> Weight {
        Weight { inferred: self.count + self.value, ..self }
    }

    fn add(&mut self, other: Weight) {
        self.count += other.count;
        self.value += other.value;
        self.inferred += other.inferred;
        self.observations = self.observations.saturating_add(other.observations);
        self.lower_bound |= other.lower_bound;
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
        Weights {
            rows: FxHashMap::default(),
            slice_ns: FIRST_SLICE_NS,
            span_ns: (u64::MAX, 0),
            estimated: false,
        }
    }
}

impl Weights {
    pub fn slice_ns(&self) -> u64 {
        self.slice_ns
    }

    pub fn add(&mut self, mut key: Key, at_ns: u64, weight: Weight) {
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
        self.rows.entry((key, slice)).or_default().add(weight);
    }

    /// Spreads a weight evenly over a span. Its observations go to the span's start.
    pub fn spread(&mut self, key: Key, from_ns: u64, to_ns: u64, mut weight: Weight) {
        if to_ns <= from_ns {
            return self.add(key, from_ns, weight);
        }
        let mut at_ns = from_ns;
        while at_ns < to_ns {
            let next_ns = ((at_ns / self.slice_ns + 1) * self.slice_ns).min(to_ns);
            self.add(key, at_ns, weight.times((next_ns - at_ns) as f64 / (to_ns - from_ns) as f64));
            (at_ns, weight.observations) = (next_ns, 0);
        }
    }

    fn coarsen(&mut self, slice_ns: u64) {
        let factor = (slice_ns / self.slice_ns) as u32;
        if factor > 1 {
            for ((key, slice), weight) in std::mem::take(&mut self.rows) {
                self.rows.entry((key, slice / factor)).or_default().add(weight);
            }
            self.slice_ns = slice_ns;
        }
    }

    /// Adds all the rows of another table, times a factor.
    pub fn merge(&mut self, other: &Weights, factor: f64) {
        self.match_slices(other.slice_ns);
        other.rows().for_each(|(key, at_ns, weight)| self.add(key, at_ns, weight.times(factor)));
        self.estimated |= other.estimated;
    }

    /// Each row, with the start of its slice.
    pub fn rows(&self) -> impl Iterator<Item = (Key, u64, Weight)> {
        self.rows
            .iter()
            .map(|((key, slice), weight)| (*key, u64::from(*slice) * self.slice_ns, *weight))
    }

    /// A table with each row changed, or left out.
    pub fn map(&self, mut change: impl FnMut(Key, Weight) -> Option<(Key, Weight)>) -> Weights {
        let mut changed = Weights { rows: FxHashMap::default(), ..*self };
        for ((key, slice), weight) in &self.rows {
            if let Some((key, weight)) = change(*key, *weight) {
                changed.rows.entry((key, *slice)).or_default().add(weight);
            }
        }
        changed
    }

    /// Takes in rows whose slices are `slice_ns` long, in place of its own finer ones.
    pub fn match_slices(&mut self, slice_ns: u64) {
        self.coarsen(slice_ns.max(self.slice_ns));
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
        for ((Key { thread, stack, cause, label, request }, slice), weight) in rows {
            let Weight { count, value, inferred, observations, lower_bound } = weight;
            let inferred_percent = (100.0 * inferred / (count + value)).ceil().min(100.0) as u8;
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
        for second in 0..86_400 {
            weights.spread(
                key,
                second * 1_000_000_000,
                (second + 1) * 1_000_000_000,
                Weight::seen(1, 7),
            );
        }
        let slice_ns = weights.slice_ns();
        let samples = weights.into_table(slice_ns).samples;
        assert!((128..=256).contains(&samples.len()), "{}", samples.len());
        assert_eq!(samples.iter().map(|sample| sample.count).sum::<u64>(), 86_400);
        assert_eq!(samples.iter().map(|sample| sample.value).sum::<u64>(), 7 * 86_400);
    }
}
