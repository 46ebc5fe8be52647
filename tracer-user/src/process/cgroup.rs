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

/// From `/proc/PID/cgroup`: the path below the mount in the hierarchy of version 1 that has this
/// controller. The hierarchy of version 2 has the controller "".
fn path_in<'a>(memberships: &'a str, controller: &str) -> Option<&'a str> {
    let mut groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let (_, path) = groups.find(|(names, _)| names.split(',').any(|name| name == controller))?;
    Some(path.trim_start_matches('/'))
}

/// A process's cgroup for one controller, and whether that is of version 1.
fn controlling(pid: u32, controller: &str) -> Option<(PathBuf, bool)> {
    let memberships = procfs::read(format!("/proc/{pid}/cgroup"))?;
    let old = path_in(&memberships, controller);
    let mount = Path::new(MOUNTS[0]).join(if old.is_some() { controller } else { "" });
    Some((mount.join(old.or_else(|| path_in(&memberships, ""))?), old.is_some()))
}

/// The cgroups that were told to freeze, at or above a thread's own, each with its version.
pub fn freezers(tid: u32) -> Vec<(PathBuf, u8)> {
    let memberships = procfs::read(format!("/proc/{tid}/cgroup")).unwrap_or_default();
    // The first file tells of a freeze from above too, so one reading clears all that are thawed.
    // Version 2 is mounted beside version 1, or alone.
    let versions = [
        (1, "freezer", &["freezer"][..], ["freezer.state", "THAWED", "freezer.self_freezing"]),
        (2, "", &["unified", ""][..], ["cgroup.events", "frozen 0", "cgroup.freeze"]),
    ];
    let mut freezers = Vec::new();
    for (version, controller, mounts, [state, thawed, order]) in versions {
        let Some(path) = path_in(&memberships, controller) else { continue };
        let mut places = mounts.iter().map(|mount| Path::new(MOUNTS[0]).join(mount).join(path));
        let found = places.find_map(|own| Some((procfs::read(own.join(state))?, own)));
        let Some((_, own)) = found.filter(|(state, _)| !state.contains(thawed)) else { continue };
        // In a container the own cgroup is the mount's root, and then the path ends in a slash.
        let groups = own.components().as_path().ancestors();
        let told = groups.filter(|group| number(&group.join(order)) == Some(1));
        freezers.extend(told.map(|group| (group.to_owned(), version)));
    }
    freezers
}

fn number(file: &Path) -> Option<u64> {
    procfs::read(file)?.trim().parse().ok()
}

/// Whether its cgroup or one above has a CPU quota, or cannot be seen from here.
pub fn may_be_throttled(pid: u32) -> bool {
    let Some((own, is_old)) = controlling(pid, "cpu") else { return false };
    !own.exists() || CpuQuota::at_or_above(&own, is_old).next().is_some()
}

/// A cgroup that limits CPU time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuQuota {
    pub file: PathBuf,
}

impl CpuQuota {
    fn at_or_above(group: &Path, is_old: bool) -> impl Iterator<Item = CpuQuota> {
        let name = if is_old { "cpu.cfs_quota_us" } else { "cpu.max" };
        let groups = group.ancestors().map(move |group| CpuQuota { file: group.join(name) });
        groups.filter(|group| group.read().is_some())
    }

    /// `None` unless the process is under exactly one, since another might bind next.
    pub fn only_one_of(pid: u32) -> Option<CpuQuota> {
        let (own, is_old) = controlling(pid, "cpu")?;
        let mut limited = CpuQuota::at_or_above(&own, is_old);
        limited.next().filter(|_| limited.next().is_none())
    }

    /// The quota and its period, in microseconds.
    pub fn read(&self) -> Option<(u64, u64)> {
        let text = procfs::read(&self.file)?;
        let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
        let quota_us = numbers.next()??;
        let apart = || number(&self.file.with_file_name("cpu.cfs_period_us"));
        Some((quota_us, numbers.next().unwrap_or_else(apart)?))
    }
}

/// In version 1 not even a fatal signal ends a frozen process, so this one moves to where none is frozen.
pub fn leave_freezer() -> std::io::Result<()> {
    match controlling(std::process::id(), "freezer") {
        Some((_, true)) => fs::write(Path::new(MOUNTS[0]).join("freezer/cgroup.procs"), "0"),
        _ => Ok(()),
    }
}

/// A cgroup that limits memory.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct MemoryLimit {
    pub directory: PathBuf,
    is_old: bool,
}

/// The counters run since the cgroup was made. Some kernels lack some.
#[derive(Debug, PartialEq)]
pub struct MemoryUsage {
    pub limit_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub reclaimed_bytes: Option<u64>,
    pub refaulted_bytes: Option<u64>,
}

impl MemoryLimit {
    /// A process's cgroup and those above it.
    fn at_or_above(pid: u32) -> Vec<MemoryLimit> {
        let Some((own, is_old)) = controlling(pid, "memory") else { return Vec::new() };
        own.ancestors()
            .map(|directory| MemoryLimit { directory: directory.into(), is_old })
            .collect()
    }

