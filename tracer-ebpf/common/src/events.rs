//! What the ring buffer carries. Each event begins with its kind.

use crate::records::{WaitClass, Who};
use crate::requests::{Located, TEXT_BYTES};
use crate::unwind::{MAX_USER_FRAMES, Registers};
use bytemuck::{Pod, Zeroable};

pub mod kind {
    pub const STACK: u64 = 1;
    pub const STACK_BYTES: u64 = 2;
    pub const LONG_WAIT: u64 = 3;
    pub const WAKE: u64 = 4;
    pub const CPU_SAMPLE: u64 = 5;
    pub const ENTRY: u64 = 6;
    pub const EXIT: u64 = 7;
    pub const FILE_NAME: u64 = 8;
    pub const WAIT_SAMPLE: u64 = 9;
    pub const REQUEST: u64 = 10;
    /// It says nothing, and only wakes the reader.
    pub const ALARM: u64 = 11;
}

pub const MAX_KERNEL_FRAMES: usize = 48;
pub const MAX_FRAMES: usize = 256;
const _: () = assert!(MAX_KERNEL_FRAMES + MAX_USER_FRAMES <= MAX_FRAMES);

/// A stack seen for the first time. Its code addresses follow, innermost first.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Stack {
    pub kind: u64,
    pub id: u64,
    pub who: Who,
    pub at_ns: u64,
    /// Where the walk ended. If that was in unknown code, userspace goes on from here.
    pub registers: Registers,
    pub image: u32,
    pub frames: u32,
    /// How many of the frames are the kernel's.
    pub kernel_frames: u32,
    /// An [`End`](crate::unwind::End), or 0 for a stack with no user part.
    pub end: u32,
}

pub const BLOCK_BYTES: usize = 1024;

/// Part of the stack's memory, sent ahead of a [`Stack`] that ran into unknown code.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StackBytes {
    pub kind: u64,
    pub id: u64,
    pub address: u64,
    pub words: [u64; BLOCK_BYTES / 8],
}

/// An interval off the CPU of [`LONG_WAIT_NS`](crate::records::LONG_WAIT_NS) or more. It is in no sum.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct LongWait {
    pub kind: u64,
    pub who: Who,
    pub class: WaitClass,
    pub stack: u64,
    pub request: u64,
    pub since_ns: u64,
    pub woken_ns: u64,
    pub running_ns: u64,
    pub throttled_ns: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Wake {
    pub kind: u64,
    pub who: Who,
    pub class: WaitClass,
    pub stack: u64,
    pub request: u64,
    pub since_ns: u64,
    pub at_ns: u64,
    /// [`Control::wake_gap_ns`](crate::control::Control) at the time.
    pub gap_ns: u64,
    /// [`Control::hook_window_weight`](crate::control::Control) at the time.
    pub window_weight: u64,
    /// All zero if the running task is not traced.
    pub waker: Who,
    /// The running task's process, whether it is traced or not.
    pub waker_pid: u64,
    pub waker_stack: u64,
    pub waker_request: u64,
}

/// A census found a thread blocked, for [`YOUNG_WAIT_NS`](crate::records::YOUNG_WAIT_NS) or more. Its
/// record has the rest.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WaitSample {
    pub kind: u64,
    pub who: Who,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CpuSample {
    pub kind: u64,
    pub who: Who,
    pub stack: u64,
    pub request: u64,
    pub at_ns: u64,
    /// The system call that it was in, or [`NO_CALL`](crate::records::NO_CALL).
    pub call: u32,
    /// 1 if our windowed probes were slowing it.
    pub in_window: u32,
    pub period_ns: u64,
    /// The file that its system call was for, or 0.
    pub file: u64,
    /// How often the thread has blocked in its life.
    pub sleeps: u64,
    /// How often it has read or written. It wraps at 32 bits.
    pub io_calls: u64,
    /// The four bytes before its next instruction in userspace and the four from there, or 0.
    pub code: u64,
    /// The register of a function's first argument.
    pub argument: u64,
}

/// A statement that a session is seen to run for the first time. Its text follows, if it has one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Request {
    pub kind: u64,
    pub id: u64,
    pub who: Who,
    pub located: Located,
}

/// The event, with room for its text.
#[repr(C)]
pub struct RequestWithText(pub Request, pub [u8; TEXT_BYTES]);

pub const NAME_BYTES: usize = 64;

/// A file seen for the first time.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FileName {
    pub kind: u64,
    pub id: u64,
    /// 0 once it has been deleted.
    pub links: u64,
    /// Its own name and its directory's. Each ends at its first 0.
    pub names: [[u8; NAME_BYTES]; 2],
}

/// The entry or the exit of a probed function.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub kind: u64,
    pub who: Who,
    /// One more than in the thread's event before.
    pub sequence: u64,
    /// For an entry, when our program ended; for an exit, when it began.
    pub at_ns: u64,
    /// All its time off the CPU that the hooks have seen, and all its time in a queue.
    pub off_cpu_ns: u64,
    pub queued_ns: u64,
    /// The generation of the probe's arming, or 0 in a window.
    pub generation: u64,
    pub window: u32,
    pub cpu: u16,
    pub probe: u16,
    /// For an entry, and for any hit of `Probe::Function`.
    pub stack: u64,
    pub request: u64,
    /// The caller's stack pointer, or 0 if unknown. An exit has it right only on a `ret`.
    pub frame: u64,
    pub size_bytes: u64,
    /// The pointer that is given back, or the one returned.
    pub pointer: u64,
}
