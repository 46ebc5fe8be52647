//! What the kernel knows of a process's open sockets, pipes and locked files. None of it is payload.

use bytemuck::{Pod, Zeroable};

/// One run of the program reads this many descriptors, which is one word of the kernel's bitmap.
pub const BLOCK: usize = 64;
pub const NAME_BYTES: usize = 108;

pub mod kind {
    pub const TCP: u8 = 1;
    pub const UNIX: u8 = 2;
    pub const PIPE: u8 = 3;
    /// A file on which another process has a lock.
    pub const LOCKED_FILE: u8 = 4;
    pub const UDP: u8 = 5;
    pub const UNIX_DATAGRAM: u8 = 6;
}

/// The kernel's states of TCP, which unix sockets use too.
pub mod state {
    pub const ESTABLISHED: u8 = 1;
    pub const CONNECTING: u8 = 2;
    pub const CLOSE_WAIT: u8 = 8;
    pub const LISTENING: u8 = 10;
}

/// Who is in a socket's wait queue.
pub mod watcher {
    pub const NOBODY: u8 = 0;
    pub const EPOLL: u8 = 1;
    /// It is blocked in a read, a write, `poll` or `select`.
    pub const THREAD: u8 = 2;
}

/// Pairs are for this end and the other, or for what was received and what was sent.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    /// That of the other end is known only for a unix socket.
    pub inodes: [u64; 2],
    pub number: u32,
    pub kind: u8,
    pub state: u8,
    /// 1 if a listener made it.
    pub is_accepted: u8,
    pub is_ipv6: u8,
    pub watchers: [u8; 2],
    /// 1 if the last segment had data, and all that was sent has been acknowledged.
    pub ends_in_data: u8,
    /// 1 if the other process's lock is for writing.
    pub is_exclusive: u8,
    /// Of the bytes that wait to be acknowledged, those that have yet to be sent, and the most for one segment.
    pub held_bytes: u32,
    pub segment_bytes: u32,
    /// The holder of that lock, or the process that made the other end's listener.
    pub other_pid: u32,
    /// Bytes. Of a listener, the connections that wait and the most that may.
    pub queued: [u32; 2],
    /// Those with data.
    pub segments: [u32; 2],
    /// The kernel's ticks since the last data.
    pub data_ticks: [u32; 2],
    pub acknowledged_ticks: u32,
    /// Since the last segment of any kind.
    pub silent_us: u32,
    pub round_trip_us: u32,
    /// For a listener, the packets that it dropped.
    pub retransmissions: u32,
    pub addresses: [[u8; 16]; 2],
    pub ports: [u16; 2],
    /// That of a unix socket's listener. An abstract one begins with a 0.
    pub name: [u8; NAME_BYTES],
}
