//! System calls on processes and threads.

use super::check;
use rustix::process::{self, Gid, Pid, Resource, Rlimit, Signal, Uid};
use rustix::thread;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

pub fn effective_uid() -> u32 {
    process::geteuid().as_raw()
}

/// The user and the group that made us root through sudo.
pub fn sudo_caller() -> Option<(u32, u32)> {
    let number = |name| std::env::var(name).ok()?.parse().ok();
    let uid = number("SUDO_UID").filter(|_| effective_uid() == 0)?;
    Some((uid, number("SUDO_GID").unwrap_or(uid)))
}

pub fn thread_id() -> u32 {
    thread::gettid().as_raw_pid() as u32
}

/// Takes the signals that have a name, and not the real-time ones, which libc reserves in part.
pub fn send_signal(pid: u32, signal: i32) {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(signal)) {
        // A process that has ended needs no signal.
        let _ = process::kill_process(pid, signal);
    }
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new one the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

const HIGHEST_REAL_TIME: i32 = 99;

/// Lets this thread run the moment that it wakes, even beside a real-time target. Where real-time
/// scheduling is refused, as in some cgroups, it gets the highest ordinary priority.
pub fn make_thread_urgent() {
    let parameters = libc::sched_param { sched_priority: HIGHEST_REAL_TIME };
    let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the parameters outlive the call.
    if unsafe { libc::sched_setscheduler(0, policy, &parameters) } != 0 {
        set_thread_nice(-20);
    }
}

pub fn is_real_time(tid: u32) -> bool {
    // SAFETY: takes no pointer.
    let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, tid) } as i32;
    matches!(
        policy & !libc::SCHED_RESET_ON_FORK,
        libc::SCHED_FIFO | libc::SCHED_RR | libc::SCHED_DEADLINE
    )
}

/// A copy of one of our parent's descriptors.
pub fn copy_from_parent(fd: i32) -> io::Result<OwnedFd> {
    let parent = process::getppid().ok_or(io::ErrorKind::NotFound)?;
    let parent = process::pidfd_open(parent, process::PidfdFlags::empty())?;
    Ok(process::pidfd_getfd(parent, fd, process::PidfdGetfdFlags::empty())?)
}

pub fn most_descriptors() -> u64 {
    process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Gives this thread a copy of the table of descriptors. What it opens from now on is closed at its
/// own end, and not one after another with the rest.
///
/// # Safety
/// No descriptor may pass between this thread and another afterwards.
pub unsafe fn keep_descriptors_apart() -> io::Result<()> {
    // SAFETY: the caller vouches for it.
    Ok(unsafe { thread::unshare_unsafe(thread::UnshareFlags::FILES) }?)
}

/// A killed process closes its descriptors one after another, and some take long. This keeps a socket
/// open in a thread that holds no other, so that it closes at once. The thread ends when the other end
/// closes. If the kernel cannot do that, the socket is given back.
pub fn hold_until_death(socket: UnixStream) -> Option<UnixStream> {
    let (fd, (tell, told)) = (socket.as_raw_fd() as u32, std::sync::mpsc::channel());
    let close = |first: u32, last: u32| {
        // SAFETY: it closes only this thread's copies, and the thread uses none of them.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) == 0 }
    };
    std::thread::spawn(move || {
        let is_apart = close(fd + 1, u32::MAX) && close(0, fd - 1);
        if tell.send(is_apart).is_ok() && is_apart {
            // SAFETY: this thread's copy of the socket has no other owner.
            let _ = unsafe { UnixStream::from_raw_fd(fd as i32) }.read_exact(&mut [0]);
        }
    });
    (told.recv() != Ok(true)).then_some(socket)
}

/// A refusal only leaves the priority as it was.
pub fn set_thread_nice(nice: i32) {
    let _ = process::setpriority_process(Some(thread::gettid()), nice);
}

/// Maps count against the limit on locked memory before Linux 5.11, and each module and each
/// armed probe takes a descriptor.
pub fn raise_limits() {
    for resource in [Resource::Memlock, Resource::Nofile] {
        if process::setrlimit(resource, Rlimit { current: None, maximum: None }).is_err() {
            let maximum = process::getrlimit(resource).maximum;
            let _ = process::setrlimit(resource, Rlimit { current: maximum, maximum });
        }
    }
}

/// Leaves the terminal's process group, whose stop and interrupt signals are not meant for us.
pub fn leave_session() {
    let _ = process::setsid();
}

/// Reads another process's memory, which neither stops nor wakes it.
pub fn read_memory(pid: u32, address: u64, into: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
    // SAFETY: the only memory written is `into`.
    let read = unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) };
    check(read as i64).map(|read| read as usize)
}

/// A timer that kills this process, even while it is stopped.
pub struct KillTimer(libc::timer_t);

impl KillTimer {
    pub fn new() -> io::Result<KillTimer> {
        let mut timer = std::ptr::null_mut();
        // SAFETY: all zeros is a valid `sigevent`, and both pointers outlive the call.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
            check(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))?;
        }
        Ok(KillTimer(timer))
    }

    /// 0 stops the timer.
    pub fn set(&self, after_ms: u32) {
        let (tv_sec, tv_nsec) = ((after_ms / 1000).into(), i64::from(after_ms % 1000) * 1_000_000);
        let time = libc::itimerspec {
            it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 },
            it_value: libc::timespec { tv_sec, tv_nsec },
        };
        // SAFETY: the timer is ours, and `time` outlives the call.
        unsafe { libc::timer_settime(self.0, 0, &time, std::ptr::null_mut()) };
    }
}

pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// Makes the command's child take on `user`, write its pid to `theirs`, and wait for a byte
/// before its `exec`. If `ours` closes first, it exits.
pub fn hold_before_exec(
    command: &mut Command,
    user: Option<Credentials>,
    ours: &UnixStream,
    mut theirs: UnixStream,
) {
    let ours = ours.as_raw_fd();
    // The child of a threaded process must not allocate, so the list is made before the fork.
    let user = user.map(|user| {
        let groups: Vec<_> = user.groups.into_iter().map(Gid::from_raw_unchecked).collect();
        (Uid::from_raw_unchecked(user.uid), Gid::from_raw_unchecked(user.gid), groups)
    });
    let hold = move || {
        // SAFETY: the child has its own copy of `ours`, and never uses it.
        unsafe { rustix::io::close(ours) };
        if let Some((uid, gid, groups)) = &user {
            // These change the calling thread only, and a forked child has no other.
            thread::set_thread_groups(groups)?;
            thread::set_thread_gid(*gid)?;
            thread::set_thread_uid(*uid)?;
        }
        theirs.write_all(&std::process::id().to_ne_bytes())?;
        if theirs.read_exact(&mut [0]).is_err() {
            // SAFETY: a forked child must not run the parent's exit handlers.
            unsafe { libc::_exit(1) };
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(hold) };
}
