//! How far each window may be from the rest of its period: by how far it is from the window before.

use super::windows::{Scaled, Settled};
use crate::capture::StackId;
use crate::observation::HitKind;
use crate::profile::weights::Key;
use rustc_hash::FxHashMap;
use stalltrace_common::control::Probe;

/// A variance of a stack's calls, which belongs with some of its hits.
pub struct Noise {
    pub hits: Scaled,
    /// As a share of those hits' estimate.
    pub deviation: f64,
}

/// The calls in a nanosecond that the last window of each probe found, each with some of its hits.
#[derive(Default)]
pub struct Rates(FxHashMap<(Probe, bool, StackId), (f64, Scaled)>);

fn calls(scaled: &Scaled) -> f64 {
    scaled.hits.count as f64 / scaled.chance
}

fn length_ns(scaled: &Scaled) -> f64 {
    (scaled.span_ns.1 - scaled.span_ns.0) as f64
}

impl Rates {
    pub fn compare(&mut self, window: &Settled) -> Vec<Noise> {
        let mut new = FxHashMap::default();
        for scaled in window.hits.iter().filter(|scaled| scaled.hits.kind != HitKind::Reuse) {
            let (Key { stack, .. }, is_temporary) =
                (scaled.hits.key, scaled.hits.kind == HitKind::Temporary);
            let (rate, _) =
                new.entry((scaled.hits.probe, is_temporary, stack)).or_insert((0.0, *scaled));
            *rate += calls(scaled) / length_ns(scaled);
        }
        let old: FxHashMap<_, _> =
            self.0.extract_if(|key, _| window.probes.contains(&key.0)).collect();
        // A difference is the error of the period with the higher rate, whose rows can carry it.
        let mut all = Vec::new();
        for (higher, lower) in [(&new, &old), (&old, &new)] {
            for (key, (rate, hits)) in higher {
                let excess = rate - lower.get(key).map_or(0.0, |(rate, _)| *rate);
                let deviation = excess * length_ns(hits) / 2f64.sqrt() / calls(hits);
                all.extend((excess > 0.0).then_some(Noise { hits: *hits, deviation }));
            }
        }
        self.0.extend(new);
        all
    }
}
