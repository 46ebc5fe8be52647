//! What keeps a thread from running: a signal, a debugger, or a cgroup's freezer.

use super::procfs;
use crate::capture::Stopper;
use std::path::Path;

const OLD_MOUNT: &str = "/sys/fs/cgroup/freezer";
/// Beside version 1, and alone.
const NEW_MOUNTS: [&str; 2] = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];

/// All of them, since it runs only once each has let go.
pub fn stoppers(tid: u32) -> Vec<Stopper> {
    let cgroups = procfs::read(format!("/proc/{tid}/cgroup")).unwrap_or_default();
    cgroups.lines().flat_map(freezers).chain(signal_or_debugger(tid)).collect()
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

/// For a line of `/proc/PID/cgroup`: that cgroup and those above, as far as they were told to freeze.
fn freezers(line: &str) -> Vec<Stopper> {
    let mut fields = line.splitn(3, ':').skip(1);
    let (Some(controllers), Some(path)) = (fields.next(), fields.next()) else { return Vec::new() };
    let path = Path::new(path.trim_start_matches('/'));
    // The first file tells of a freeze from above too, so one reading clears all that are thawed.
    let (mounts, version, [state, thawed], order) = match controllers {
        "" => (&NEW_MOUNTS[..], 2, ["cgroup.events", "frozen 0"], "cgroup.freeze"),
        _ if controllers.split(',').any(|name| name == "freezer") => {
            (&[OLD_MOUNT][..], 1, ["freezer.state", "THAWED"], "freezer.self_freezing")
        }
        _ => return Vec::new(),
    };
    let mut places = mounts.iter().map(|mount| Path::new(mount).join(path));
    let found = places.find_map(|own| Some((procfs::read(own.join(state))?, own)));
    let Some((_, own)) = found.filter(|(state, _)| !state.contains(thawed)) else {
        return Vec::new();
    };
    // In a container the own cgroup is the mount's root, and then the path ends in a slash.
    own.components()
        .as_path()
        .ancestors()
        .filter(|group| procfs::read(group.join(order)).is_some_and(|told| told.trim() == "1"))
        .map(|group| Stopper::Freezer { cgroup: group.to_string_lossy().into_owned(), version })
        .collect()
}
