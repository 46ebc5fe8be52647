//! What a tracer itself takes.

use stalltrace_tests::children_of;
use std::collections::HashMap;
use std::fs;
use std::os::unix::thread::JoinHandleExt;
use std::path::PathBuf;
use std::thread::JoinHandle;

/// The CPU time that these processes have used.
pub fn cpu_s(pids: &[u32]) -> f64 {
    // SAFETY: the call writes only to the clock.
    let of_one =
        |&pid: &u32| clock_s(|clock| unsafe { libc::clock_getcpuclockid(pid as i32, clock) });
    pids.iter().map(of_one).sum()
}

pub fn thread_cpu_s<T>(thread: &JoinHandle<T>) -> f64 {
    // SAFETY: the thread has not been joined, and the call writes only to the clock.
    clock_s(|clock| unsafe { libc::pthread_getcpuclockid(thread.as_pthread_t(), clock) })
}

/// 0 if there is no such clock.
fn clock_s(find: impl FnOnce(&mut libc::clockid_t) -> i32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    if find(&mut clock) == 0 {
        // SAFETY: the call writes only to this local.
        unsafe { libc::clock_gettime(clock, &mut time) };
    }
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The CPU time of the children that we have waited for, with that of theirs.
pub fn reaped_cpu_s() -> f64 {
    // SAFETY: all zeros is a valid `rusage`, and the call writes only to that.
    let used = unsafe {
        let mut used: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut used);
        used
    };
    [used.ru_utime, used.ru_stime]
        .iter()
        .map(|own| own.tv_sec as f64 + own.tv_usec as f64 / 1e6)
        .sum()
}

pub fn with_children(pid: u32) -> Vec<u32> {
    [vec![pid], children_of(pid)].concat()
}

/// The most that each of these processes has had resident, summed, with the BPF maps that they hold.
/// What they share counts once: a map that is mapped, and the program's own pages.
pub fn peak_mb(pids: &[u32]) -> f64 {
    let own_kib = |(place, pid): (usize, &u32)| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let is_a_copy = place > 0 && program(*pid) == program(pids[0]);
        let shared_kib = if is_a_copy { field(&status, "RssFile")? } else { mapped_maps_kib(*pid) };
        Some(field(&status, "VmHWM")?.saturating_sub(shared_kib))
    };
    pids.iter().enumerate().filter_map(own_kib).sum::<u64>() as f64 * 1024.0 / 1e6 + maps_mb(pids)
}

pub fn forget_peak(pid: u32) {
    fs::write(format!("/proc/{pid}/clear_refs"), "5").expect("the tracer is running");
}

/// One process's peak resident size alone, or 0 once it has ended.
pub fn own_peak_mb(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    field(&status, "VmHWM").unwrap_or(0) as f64 * 1024.0 / 1e6
}

fn program(pid: u32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// The kernel makes all of such a mapping resident at once.
fn mapped_maps_kib(pid: u32) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let bytes = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    maps.lines().filter(|line| line.ends_with("bpf-map")).filter_map(bytes).sum::<u64>() / 1024
}

/// The kernel's memory for the BPF maps that these processes hold.
fn maps_mb(pids: &[u32]) -> f64 {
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
