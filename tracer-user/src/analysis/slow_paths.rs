//! The allocator's slow paths, with who paid for them and who caused them.

use std::cmp::Reverse;

use super::{Analysis, Figure, Interval, Site, Trust, View, WeightedStack};
use crate::capture::{Cause, Sample, SlowPath, SlowPathId, SlowPathStatus};

#[derive(Clone, Debug)]
pub struct SlowPathRow<'a> {
    pub id: SlowPathId,
    pub path: &'a SlowPath,
    pub calls: u64,
    pub calls_interval: Interval,
    pub total_ns: u64,
    /// The stacks that paid, heaviest first.
    pub stacks: Vec<WeightedStack>,
}

impl SlowPathRow<'_> {
    pub fn trust(&self) -> Trust {
        Trust::new(self.path.status == SlowPathStatus::Sampled, false)
    }

    /// Its longest call. Samples can miss a longer one, and see only a part of this one.
    pub fn longest(&self) -> Figure {
        let trust = Trust::new(false, self.path.status == SlowPathStatus::Sampled);
        Figure { value: self.path.max_ns, trust }
    }
}

/// Windows can miss every call, yet time in a slow path proves one.
pub(super) fn count_calls<'a>(samples: impl Iterator<Item = &'a Sample> + Clone) -> u64 {
    let counted: u64 = samples.clone().map(|sample| sample.count).sum();
    counted.max(samples.into_iter().any(|sample| sample.value > 0).into())
}

fn calls_interval(path: &SlowPath, samples: &[&Sample]) -> Interval {
    let calls = count_calls(samples.iter().copied());
    let counted = samples.iter().filter(|sample| sample.inferred_percent == 0).map(|own| own.count);
    match (path.status, path.calls_error) {
        (SlowPathStatus::Sampled, Some(error)) => {
            Interval::of_estimate(calls, counted.sum(), error)
        }
        (SlowPathStatus::Sampled, None) => {
            Interval { low: calls.min(counted.sum::<u64>().max(1)), high: None }
        }
        _ => Interval { low: calls, high: Some(calls) },
    }
}

impl<'a> Analysis<'a> {
    /// All that the capture lists, taken or not, by total time.
    pub fn slow_paths(&self) -> Vec<SlowPathRow<'a>> {
        let mut samples = vec![Vec::new(); self.capture.slow_paths.len()];
        for sample in self.capture.tables.slow_paths.iter().flat_map(|table| &table.samples) {
            if let Cause::SlowPath(id) = sample.cause {
                samples[id.0 as usize].push(sample);
            }
        }
        let mut rows: Vec<_> = (self.capture.slow_paths.iter().zip(samples).zip(0..))
            .map(|((path, samples), id)| SlowPathRow {
                id: SlowPathId(id),
                path,
                calls: count_calls(samples.iter().copied()),
                calls_interval: calls_interval(path, &samples),
                total_ns: samples.iter().map(|sample| sample.value).sum(),
                stacks: self.sum_stacks(samples.iter().map(|&sample| (sample, sample.value))),
            })
            .collect();
        rows.sort_by_key(|row| Reverse((row.total_ns, row.calls)));
        rows
    }

    /// The likeliest length of a call that a run of CPU samples shows. The run spans about one
    /// period less than the call lasted, and two samples can meet by chance.
    pub fn sampled_call_ns(&self, path: &SlowPath) -> Option<u64> {
        if path.status != SlowPathStatus::Sampled {
            return None;
        }
        let samples = self.samples(View::Cpu).map(|(sample, _)| u64::from(sample.observations));
        let period_ns = self.total(View::Cpu) / samples.sum::<u64>().max(1);
        let is_run = path.max_ns >= period_ns.saturating_mul(3) / 2;
        is_run.then(|| path.max_ns.saturating_add(period_ns))
    }

    /// With their time, which is 0 for calls that were counted but not timed.
    pub(super) fn slow_path_samples(
        &self,
        id: SlowPathId,
    ) -> impl Iterator<Item = (&'a Sample, u64)> + use<'a> {
        let samples = self.capture.tables.slow_paths.iter().flat_map(|table| &table.samples);
        samples.filter(move |s| s.cause == Cause::SlowPath(id)).map(|sample| (sample, sample.value))
    }

    /// The sites that paid for a slow path.
    pub fn paying_sites(&self, row: &SlowPathRow, limit: usize) -> Vec<Site<'a>> {
        self.sites_of(View::SlowPath, row.stacks.iter().map(|s| (s.stack, s.value, false)), limit)
    }

    /// The three sites whose frees filled the fastbins most, each with its share.
    pub fn freeing_sites(&self, path: &SlowPath) -> Vec<(Site<'a>, f64)> {
        const WHOLE: f64 = 1e6;
        let parts = path
            .freed_by
            .iter()
            .map(|f| (f.stack, (f.share.clamp(0.0, 1.0) * WHOLE) as u64, false));
        let with_share = |site: Site<'a>| {
            let share = (site.value as f64 / WHOLE).min(1.0);
            (site, share)
        };
        self.sites_of(View::FreeCalls, parts, 3).into_iter().map(with_share).collect()
    }
}
