//! Allocations, frees and slow paths, from steady probes and from windows.

mod fastbins;
mod lifetimes;
mod slow_paths;
mod windows;

use super::ledger::{Key, Ledger, Weight};
use crate::capture::{SizeCount, StackId};
pub use fastbins::Fastbins;
pub use lifetimes::{Lifetimes, MOST_LIVE_BLOCKS};
use rustc_hash::FxHashMap;
pub use slow_paths::{PATHS, SlowPaths};
use stalltrace_common::control::Lane;
pub use windows::{Scaled, Windows};

#[derive(Clone, Copy, PartialEq)]
pub enum What {
    /// With the bucket of its size.
    Allocation(u8),
    Free,
    Reuse,
    Temporary,
    SlowPath,
}

/// Hits of one lane at one stack. `value` is as in the kernel's sum of that kind.
#[derive(Clone, Copy)]
pub struct Hits {
    pub key: Key,
    pub lane: Lane,
    pub what: What,
    pub count: u64,
    pub value: u64,
}

#[derive(Default)]
pub struct Allocator {
    pub allocations: Ledger,
    pub frees: Ledger,
    pub temporary: Ledger,
    sizes: FxHashMap<(StackId, u8), f64>,
    pub fastbins: Fastbins,
    pub slow_paths: SlowPaths,
    pub lifetimes: Lifetimes,
    /// Some window has seen an allocation.
    estimated_any: bool,
}

impl Allocator {
    pub fn add_steady(&mut self, hits: Hits, at_ns: u64) {
        self.fastbins.add_steady(hits);
        self.add(hits, (at_ns, at_ns), Weight::seen(hits.count, hits.value));
    }

    pub fn add_window(&mut self, window: &[Scaled]) {
        self.fastbins.add_window(window);
        for scaled in window {
            let weight = Weight::seen(scaled.hits.count, scaled.hits.value).times(scaled.factor);
            let weight =
                Weight { observations: scaled.is_new.into(), lower_bound: scaled.dense, ..weight };
            self.add(scaled.hits, scaled.span_ns, weight);
            self.estimated_any |= scaled.hits.lane.allocates();
        }
    }

    fn add(&mut self, hits: Hits, (from_ns, to_ns): (u64, u64), weight: Weight) {
        let calls = Weight { value: 0.0, ..weight };
        match hits.what {
            What::Allocation(bucket) => {
                self.allocations.spread(hits.key, from_ns, to_ns, weight);
                *self.sizes.entry((hits.key.stack, bucket)).or_default() += weight.count;
            }
            What::Free => self.frees.spread(hits.key, from_ns, to_ns, calls),
            What::Temporary => self.temporary.spread(hits.key, from_ns, to_ns, calls),
            What::SlowPath => self.slow_paths.add_estimate(hits, (from_ns, to_ns), weight),
            What::Reuse => {}
        }
    }

    /// From now on, some of a lane's calls go unseen.
    pub fn mark_estimated(&mut self, lane: Lane) {
        if lane.is_slow_path() {
            self.slow_paths.mark_sampled(lane);
        }
        self.allocations.estimated |= lane.allocates();
        self.frees.estimated |= lane.releases();
        self.temporary.estimated |= lane.allocates() || lane.releases();
        self.fastbins.windowed |= lane == Lane::Free;
    }

    /// Windows began, and yet all missed the calls that had brought them about.
    pub fn is_undercounted(&self) -> bool {
        self.fastbins.windowed && !self.estimated_any
    }

    pub fn sizes(&self) -> Vec<SizeCount> {
        let count = |(&(stack, bucket), calls): (_, &f64)| SizeCount {
            stack,
            bucket,
            calls: calls.round() as u64,
        };
        let mut sizes: Vec<SizeCount> = self.sizes.iter().map(count).collect();
        sizes.sort_unstable_by_key(|size| (size.stack, size.bucket));
        sizes
    }
}
