//! What every switch touches, in one map whose address is written into the instructions. A lookup
//! in an ordinary array takes eight of them and two jumps.

use crate::control::Control;
use crate::records::Thread;

/// A byte for each `pid % WATCHED`, set if such a process may be traced.
pub const WATCHED: usize = 1 << 16;
/// Set in that byte if the process may be a target, may publish wait events, or may be followed.
pub const WATCH_TARGET: u8 = 1;
pub const WATCH_WAIT_EVENTS: u8 = 2;
pub const WATCH_FOLLOWED: u8 = 4;

/// A thread that leaves the CPU notes its id and the time in slot `tid % SLEEPERS`. Userspace
/// takes the notes that have grown old.
pub const SLEEPERS: usize = 1 << 13;
pub const SLEEPER_TIME_SHIFT: u32 = 22;
/// Set in the note of what looks like a wait for a mutex, until userspace has looked for its owner.
pub const SLEEPER_ON_MUTEX: u64 = 1 << 63;

/// A thread's record is in slot `tid % THREAD_SLOTS`, or if another has that, in a hash map.
pub const THREAD_SLOTS: usize = 1 << 12;

/// The name of the address that userspace last asked about, up to its first 0.
pub type KernelName = [u8; 256];

/// Each part begins on a cache line. Linux 5.10 allows a value 4 MiB.
#[repr(C)]
pub struct Shared {
    pub watched: [u8; WATCHED],
    pub sleepers: [u64; SLEEPERS],
    pub threads: [Thread; THREAD_SLOTS],
    pub kernel_name: KernelName,
    pub control: Control,
}

impl Shared {
    /// The high half of a constant whose low half is the offset of the part whose address is to
    /// replace it.
    pub const MARK: u32 = 0x424f_5244;
}
