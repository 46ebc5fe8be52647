//! When a breakpoint is not sure to be taken out again in time, so that none may be set.

use crate::process::{Process, procfs};
use crate::sys;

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

/// Our probes could make such threads take their CPUs for good. No priority of ours helps then, since
/// disarming waits for threads of the kernel that have an ordinary one.
pub fn real_time(process: &Process) -> Option<String> {
    let tid = process.live_threads.iter().find(|tid| sys::process::is_real_time(**tid))?;
    Some(format!(
        "allocations and calls are not traced, since thread {tid} of {} is real-time: probes could make \
         it miss its deadlines, and keep us from disarming. --exact traces them anyway",
        process.name
    ))
}
