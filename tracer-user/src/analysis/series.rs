//! The load over time.

use super::{Analysis, Part};
use rustc_hash::FxHashMap;

/// One part of the load.
pub struct Series {
    pub part: Part,
    /// Its time in each slice.
    pub slices_ns: Vec<u64>,
}

impl Analysis<'_> {
    /// Heaviest first.
    pub fn load_series(&self) -> Vec<Series> {
        let slices =
            self.capture.duration_ns.div_ceil(self.capture.slice_ns.max(1)).max(1) as usize;
        let mut by_topic = FxHashMap::default();
        for item in self.load_items() {
            let own = by_topic.entry(item.topic).or_insert_with(|| vec![0; slices]);
            own[(item.sample.slice as usize).min(slices - 1)] += item.sample.value;
        }
        let series = |part: Part| Some(Series { slices_ns: by_topic.remove(&part.topic)?, part });
        self.load_parts().into_iter().filter_map(series).collect()
    }
}
