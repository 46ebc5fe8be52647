//! Work that is done every so often, and what it costs.

use crate::sys;

#[derive(Default)]
pub struct Schedule {
    pub last_ns: u64,
    pub gap_ns: u64,
}

impl Schedule {
    pub fn is_due(&self, now_ns: u64) -> bool {
        now_ns >= self.last_ns + self.gap_ns
    }

    /// Notes that the work is done now, and gives the time before.
    pub fn restart(&mut self, now_ns: u64) -> u64 {
        std::mem::replace(&mut self.last_ns, now_ns)
    }
}

/// Also gives the CPU time that the work took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let began_ns = sys::thread_cpu_ns();
    (work(), sys::thread_cpu_ns() - began_ns)
}
