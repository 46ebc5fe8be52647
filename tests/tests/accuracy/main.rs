//! Statistical claims. Any one run may fail, so `cargo xtask accuracy` repeats each and judges its pass rate.

mod allocations;
mod census;
mod clients;
mod cpu;
mod databases;
mod diff;
mod faults;
mod harmless;
mod locks;
mod memory;
mod old_glibc;
mod record;
mod sampling;
mod scenarios;
mod slow_paths;
mod statements;
mod top;
mod waits;
mod watch;
