//! Loading, attaching and arming the kernel programs, and draining their maps.

mod btf;
mod control;
mod driver;
mod events;
mod faults;
pub mod kernel;
mod meter;
mod object;
mod programs;
mod samplers;
mod tables;
mod tracefs;
mod uprobes;
pub mod warden;

pub use control::Knob;
pub use driver::{Costs, Driver, Notice, Order, Scope, Settings};
pub use events::{Event, Events};
pub use programs::{Capacity, Maps, Programs};
pub use samplers::Samplers;
pub use tables::Tables;
pub use uprobes::{Uprobes, Wanted, lane_of, timed_functions};
