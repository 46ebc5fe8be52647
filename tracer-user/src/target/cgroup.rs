//! Control groups, of either version.

use super::procfs;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

const MOUNTS: [&str; 4] =
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified", "/sys/fs/cgroup/cpu", "/sys/fs/cgroup/systemd"];

/// Takes a directory, or a path as `/proc/PID/cgroup` shows it.
pub fn directory(path: &Path) -> Result<PathBuf> {
    let relative = path.strip_prefix("/").unwrap_or(path);
    let mounted = MOUNTS.iter().map(|mount| Path::new(mount).join(relative));
    std::iter::once(path.to_owned())
        .chain(mounted)
        .find(|directory| directory.join("cgroup.procs").exists())
        .with_context(|| {
            format!(
                "no such cgroup: {}. Give a directory under /sys/fs/cgroup, or a path from \
                 /proc/PID/cgroup",
                path.display()
            )
        })
}

/// The processes in a cgroup and in all below it.
pub fn members(directory: &Path) -> Vec<u32> {
    let listed = procfs::read(directory.join("cgroup.procs")).unwrap_or_default();
    let mut pids: Vec<u32> = listed.lines().filter_map(|line| line.parse().ok()).collect();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            pids.extend(members(&entry.path()));
        }
    }
    pids
}

/// Whether its cgroup or one above has a CPU quota, or cannot be seen from here.
pub fn may_be_throttled(pid: u32) -> bool {
    let text = procfs::read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let groups: Vec<_> =
        text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).collect();
    let old = groups.iter().find(|(controllers, _)| controllers.split(',').any(|c| c == "cpu"));
    let (mount, file, unlimited) = match old {
        Some(_) => ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "-1"),
        None => ("/sys/fs/cgroup", "cpu.max", "max"),
    };
    let Some((_, path)) = old.or(groups.iter().find(|(controllers, _)| controllers.is_empty()))
    else {
        return false;
    };
    let own = Path::new(mount).join(path.trim_start_matches('/'));
    let limited = |group: &Path| {
        procfs::read(group.join(file)).is_some_and(|quota| !quota.starts_with(unlimited))
    };
    !own.exists() || own.ancestors().any(limited)
}
