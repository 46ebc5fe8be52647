//! The system calls that the standard library lacks. Userspace keeps its `unsafe` here.
//!
//! They go through rustix, which checks their arguments and results. libc serves only for the
//! calls that rustix does not have.

pub mod bpf;
pub mod lease;
pub mod link;
pub mod perf;
pub mod process;
pub mod shared;
pub mod trap;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::time::{ClockId, clock_gettime};
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use tokio::io::{Interest, unix::AsyncFd};

fn check(result: impl Into<i64>) -> io::Result<i64> {
    let result = result.into();
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Takes the result of a system call that makes a descriptor.
fn new_fd(result: i64) -> io::Result<OwnedFd> {
    // SAFETY: the call has just made this descriptor, and nothing else has it.
    check(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

fn clock_ns(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The time of day, since 1970.
pub fn unix_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// The clock of the kernel programs, which a time namespace does not shift.
pub fn now_ns() -> u64 {
    static SHIFT_NS: std::sync::LazyLock<i64> = std::sync::LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let mut fields = offsets.split_whitespace().skip(1).map(|field| field.parse().unwrap_or(0));
        fields.next().unwrap_or(0) * 1_000_000_000 + fields.next().unwrap_or(0)
    });
    clock_ns(ClockId::Monotonic).wrapping_sub_signed(*SHIFT_NS)
}

/// The clock by which `/proc` dates the start of a process.
pub fn uptime_ns() -> u64 {
    clock_ns(ClockId::Boottime)
}

/// The length of one of the kernel's ticks.
pub fn tick_ns() -> u64 {
    rustix::time::clock_getres(ClockId::MonotonicCoarse).tv_nsec as u64
}

pub fn online_cpu_count() -> usize {
    aya::util::online_cpus().map_or(1, |cpus| cpus.len())
}

pub fn thread_cpu_ns() -> u64 {
    clock_ns(ClockId::ThreadCPUTime)
}

pub fn process_cpu_ns() -> u64 {
    clock_ns(ClockId::ProcessCPUTime)
}

pub fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// The root of a new mount that is attached nowhere, and goes when the descriptor does.
pub fn mount_detached(filesystem: &CStr) -> io::Result<OwnedFd> {
    let context = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// A file that lives in memory, and that nobody else can change.
pub fn memory_file() -> io::Result<std::fs::File> {
    Ok(memfd_create(c"stalltrace", MemfdFlags::CLOEXEC)?.into())
}

/// A path to an open file that serves whatever has happened to its name.
pub fn path_of(fd: &impl AsRawFd) -> std::path::PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Lets the running tokio runtime wait for a descriptor.
pub fn watch_readable(fd: BorrowedFd) -> io::Result<AsyncFd<OwnedFd>> {
    let own = fd.try_clone_to_owned()?;
    // SAFETY: an owned descriptor stays open and the same for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(own, Interest::READABLE) }?)
}

/// Begins work of the start beside the rest, and gives the way to its result. On a single CPU it waits
/// until that is wanted, since two threads of ours would keep the target away twice as long.
pub fn beside<T: Default + Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Box<dyn FnOnce() -> T> {
    if std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() > 1) {
        let thread = std::thread::spawn(work);
        Box::new(|| thread.join().unwrap_or_default())
    } else {
        Box::new(work)
    }
}

/// A harmless system call whose second argument is `mark`.
pub fn marked_call(mark: u64) {
    // SAFETY: `getpid` ignores its arguments.
    unsafe { libc::syscall(libc::SYS_getpid, 0usize, mark) };
}

/// Has large blocks go back to the system when they are freed. glibc would raise both thresholds to
/// fit the unwind tables that are compiled at the start, and keep that memory for good.
pub fn fix_heap_thresholds() {
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: the call has no pointers.
        unsafe { libc::mallopt(threshold, 4 << 20) };
    }
}

/// What a `malloc` and `free` of one small block take here, at best.
pub fn allocation_ns() -> f64 {
    const BATCH: u32 = 2000;
    let batch_ns = |_| {
        let began_ns = now_ns();
        // SAFETY: each block is freed once, and never used.
        (0..BATCH).for_each(|_| unsafe { libc::free(std::hint::black_box(libc::malloc(32))) });
        now_ns() - began_ns
    };
    (0..8).map(batch_ns).min().unwrap_or(0) as f64 / f64::from(BATCH)
}

/// Returns freed heap to the system.
pub fn trim_heap() {
    // SAFETY: the call has no pointers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
