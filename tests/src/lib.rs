//! The harness of the end-to-end tests and the benchmarks.
//!
//! A test builds a [`Fixture`], starts it as a [`Target`], records it with a [`Tracer`], and
//! compares the [`Recording`] with the [`Truth`] that the program measured of itself.
//! Whatever goes wrong panics, and whatever was started is ended when its handle is dropped.

pub mod allocation_loads;
pub mod calls;
pub mod database;
pub mod expect;
pub mod guest;
pub mod guest_checks;
pub mod incidents;
pub mod json;
pub mod kept;
pub mod lab;
pub mod regression;
pub mod scenarios;
pub mod services;
pub mod soak;
pub mod stopping;
pub mod top;
pub mod traces;
pub mod watch;

mod assert;
mod cgroup;
mod debugger;
mod fixture;
mod folded;
mod process;
mod recording;
mod target;
mod tracer;

pub use assert::{
    assert_at_least, assert_at_most, assert_between, assert_fails, assert_mentions, assert_within,
};
pub use cgroup::Cgroup;
pub use debugger::Debugger;
pub use fixture::Fixture;
pub use folded::{Folded, Stack};
pub use lab::{binary, root, scratch, stalltrace};
pub use process::{
    Lines, Process, children_of, command, run, run_lines, signal, sleep_ms, wait_until,
};
pub use recording::{Recording, unpack};
pub use target::{Target, Truth};
pub use tracer::{EVERY_ALLOCATION, EVERY_WAIT, Tracer, launch_under_cpu_quota, trace};
