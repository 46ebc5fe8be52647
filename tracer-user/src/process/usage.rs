//! How much memory a process takes, and how much more it may.

use super::cgroup::MemoryLimit;
use super::procfs;
use crate::capture::{MemoryReading, Room};

fn bytes_in(text: &str, key: &str) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// The kernel's counters. Unlike `smaps`, they take no walk of the page tables and no lock.
pub fn read(tid: u32, at_ns: u64) -> Option<MemoryReading> {
    let status = procfs::read(format!("/proc/{tid}/status"))?;
    Some(MemoryReading {
        at_ns,
        resident_bytes: bytes_in(&status, "VmRSS")?,
        anonymous_bytes: bytes_in(&status, "RssAnon")?,
        shared_bytes: bytes_in(&status, "RssShmem")?,
        swapped_bytes: bytes_in(&status, "VmSwap")?,
        huge_bytes: bytes_in(&status, "HugetlbPages").unwrap_or(0),
        reserved_bytes: bytes_in(&status, "VmSize"),
        writable_bytes: bytes_in(&status, "VmData"),
        ..MemoryReading::default()
    })
}

/// How many processes the kernel has killed for lack of memory, in a cgroup or on the host.
pub fn oom_kills() -> u64 {
    let counters = procfs::read("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

pub fn available_bytes() -> Option<u64> {
    bytes_in(&procfs::read("/proc/meminfo")?, "MemAvailable")
}

/// Until the kernel must swap or kill.
pub fn room(pid: u32) -> Option<Room> {
    let host = available_bytes()?;
    let limited = MemoryLimit::of(pid).and_then(|limit| {
        let cgroup = (limit.directory.to_string_lossy().into_owned(), limit.limit_bytes()?);
        Some(Room { bytes: limit.free_bytes()?, cgroup: Some(cgroup) })
    });
    Some(limited.filter(|room| room.bytes < host).unwrap_or(Room { bytes: host, cgroup: None }))
}
