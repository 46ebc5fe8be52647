//! What a tracer itself takes.

use stalltrace_tests::children_of;
use std::collections::HashMap;
use std::fs;

/// The CPU time that these processes have used.
pub fn cpu_s(pids: &[u32]) -> f64 {
    let of_one = |&pid: &u32| {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both calls write only to these locals.
        unsafe {
            if libc::clock_getcpuclockid(pid as i32, &mut clock) == 0 {
                libc::clock_gettime(clock, &mut time);
            }
        }
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    pids.iter().map(of_one).sum()
}

pub fn with_children(pid: u32) -> Vec<u32> {
    [vec![pid], children_of(pid)].concat()
}

/// The most that each of these processes has had resident, summed.
pub fn peak_resident_mb(pids: &[u32]) -> f64 {
    let peak_kib = |pid| field(&fs::read_to_string(format!("/proc/{pid}/status")).ok()?, "VmHWM");
    pids.iter().filter_map(peak_kib).sum::<u64>() as f64 * 1024.0 / 1e6
}

/// The kernel's memory for the BPF maps that these processes hold.
pub fn maps_mb(pids: &[u32]) -> f64 {
    let infos = pids.iter().flat_map(|&pid| descriptors(pid));
    let maps: HashMap<u64, u64> = infos
        .filter_map(|info| Some((field(&info, "map_id")?, field(&info, "memlock")?)))
        .collect();
    maps.values().sum::<u64>() as f64 / 1e6
}

/// What the kernel says of each open file of a process.
pub fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect()
}

/// The number on a line `NAME: NUMBER` of a file in /proc.
pub fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    rest.split_whitespace().next()?.parse().ok()
}
