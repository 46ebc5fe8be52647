//! stalltrace finds allocator stalls and lock waits in a running process.
//!
//! Its interface is the command line and the files that it writes; [`run`] is the whole
//! library. Each module below uses only those that `docs/architecture.md` lists before it.

mod sys;

mod capture;

mod binary;

mod process;

mod programs;

mod budget;

mod observation;

mod probes;

mod collect;

mod profile;

mod recorder;

mod analysis;

mod render;

mod watch;

mod cli;

#[cfg(test)]
mod simulator;

pub use cli::run;
