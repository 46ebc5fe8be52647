//! The descriptors that a blocked thread waits on, by its system call.

use crate::process::{memory, procfs};

/// Of a larger set, only the first are read.
const MOST_POLLED: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Read,
    Write,
    Poll,
    Select,
    Epoll,
    Lock,
    Open,
    WaitForChild,
    Sleep,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wants {
    Data,
    /// The thread would not sleep if there were any.
    Room,
    /// An epoll that is triggered by edges asks for both all the time.
    Either,
}

pub type Awaited = (u32, Wants);

impl Wants {
    /// `poll` has the same bits as `epoll`.
    fn of(events: u32) -> Wants {
        match [libc::EPOLLOUT, libc::EPOLLET].map(|bit| events & bit as u32 != 0) {
            [false, _] => Wants::Data,
            [true, false] => Wants::Room,
            [true, true] => Wants::Either,
        }
    }
}

impl Call {
    pub fn of(number: u32) -> Option<Call> {
        Some(match libc::c_long::from(number) {
            libc::SYS_read
            | libc::SYS_readv
            | libc::SYS_recvfrom
            | libc::SYS_recvmsg
            | libc::SYS_recvmmsg => Call::Read,
            libc::SYS_accept | libc::SYS_accept4 | libc::SYS_connect => Call::Read,
            libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_sendto
            | libc::SYS_sendmsg
            | libc::SYS_sendmmsg
            | libc::SYS_sendfile => Call::Write,
            libc::SYS_ppoll => Call::Poll,
            libc::SYS_pselect6 => Call::Select,
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 => Call::Epoll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_poll => Call::Poll,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_select => Call::Select,
            #[cfg(target_arch = "x86_64")]
            libc::SYS_epoll_wait => Call::Epoll,
            libc::SYS_flock | libc::SYS_fcntl => Call::Lock,
            libc::SYS_openat => Call::Open,
            libc::SYS_wait4 | libc::SYS_waitid => Call::WaitForChild,
            libc::SYS_nanosleep | libc::SYS_clock_nanosleep => Call::Sleep,
            _ => return None,
        })
    }

    pub fn descriptors(self, tid: u32, [first, second, third]: [u64; 3]) -> Vec<Awaited> {
        let count = |argument: u64| (argument as u32 as usize).min(MOST_POLLED);
        match self {
            Call::Read | Call::Lock => vec![(first as u32, Wants::Data)],
            Call::Write => vec![(first as u32, Wants::Room)],
            Call::Poll => {
                // Each entry is a descriptor, and the events that are wanted in the low half of a word.
                let mut entries = vec![[0u32; 2]; count(second)];
                let read =
                    memory::Live::of(tid).read_into(first, bytemuck::cast_slice_mut(&mut entries));
                entries.retain(|_| read.is_some());
                entries.into_iter().map(|[own, events]| (own, Wants::of(events & 0xffff))).collect()
            }
            Call::Select => {
                let set = |(at, wants): (u64, Wants)| {
                    let mut bytes =
                        vec![0; (first as u32 as usize).min(libc::FD_SETSIZE).div_ceil(8)];
                    memory::Live::of(tid).read_into(at, &mut bytes);
                    let all = (0..8 * bytes.len())
                        .filter(move |bit| bytes[bit / 8] >> (bit % 8) & 1 != 0);
                    all.map(move |bit| (bit as u32, wants))
                };
                [(second, Wants::Data), (third, Wants::Room)].into_iter().flat_map(set).collect()
            }
            Call::Epoll => {
                let list = procfs::read(format!("/proc/{tid}/fdinfo/{}", first as u32))
                    .unwrap_or_default();
                let entry = |line: &str| {
                    let mut words = line.strip_prefix("tfd:")?.split_whitespace();
                    let (own, events) =
                        (words.next()?.parse().ok()?, u32::from_str_radix(words.nth(1)?, 16).ok()?);
                    Some((own, Wants::of(events)))
                };
                list.lines().filter_map(entry).collect()
            }
            Call::Open | Call::WaitForChild | Call::Sleep => Vec::new(),
        }
    }
}
