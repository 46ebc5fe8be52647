//! Adding weights up, and comparing them.

use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// `part` as a share of `whole`, or 0 of nothing.
pub fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}

/// Sums the weights of equal keys.
pub fn heaviest_first<K: Copy + Ord + std::hash::Hash>(
    weights: impl IntoIterator<Item = (K, u64)>,
) -> Vec<(K, u64)> {
    let mut sums = FxHashMap::<K, u64>::default();
    for (key, weight) in weights {
        *sums.entry(key).or_default() += weight;
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|&(key, weight)| (Reverse(weight), key));
    sums
}

/// The key with the largest sum, and that sum.
pub fn heaviest<K: Copy + Ord + std::hash::Hash>(
    weights: impl IntoIterator<Item = (K, u64)>,
) -> Option<(K, u64)> {
    heaviest_first(weights).first().copied()
}
