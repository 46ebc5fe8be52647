//! Views, locks, findings and diffs, as pure functions of a capture.

mod charge;
mod chosen;
pub mod diff;
mod episode_text;
pub mod episodes;
mod filter;
mod findings;
mod interval;
mod knowledge;
mod load;
mod locks;
mod memory;
mod names;
mod profile;
pub mod quantity;
mod requests;
mod roles;
mod series;
mod served;
mod site;
mod slow_paths;
#[cfg(test)]
mod tests;
mod verdict;
mod view;
mod waits;

pub use episode_text::{local_time, time_of_day};
pub use episodes::Episode;
pub use filter::{Filter, crop};
pub use findings::{Diagnosis, Evidence, Finding};
pub use interval::Interval;
pub use load::{Class, Part};
pub use locks::{LockRow, Party};
pub use memory::reading_at;
pub use names::shorten;
pub use profile::{Profile, WeightedStack, heaviest_first};
pub use requests::Served;
pub use roles::without_suffix;
pub use series::Series;
pub use site::Site;
pub use slow_paths::SlowPathRow;
pub use verdict::{State, Verdict};
pub use view::{Unit, View};

use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use crate::capture::{Capture, FrameId, StackId};
use charge::Charge;
use roles::Role;

/// A capture, and what is worked out once about its frames and stacks.
pub struct Analysis<'a> {
    pub capture: &'a Capture,
    /// For each frame.
    roles: Vec<Role>,
    /// For each frame, the first frame of the same name.
    namesakes: Vec<FrameId>,
    /// For each stack, the depth at which it enters the allocator.
    allocator_depths: Vec<Option<u32>>,
    /// For each rule of charging that was asked for, the site of each stack.
    charges: [OnceLock<Vec<Option<Charge>>>; charge::RULES],
    knowledge: knowledge::Knowledge,
    load: OnceLock<load::Load>,
}

impl<'a> Analysis<'a> {
    pub fn new(capture: &'a Capture) -> Self {
        let roles: Vec<Role> = capture.frames.iter().map(|f| roles::of(capture, f)).collect();
        let mut first = FxHashMap::default();
        let namesakes = (capture.frames.iter().zip(0..))
            .map(|(frame, id)| *first.entry(frame.name.as_str()).or_insert(FrameId(id)))
            .collect();
        let allocator_depths =
            capture.stacks.iter().map(|stack| charge::allocator_depth(&roles, stack)).collect();
        let (knowledge, (charges, load)) = (knowledge::Knowledge::of(capture), Default::default());
        Self { capture, roles, namesakes, allocator_depths, charges, knowledge, load }
    }

    /// The same id for all frames of one name, so that stacks compare without their strings.
    pub fn namesake(&self, frame: FrameId) -> FrameId {
        self.namesakes[frame.0 as usize]
    }

    /// A stack's frame names, root first.
    pub fn names(&self, stack: StackId) -> impl DoubleEndedIterator<Item = &'a str> + use<'a> {
        let capture = self.capture;
        capture[stack].frames.iter().map(move |&frame| capture[frame].name.as_str())
    }

    /// `amount` for each second of the capture.
    pub fn per_second(&self, amount: u64) -> f64 {
        amount as f64 * 1e9 / self.capture.duration_ns.max(1) as f64
    }
}

/// `part` as a share of `whole`, or 0 of nothing.
pub fn share(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { part as f64 / whole as f64 }
}