    /// The lowest limit on a process, if it has one.
    pub fn of(pid: u32) -> Option<MemoryLimit> {
        let groups = MemoryLimit::at_or_above(pid).into_iter();
        groups.filter_map(|group| Some((group.limit_bytes()?, group))).min().map(|(_, group)| group)
    }

    fn number(&self, file: &str) -> Option<u64> {
        number(&self.directory.join(file))
    }

    /// Its files that hold a limit. Version 1 spells "no limit" as a huge number.
    fn limits(&self) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
        let names = match self.is_old {
            true => ["memory.limit_in_bytes", "memory.memsw.limit_in_bytes"],
            false => ["memory.max", "memory.high"],
        };
        let limits = names.map(|name| Some((self.number(name)?, self.directory.join(name))));
        limits.into_iter().flatten().filter(|(bytes, _)| *bytes < 1 << 62)
    }

    pub fn limit_bytes(&self) -> Option<u64> {
        self.limits().min().map(|(bytes, _)| bytes)
    }

    /// The file of the lowest limit on a process, and how far that can be raised before it meets
    /// another limit, or takes half of what the host has left.
    pub fn ceiling(pid: u32, available_bytes: u64) -> Option<(PathBuf, u64)> {
        let mut limits: Vec<_> =
            MemoryLimit::at_or_above(pid).iter().flat_map(MemoryLimit::limits).collect();
        limits.sort_unstable();
        let ((lowest, file), others) = limits.split_first()?;
        let next = others.first().map_or(u64::MAX, |(bytes, _)| *bytes);
        Some((file.clone(), next.min(lowest + available_bytes / 2)))
    }

    /// What more it can take without a kill. The cache of files counts as free.
    pub fn free_bytes(&self) -> Option<u64> {
        let MemoryUsage { limit_bytes, used_bytes, .. } = self.read();
        let stat = procfs::read(self.directory.join("memory.stat"))?;
        let prefix = if self.is_old { "total_" } else { "" };
        let rows = stat.lines().filter_map(|line| line.strip_prefix(prefix)?.split_once(' '));
        let cache = rows.filter(|(name, _)| matches!(*name, "active_file" | "inactive_file"));
        let cache_bytes: u64 = cache.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
        Some((limit_bytes? + cache_bytes).saturating_sub(used_bytes?))
    }

    pub fn read(&self) -> MemoryUsage {
        let stat = procfs::read(self.directory.join("memory.stat")).unwrap_or_default();
        let bytes = |prefix: &str| {
            let rows = stat.lines().filter_map(|line| line.split_once(' '));
            let own = rows.filter(|(name, _)| {
                name.strip_prefix(prefix).is_some_and(|rest| ["", "_anon", "_file"].contains(&rest))
            });
            let pages = own
                .filter_map(|(_, count)| count.parse::<u64>().ok())
                .reduce(u64::saturating_add)?;
            Some(pages.saturating_mul(crate::sys::page_bytes() as u64))
        };
        MemoryUsage {
            limit_bytes: self.limit_bytes(),
            used_bytes: self.number(if self.is_old {
                "memory.usage_in_bytes"
            } else {
                "memory.current"
            }),
            // Version 1 counts only the pages that left the cgroup, whether reclaimed or freed.
            reclaimed_bytes: bytes(if self.is_old { "total_pgpgout" } else { "pgsteal" }),
            refaulted_bytes: bytes(if self.is_old {
                "total_workingset_refault"
            } else {
                "workingset_refault"
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(is_old: bool, files: &[(&str, &str)]) -> MemoryUsage {
        let directory = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
        MemoryLimit { directory: directory.path().into(), is_old }.read()
    }

    #[test]
    fn a_controller_is_found_among_those_that_share_a_hierarchy() {
        let memberships = "4:cpu,cpuacct:/a:b\n3:cpuset:/c\n0::/d/e\n";
        let paths = ["cpu", "cpuacct", "", "freezer"].map(|name| path_in(memberships, name));
        assert_eq!(paths, [Some("a:b"), Some("a:b"), Some("d/e"), None]);
    }

    #[test]
    fn both_versions_give_the_same_figures() {
        let old = [
            ("memory.limit_in_bytes", "900\n"),
            ("memory.usage_in_bytes", "800\n"),
            (
                "memory.stat",
                "pgpgout 1\ntotal_workingset_refault_anon 2\ntotal_workingset_refault_file 3\ntotal_pgpgout 7\n",
            ),
        ];
        let new = [
            ("memory.max", "max\n"),
            ("memory.high", "900\n"),
            ("memory.current", "800\n"),
            (
                "memory.stat",
                "workingset_refault_anon 2\nworkingset_refault_file 3\npgsteal 7\npgsteal_direct 7\n",
            ),
        ];
        let [reclaimed_bytes, refaulted_bytes] =
            [7, 5].map(|pages| Some(pages * crate::sys::page_bytes() as u64));
        let expected = MemoryUsage {
            limit_bytes: Some(900),
            used_bytes: Some(800),
            reclaimed_bytes,
            refaulted_bytes,
        };
        assert_eq!(usage(true, &old), expected);
        assert_eq!(usage(false, &new), expected);
        assert_eq!(
            usage(true, &[("memory.limit_in_bytes", "9223372036854771712\n")]).limit_bytes,
            None
        );
    }
}
