//! The recorder's alarm clock. Tokio's own wakes once more on the way to most of our ticks, and each
//! wake-up costs a busy host a hundred microseconds.

use crate::sys;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use tokio::io::unix::AsyncFd;

pub struct Timer(pub AsyncFd<OwnedFd>);

impl Timer {
    pub fn new() -> io::Result<Timer> {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        sys::watch_readable(timer.as_fd()).map(Timer)
    }

    /// It becomes readable at that time.
    pub fn set(&self, at_ns: u64) -> io::Result<()> {
        // A time of 0 would switch it off.
        let left_ns = at_ns.saturating_sub(sys::now_ns()).max(1) as i64;
        let it_value =
            Timespec { tv_sec: left_ns / 1_000_000_000, tv_nsec: left_ns % 1_000_000_000 };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once)?;
        Ok(())
    }
}
