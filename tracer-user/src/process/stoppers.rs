//! What keeps a thread from running: a signal, a debugger, or a cgroup's freezer.

use super::{cgroup, procfs};
use crate::capture::Stopper;

/// All of them, since it runs only once each has let go.
pub fn stoppers(tid: u32) -> Vec<Stopper> {
    let freezers = cgroup::freezers(tid).into_iter().map(|(group, version)| Stopper::Freezer {
        cgroup: group.to_string_lossy().into_owned(),
        version,
    });
    freezers.chain(signal_or_debugger(tid)).collect()
}

fn signal_or_debugger(tid: u32) -> Option<Stopper> {
    let stat = procfs::stat(tid).filter(|stat| stat.is_stopped)?;
    let debugger = procfs::debugger(tid);
    if debugger.is_none() && !stat.is_held_by_debugger {
        return Some(Stopper::Signal);
    }
    let pid = debugger.and_then(|tid| procfs::status_number(tid, "Tgid")).unwrap_or(0);
    Some(Stopper::Debugger { pid, name: procfs::thread_name(pid, pid).unwrap_or_default() })
}
