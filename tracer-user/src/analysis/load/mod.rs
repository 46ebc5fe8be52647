//! The load: all time of threads that had work. `docs/findings.md` states the rules.

mod calls;
mod classify;
mod flushes;
mod idle;
mod lock_groups;
mod loops;
mod parts;
mod places;
mod topics;

pub use classify::Load;
pub use lock_groups::LockGroup;
pub use parts::{Activity, Part};
pub use topics::{Class, DiskUse, Item, Phase, SlowWork, Topic};
