//! When a breakpoint is not sure to be taken out again in time, so that none may be set.

use super::Collector;
use crate::capture::Aspect;
use crate::probes::Order;
use crate::sys;
use crate::target::{Process, procfs};
use std::sync::LazyLock;

/// That of the threads which disarm.
static OWN_RANK: LazyLock<u32> = LazyLock::new(|| {
    let urgent = || {
        sys::process::make_thread_urgent();
        sys::process::real_time_rank(0)
    };
    std::thread::spawn(urgent).join().unwrap_or(0)
});

/// A debugger takes our breakpoint for the program's own byte, and writes it back after we have left.
pub fn debugged(pid: u32) -> String {
    format!(
        "allocations and calls are not traced while a debugger or strace is on pid {pid}, nor after \
         that, since its breakpoints and ours together could kill the process. Detach it and record again"
    )
}

pub fn under_debugger(process: &Process) -> Option<String> {
    procfs::debugger(process.pid).map(|_| debugged(process.pid))
}

/// Our probes could make such a thread take its CPU for good, and we would never get to disarm them.
pub fn outranking(process: &Process) -> Option<String> {
    let outranks = |tid: &&u32| sys::process::real_time_rank(**tid) >= (*OWN_RANK).max(1);
    let (tid, name) = (process.live_threads.iter().find(outranks)?, &process.name);
    let remedy = match *OWN_RANK {
        0 => "Run stalltrace where it may use real-time scheduling",
        _ => "Give it a priority below 99",
    };
    Some(format!(
        "allocations and calls are not traced, since thread {tid} of {name} is real-time and could keep \
         us from disarming. {remedy}"
    ))
}

impl Collector {
    /// Under `--exact` nothing is disarmed before the end anyway.
    pub(super) fn check_ranks(&mut self) {
        if self.options.budget.is_some()
            && !self.follower.is_withdrawn
            && self.probes.uprobes.is_some()
        {
            let why = self.tracker.live().find_map(outranking);
            self.follower.withdraw(why, &self.probes, &mut self.translator);
        }
    }

    /// Takes the probes out of files that somebody is about to overwrite.
    pub(super) fn release_doomed_files(&mut self) {
        for file in self.probes.uprobes.iter_mut().flat_map(|uprobes| uprobes.files.take_doomed()) {
            self.probes.driver.order(Order::Forget(file.probes.clone()));
            self.probes.driver.settle();
            let why = format!("{} is no longer probed, since it was opened for writing", file.path);
            self.translator.miss(Aspect::Allocations, why);
        }
    }
}
