//! What the time of the load can go into.

use crate::analysis::View;
use crate::capture::{FrameId, Sample, WaitReason};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Cpu,
    Allocator,
    /// CPU time of the allocator that one of its slow paths took.
    SlowPath(SlowWork),
    /// Time on a CPU or in the queue that a diagnosis has set apart: of an event loop while it is
    /// frozen, and of a thread that runs far more than its like.
    Freeze,
    HotThread,
    /// The same, of threads that were woken and found nothing to do.
    Herd,
    /// CPU time that went into waiting for another thread.
    Spin,
    Queue,
    Throttled,
    /// With the number of its group of locks.
    Lock(u32),
    Disk(DiskUse),
    Faults,
    Reclaim,
    /// By a signal, a debugger or a freezer, whatever the thread was at.
    Stopped,
    /// Any other wait inside the work, by its site.
    Wait(Option<FrameId>, WaitReason),
    Unexplained(Option<FrameId>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DiskUse {
    Flush,
    Read,
    Write,
    /// With the CPU time that they take, since they often stay in the page cache.
    Temporary,
    /// Of any kind, by a thread that no client waits for.
    Background,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SlowWork {
    Consolidation,
    /// Growing and trimming the heap.
    Resizing,
    /// Of blocks with mappings of their own.
    Mapping,
}

impl DiskUse {
    pub fn name(self) -> &'static str {
        match self {
            Self::Flush => "flush",
            Self::Read => "read",
            Self::Write => "write",
            Self::Temporary => "temporary files",
            Self::Background => "background",
        }
    }
}

impl Topic {
    /// Whether work waits for it, and is not merely being done.
    pub fn holds_up(self) -> bool {
        !matches!(self.class(), Class::Cpu | Class::Allocator | Class::Unexplained)
            && self != Self::Disk(DiskUse::Background)
    }

    pub fn class(self) -> Class {
        match self {
            Self::Cpu | Self::Freeze | Self::HotThread | Self::Herd => Class::Cpu,
            Self::Allocator | Self::SlowPath(_) => Class::Allocator,
            Self::Queue | Self::Throttled => Class::RunQueue,
            Self::Lock(_) | Self::Spin => Class::Lock,
            Self::Disk(_) => Class::Disk,
            Self::Faults | Self::Reclaim => Class::Memory,
            Self::Wait(_, WaitReason::Network | WaitReason::Poll) => Class::Network,
            Self::Wait(..) | Self::Stopped => Class::Wait,
            Self::Unexplained(_) => Class::Unexplained,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Class {
    Cpu,
    Allocator,
    RunQueue,
    Lock,
    Disk,
    Network,
    Memory,
    Wait,
    Unexplained,
}

impl Class {
    pub const ALL: [Class; 9] = {
        use Class::*;
        [Cpu, Allocator, RunQueue, Lock, Disk, Network, Memory, Wait, Unexplained]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Allocator => "allocator",
            Self::RunQueue => "run-queue",
            Self::Lock => "lock",
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Memory => "memory",
            Self::Wait => "wait",
            Self::Unexplained => "unexplained",
        }
    }
}

/// Where a thread was.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Running,
    Queued,
    Blocked,
}

impl Phase {
    /// The view whose table has its samples.
    pub fn view(self) -> View {
        [View::Cpu, View::RunQueue, View::OffCpu][self as usize]
    }
}

/// A sample of one of the capture's tables that is part of the load.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub sample: &'a Sample,
    pub phase: Phase,
    pub topic: Topic,
}
