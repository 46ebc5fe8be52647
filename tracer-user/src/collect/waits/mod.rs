//! The threads' time off the CPU.

pub mod census;
pub mod open;
mod refusal;
pub mod sleeping_stacks;
pub mod waiters;
