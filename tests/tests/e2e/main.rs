//! Real recordings, of which only exact facts are asserted, so a slow or busy machine changes no answer.
//!
//! A time is held between bounds that follow from the order of events, as `assert_between` has them.
//! What rests on a sample, or on the machine's speed, belongs in `accuracy`.

mod agreement;
mod blindness;
mod blockers;
mod calls;
mod census;
mod connections;
mod containers;
mod counts;
mod databases;
mod diff;
mod errors;
mod exports;
mod faults;
mod harmless;
mod incidents;
mod locks;
mod memory;
mod old_glibc;
mod processes;
mod record;
mod sampling;
mod slow_paths;
mod stacks;
mod statements;
mod stopped;
mod symbols;
mod top;
mod waits;
mod watch;
