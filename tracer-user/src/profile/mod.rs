//! Observations into epochs, and epochs into a capture. Nothing here does I/O or reads a clock, so
//! the same observations always give the same capture.
//!
//! What must outlast an epoch, such as the stacks and who last released each lock, is kept beside
//! the epochs. All that adds up is kept in them.

mod allocator;
mod assemble;
mod blindness;
mod blockers;
mod calls;
mod capacity;
mod endpoints;
mod epoch;
mod estimate;
mod growth;
mod hits;
mod longest;
mod memory;
mod observe;
mod recent;
mod requests;
mod runs;
mod samples;
mod stacks;
mod state;
mod stops;
#[cfg(test)]
pub mod tests;
mod threads;
mod timeline;
mod waiting;
mod waits;
mod weights;

pub use assemble::Unsymbolized;
pub use recent::{Recent, Settled};
pub use state::Profile;
