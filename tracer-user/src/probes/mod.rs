//! Loading, attaching and arming the kernel programs, and draining their maps.

mod btf;
mod control;
mod descriptors;
mod driver;
mod events;
mod holders;
mod hooks;
pub mod kernel;
mod kernel_names;
mod links;
mod maps;
mod meter;
mod object;
mod probed_files;
mod programs;
mod samplers;
mod tables;
mod tracefs;
mod uprobes;
pub mod watchdog;

pub use descriptors::DescriptorReader;
pub use driver::{Driver, Notice, Order, Scope, TrapsNs};
pub use events::{Event, Events};
pub use hooks::{Hook, Hooks};
pub use kernel_names::KernelNames;
pub use maps::{Capacity, Maps};
pub use programs::Programs;
pub use samplers::Samplers;
pub use tables::Tables;
pub use uprobes::{Uprobes, Wanted, probe_of, timed_functions};
