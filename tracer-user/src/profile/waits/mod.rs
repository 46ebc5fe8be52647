//! Time off the CPU: why threads waited, for which locks, and who ended it.

mod book;
mod charges;
mod classify;
mod holders;
mod locks;
mod open;
mod patterns;
mod stackless;
mod summary;
mod unattributed;
mod wake;

pub use book::{ShortWaits, WaitSums, Waits};
pub use classify::Waiter;
pub use locks::MOST_LOCKS;
pub use open::Unfinished;
pub use summary::{WaitSummary, summarize};
pub use unattributed::WaitSamples;
pub use wake::{Interval, RESUMED_WITHIN_NS, Waker};
