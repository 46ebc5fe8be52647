//! What the traced processes are now: their threads, code and namespaces.

mod allocator;
pub mod cgroup;
mod changes;
#[cfg(test)]
pub mod image;
mod launch;
mod libraries;
pub mod memory;
mod modules;
mod namesakes;
pub mod owners;
mod pages;
pub mod procfs;
mod selector;
mod space;
mod state;
mod stoppers;
mod tracker;
pub mod usage;

pub use launch::{Held, Launched};
pub use modules::{Code, Module, ModuleIndex, Modules};
pub use pages::Pages;
pub use selector::Selector;
pub use space::{Region, Space};
pub use state::{Process, Serial};
pub use stoppers::stoppers;
pub use tracker::{Changes, Tracker};
