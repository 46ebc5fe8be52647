//! What the watch judges at one check.

use crate::analysis::{Analysis, Series};
use std::ops::Range;

/// A capture of the latest seconds.
pub struct Snapshot<'a> {
    pub analysis: &'a Analysis<'a>,
    pub series: &'a [Series],
    /// When the capture begins, from the start of the watch.
    pub start_ns: u64,
    /// The slices that no earlier snapshot had, and that are complete.
    pub new: Range<usize>,
}

impl Snapshot<'_> {
    /// From a time in the capture to one that counts from the start of the watch.
    pub fn to_watch(&self, span_ns: Range<u64>) -> Range<u64> {
        self.start_ns + span_ns.start..self.start_ns + span_ns.end
    }

    /// The reverse, as far as the capture reaches.
    pub fn to_capture(&self, span_ns: &Range<u64>) -> Range<u64> {
        let own = |ns: u64| ns.saturating_sub(self.start_ns).min(self.analysis.capture.duration_ns);
        own(span_ns.start)..own(span_ns.end)
    }

    /// The time of some slices, from the start of the watch.
    pub fn span_of(&self, slices: Range<usize>) -> Range<u64> {
        let slice_ns = self.analysis.capture.slice_ns;
        self.to_watch(slices.start as u64 * slice_ns..slices.end as u64 * slice_ns)
    }
}
