//! The functions and system calls by which waits are known.

use crate::capture::WaitReason::{self, *};

/// What a function on the stack of a futex wait says about it.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Mutex,
    /// A lock inside libc, such as an arena's or a stream's.
    Private,
    PthreadRwlock,
    /// Rust's, whose writers sleep on a word this far into it.
    StdRwlock(u64),
    /// parking_lot's, which sleep on a word of the thread's own.
    ParkedMutex,
    ParkedRwlock,
    Semaphore,
    Metadata,
    Idle(WaitReason),
}

/// A name matches if it holds all the parts. The first row that matches wins.
const USER: &[(&[&str], Sign)] = &[
    (&["MDL_wait::timed_wait"], Sign::Metadata),
    (&["__lll_lock_wait_private"], Sign::Private),
    (&["__lll_lock_wait"], Sign::Mutex),
    (&["pthread_mutex_", "lock"], Sign::Mutex),
    (&["mtx_", "lock"], Sign::Mutex),
    (&["pthread_rwlock_", "lock"], Sign::PthreadRwlock),
    (&["pthread_cond_"], Sign::Idle(Condition)),
    (&["pthread_barrier_wait"], Sign::Idle(Condition)),
    (&["pthread_", "join"], Sign::Idle(Join)),
    (&["sem_", "wait"], Sign::Semaphore),
    (&["parking_lot", "Condvar"], Sign::Idle(Condition)),
    (&["RawMutex", "lock_slow"], Sign::ParkedMutex),
    (&["RawRwLock", "_slow"], Sign::ParkedRwlock),
    (&["RawRwLock", "wait_for_readers"], Sign::ParkedRwlock),
    (&["Mutex", "lock_contended"], Sign::Mutex),
    (&["RwLock", "read_contended"], Sign::StdRwlock(0)),
    (&["RwLock", "write_contended"], Sign::StdRwlock(4)),
    (&["std::", "Condvar"], Sign::Idle(Condition)),
    (&["std::thread", "park"], Sign::Idle(Condition)),
    (&["runtime.lock2"], Sign::Mutex),
    (&["runtime.note"], Sign::Idle(Condition)),
];

pub fn of_function(name: &str) -> Option<Sign> {
    USER.iter()
        .find(|(parts, _)| parts.iter().all(|part| name.contains(part)))
        .map(|(_, sign)| *sign)
}

/// The kernel's ways into its own locks. The first frame that is none of them takes the lock.
pub const KERNEL_LOCKS: &[&str] = &[
    "rwsem_down_",
    "down_read",
    "down_write",
    "__down",
    "__mutex_lock",
    "mutex_lock",
    "percpu_rwsem_wait",
    "__percpu_down_read",
    "percpu_down_",
    "rt_mutex_lock",
    "mmap_read_lock",
    "mmap_write_lock",
];

pub const MMAP_LOCK_TAKERS: &[&str] = &[
    "mmap",
    "munmap",
    "mprotect",
    "madvise",
    "mremap",
    "sys_brk",
    "page_fault",
    "user_addr_fault",
    "lock_mm_and_find_vma",
    "mm_populate",
    "access_remote_vm",
    "exit_mm",
    "dup_mm",
];

pub const FILE_LOCKS: &[&str] =
    &["lock_inode_wait", "fcntl_setlk", "do_lock_file_wait", "sys_flock"];

/// A kernel frame that holds the text gives the reason. Earlier rows win.
pub const KERNEL: &[(&str, WaitReason)] = &[
    ("uprobe_start_dup_mmap", Tracer),
    ("handle_mm_fault", PageFault),
    ("io_schedule", Disk),
    ("fsync", Disk),
    ("jbd2_", Disk),
    ("xlog_", Disk),
    ("blk_", Disk),
    ("io_getevents", Poll),
    ("ep_poll", Poll),
    ("do_sys_poll", Poll),
    ("do_select", Poll),
    ("io_cqring_wait", Poll),
    ("nanosleep", Sleep),
    ("sock_", Network),
    ("unix_", Network),
    ("inet_", Network),
    ("tcp_", Network),
    ("skb_", Network),
    ("pipe_", Pipe),
    ("tty_", Pipe),
    ("do_wait", Join),
    ("kernel_clone", Join),
    ("sigtimedwait", Condition),
    ("sigsuspend", Condition),
    ("sys_pause", Condition),
    ("eventfd_read", Condition),
    ("signalfd_", Condition),
    ("timerfd_read", Sleep),
    ("futex_wait", Condition),
];

/// For waits whose kernel frames say nothing, or are not known.
pub fn of_call(call: u32) -> Option<WaitReason> {
    Some(match libc::c_long::from(call) {
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => Sleep,
        libc::SYS_ppoll
        | libc::SYS_pselect6
        | libc::SYS_epoll_pwait
        | libc::SYS_epoll_pwait2
        | libc::SYS_io_uring_enter => Poll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll | libc::SYS_select | libc::SYS_epoll_wait => Poll,
        libc::SYS_fsync
        | libc::SYS_fdatasync
        | libc::SYS_sync
        | libc::SYS_syncfs
        | libc::SYS_msync
        | libc::SYS_pread64
        | libc::SYS_pwrite64
        | libc::SYS_preadv
        | libc::SYS_pwritev
        | libc::SYS_fallocate
        | libc::SYS_ftruncate => Disk,
        libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_connect
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_sendto
        | libc::SYS_sendmsg => Network,
        libc::SYS_wait4 | libc::SYS_waitid => Join,
        libc::SYS_futex | libc::SYS_rt_sigtimedwait | libc::SYS_rt_sigsuspend => Condition,
        _ => return None,
    })
}
