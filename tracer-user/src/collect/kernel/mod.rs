//! The kernel programs, whichever source they serve: loading them, their maps and their costs.

pub mod overhead;
pub mod processes;
pub mod setup;
pub mod sums;
