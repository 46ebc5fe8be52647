//! The threads' time off the CPU.

pub mod census;
mod mutex_owners;
pub mod open;
mod refusal;
pub mod sleeping_stacks;
pub mod waiters;
