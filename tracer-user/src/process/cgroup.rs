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

/// A process's cgroup for one controller, and whether that is of version 1.
fn controlling(pid: u32, controller: &str) -> Option<(PathBuf, bool)> {
    let text = procfs::read(format!("/proc/{pid}/cgroup"))?;
    let groups: Vec<_> =
        text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).collect();
    let old =
        groups.iter().find(|(controllers, _)| controllers.split(',').any(|c| c == controller));
    let (_, path) = old.or(groups.iter().find(|(controllers, _)| controllers.is_empty()))?;
    let mount = Path::new(MOUNTS[0]).join(if old.is_some() { controller } else { "" });
    Some((mount.join(path.trim_start_matches('/')), old.is_some()))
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
        let apart =
            || procfs::read(self.file.with_file_name("cpu.cfs_period_us"))?.trim().parse().ok();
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
    /// The lowest limit on a process, if it has one.
    pub fn of(pid: u32) -> Option<MemoryLimit> {
        let (own, is_old) = controlling(pid, "memory")?;
        let groups =
            own.ancestors().map(|directory| MemoryLimit { directory: directory.into(), is_old });
        groups.filter_map(|group| Some((group.limit_bytes()?, group))).min().map(|(_, group)| group)
    }

    fn number(&self, file: &str) -> Option<u64> {
        procfs::read(self.directory.join(file))?.trim().parse().ok()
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
        let (own, is_old) = controlling(pid, "memory")?;
        let groups =
            own.ancestors().map(|directory| MemoryLimit { directory: directory.into(), is_old });
        let mut limits: Vec<_> = groups.flat_map(|group| group.limits()).collect();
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
