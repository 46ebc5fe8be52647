//! Where a report shows what a finding rests on.

use crate::analysis::{Site, View};
use crate::capture::{Cause, LockId, Sample, StackId};

#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub view: View,
    /// A function to look for in that view.
    pub site: Option<String>,
    pub lock: Option<LockId>,
    pub part: Option<Portion>,
}

impl Evidence {
    pub(super) fn at(view: View, site: Option<&Site>) -> Self {
        Self { view, site: site.map(|site| site.name.into()), lock: None, part: None }
    }
}

/// The part of a view that a finding has counted.
#[derive(Clone, Debug, PartialEq)]
pub struct Portion {
    /// In order, each with the cause that it has there.
    stacks: Vec<(StackId, Cause)>,
    /// The finding's own figure. It is less than the stacks weigh if other findings have the rest.
    pub weight: u64,
}

impl Portion {
    /// For a view of time.
    pub(super) fn of<'a>(samples: impl Iterator<Item = &'a Sample>) -> Self {
        let (mut stacks, weights): (Vec<_>, Vec<u64>) =
            samples.map(|s| ((s.stack, s.cause), s.value)).unzip();
        stacks.sort_unstable();
        stacks.dedup();
        Self { stacks, weight: weights.iter().sum() }
    }

    pub fn holds(&self, sample: &Sample) -> bool {
        self.stacks.binary_search(&(sample.stack, sample.cause)).is_ok()
    }
}
