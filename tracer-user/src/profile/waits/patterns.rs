//! The functions by which waits are known.

use crate::capture::WaitReason::{self, *};

/// What a function on the stack of a futex wait says about it.
#[derive(Clone, Copy, PartialEq)]
pub enum Primitive {
    Mutex,
    /// A lock inside libc, such as an arena's or a stream's.
    Private,
    PthreadRwlock,
    /// Rust's, whose writers sleep on a word this far into it.
    StdRwlock(u64),
    /// parking_lot's, which sleep on a word of the thread's own.
    ParkedMutex,
    ParkedRwlock,
    /// Go's, from 1.24 on, which does the same.
    GoParked,
    Semaphore,
    Idle(WaitReason),
}

/// A name matches if it holds all the parts. The first row that matches wins.
const USER: &[(&[&str], Primitive)] = &[
    (&["__lll_lock_wait_private"], Primitive::Private),
    (&["__lll_lock_wait"], Primitive::Mutex),
    (&["pthread_mutex_", "lock"], Primitive::Mutex),
    (&["mtx_", "lock"], Primitive::Mutex),
    (&["pthread_rwlock_", "lock"], Primitive::PthreadRwlock),
    (&["pthread_cond_"], Primitive::Idle(Condition)),
    (&["pthread_barrier_wait"], Primitive::Idle(Condition)),
    (&["pthread_", "join"], Primitive::Idle(Join)),
    (&["sem_", "wait"], Primitive::Semaphore),
    (&["parking_lot", "Condvar"], Primitive::Idle(Condition)),
    (&["RawMutex", "lock_slow"], Primitive::ParkedMutex),
    (&["RawRwLock", "_slow"], Primitive::ParkedRwlock),
    (&["RawRwLock", "wait_for_readers"], Primitive::ParkedRwlock),
    (&["Mutex", "lock_contended"], Primitive::Mutex),
    (&["RwLock", "read_contended"], Primitive::StdRwlock(0)),
    (&["RwLock", "write_contended"], Primitive::StdRwlock(4)),
    (&["std::", "Condvar"], Primitive::Idle(Condition)),
    (&["std::thread", "park"], Primitive::Idle(Condition)),
    (&["runtime.semasleep"], Primitive::GoParked),
    (&["runtime.lock2"], Primitive::Mutex),
    (&["runtime.note"], Primitive::Idle(Condition)),
];

pub fn of_function(name: &str) -> Option<Primitive> {
    USER.iter()
        .find(|(parts, _)| parts.iter().all(|part| name.contains(part)))
        .map(|(_, sign)| *sign)
}

/// The kernel's ways into its own locks. The first frame that is none of them takes the lock.
pub const KERNEL_LOCKS: &[&str] = &[
    "rwsem_down_*",
    "down",
    "down_*",
    "__down*",
    "___down*",
    "__mutex_lock*",
    "mutex_lock*",
    "percpu_rwsem_wait*",
    "__percpu_down_read*",
    "percpu_down_*",
    "rt_mutex_lock*",
    "mmap_read_lock*",
    "mmap_write_lock*",
    "*vma_start_write*",
    "__vma_enter_locked",
];

/// The writer of one mapping waits for the page faults that are under way in it.
pub const VMA_LOCKS: &[&str] = &["*vma_start_write*", "__vma_enter_locked"];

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
];
