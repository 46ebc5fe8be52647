//! Episodes: the spans of time in which something held the work up far more than it usually does.
//!
//! One [`Detector`] finds them, for a report and for a watch. A watch feeds it slices as they come.
//! A report has the whole recording, so it starts from each part's median as what is usual.

mod delays;
mod detector;
mod report;
#[cfg(test)]
mod tests;

pub use delays::{Delay, SHORTEST_NS, Slice, Waits, length, overlap, union};
pub use detector::{CALM_NS, Detection, Detector, LASTING_NS};
pub use report::{Episode, Freeze};
