//! Which slices of time had no window, although `malloc` needed them then.

use crate::capture::{StackId, ThreadId};
use crate::profile::weights::{Key, Weight, Weights};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Coverage {
    periods: Weights,
    windows: Weights,
}

fn any_key() -> Key {
    Key::plain(ThreadId(0), StackId(0))
}

impl Coverage {
    pub fn merge(&mut self, other: &Coverage) {
        self.periods.merge(&other.periods, 1.0);
        self.windows.merge(&other.windows, 1.0);
    }

    /// A time that some window stands for.
    pub fn add_period(&mut self, from_ns: u64, to_ns: u64) {
        if to_ns > from_ns {
            self.periods.spread(any_key(), from_ns, to_ns, Weight::seen(1, 0));
        }
    }

    pub fn add_window(&mut self, at_ns: u64) {
        self.windows.add(any_key(), at_ns, Weight::seen(1, 0));
    }

    pub fn unsampled_slices(&self, slice_ns: u64, last_slice: u32) -> Vec<u32> {
        let slices = |weights: &Weights| -> BTreeSet<u32> {
            weights.rows().map(|(_, at_ns, _)| last_slice.min((at_ns / slice_ns) as u32)).collect()
        };
        slices(&self.periods).difference(&slices(&self.windows)).copied().collect()
    }
}
