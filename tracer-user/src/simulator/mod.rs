//! Tests estimates against a known truth. A script of threads, locks and allocations is played, a
//! model of the collector observes it on the real budget's schedule, and `profile` makes the capture.
//! The same script, host and seed always give the same capture.
//!
//! Each thread has a CPU to itself, so none queues. The target runs as it would untraced, except that
//! a window of the probes holds less of its work. So an error here is the estimator's own.

mod collector;
mod output;
mod scheduler;
mod score;
mod script;
mod tests;
