//! What a system call's number says, in terms that are the same on every architecture.

use crate::capture::WaitReason::{self, *};
use stalltrace_common::control::Probe;

/// For waits whose kernel frames say nothing, or are not known.
pub fn wait_reason(call: u32) -> Option<WaitReason> {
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

pub fn slow_path(call: u32) -> Option<Probe> {
    Some(match libc::c_long::from(call) {
        libc::SYS_brk => Probe::Brk,
        libc::SYS_mmap => Probe::Mmap,
        libc::SYS_munmap => Probe::Munmap,
        libc::SYS_madvise => Probe::Madvise,
        _ => return None,
    })
}

/// Whether its first argument is the descriptor of a file that it may lock.
pub fn locks_file(call: u32) -> bool {
    matches!(libc::c_long::from(call), libc::SYS_flock | libc::SYS_fcntl)
}

/// Whether the process that ends its sleep is worth naming. Those that end a read or a poll are mostly clients.
pub fn awaits_process(call: u32) -> bool {
    use libc::*;
    const WRITES: [c_long; 6] =
        [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_msgsnd, SYS_mq_timedsend];
    const TAKES: [c_long; 4] = [SYS_semop, SYS_semtimedop, SYS_msgrcv, SYS_mq_timedreceive];
    locks_file(call) || WRITES.contains(&call.into()) || TAKES.contains(&call.into())
}
