//! What a recording takes of the host: descriptors, memory and its turn on the CPUs.

use crate::probes::Capacity;
use crate::process::cgroup::MemoryLimit;
use crate::process::procfs;
use crate::sys;
use anyhow::{Result, ensure};

/// The maps, programs and probes, and then each CPU's perf events.
const FIXED_DESCRIPTORS: usize = 120;
const DESCRIPTORS_PER_CPU: usize = 4;
/// The kernel's types and symbols, and a server's tables.
const OWN_BYTES: usize = 45 << 20;
/// High enough to keep up beside a target that has all the CPUs.
const PROMPT_NICE: i32 = -15;

pub fn check_descriptors() -> Result<()> {
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let needed = open + FIXED_DESCRIPTORS + DESCRIPTORS_PER_CPU * sys::online_cpu_count();
    let limit = sys::process::most_descriptors();
    ensure!(
        limit >= needed as u64,
        "too few file descriptors: the hard limit is {limit}, and a recording needs about {needed}. \
         Raise it with `ulimit -n {}`, or in a container with --ulimit nofile",
        needed.next_multiple_of(4096)
    );
    Ok(())
}

pub fn memory_bytes(capacity: &Capacity) -> usize {
    capacity.kernel_bytes(aya::util::nr_cpus().unwrap_or(1)) + OWN_BYTES
}

/// Past its limit the kernel kills a process of our cgroup, which may well be the target.
pub fn check_memory(needed_bytes: usize) -> Result<()> {
    let Some(limit) = MemoryLimit::of(std::process::id()) else { return Ok(()) };
    let free_bytes = limit.free_bytes().unwrap_or(u64::MAX);
    ensure!(
        free_bytes >= needed_bytes as u64,
        "too little memory: the cgroup {} has {} MB left, and a recording needs about {} MB. Raise its \
         limit, or run stalltrace from outside it",
        limit.directory.display(),
        free_bytes / 1_000_000,
        needed_bytes.div_ceil(1_000_000)
    );
    Ok(())
}

/// For short pieces of work, which must be on time.
pub fn be_prompt() {
    sys::process::set_thread_nice(PROMPT_NICE);
}

/// For long ones. Where threads get a CPU at once, we are one like them, and keep none waiting for
/// more than a turn. Where they queue anyway, our weight grows with the queue, so that we still get on.
pub fn be_fair() {
    /// Each step of niceness changes a thread's weight by this factor.
    const STEP: f64 = 1.25;
    let load = procfs::read("/proc/loadavg").unwrap_or_default();
    let runnable =
        load.split([' ', '/']).nth(3).and_then(|count| count.parse().ok()).unwrap_or(1.0);
    let queue = ((runnable - 1.0) / sys::online_cpu_count() as f64).max(1.0);
    sys::process::set_thread_nice((-2.0 * queue.log(STEP)).max(PROMPT_NICE.into()) as i32);
}
