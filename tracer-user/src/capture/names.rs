//! What the model's enumerations are called in reports.

use super::{LockKind, SlowPathStatus, Trigger, WaitReason};

impl LockKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mutex => "mutex",
            Self::Rwlock => "rwlock",
            Self::MallocArena => "malloc-arena",
            Self::Futex => "futex",
            Self::Semaphore => "semaphore",
            Self::File => "file",
            Self::Kernel => "kernel",
            Self::PostgresLwlock => "postgres-lwlock",
            Self::PostgresLock => "postgres-lock",
            Self::InnodbRow => "innodb-row",
            Self::Metadata => "metadata",
            Self::Unknown => "unknown",
        }
    }

    /// Whether a database lets transactions hold it, and wakes its waiters to check for deadlocks.
    pub fn is_transactional(self) -> bool {
        matches!(self, Self::PostgresLock | Self::InnodbRow | Self::Metadata)
    }
}

impl WaitReason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Condition => "condition",
            Self::Join => "join",
            Self::Sleep => "sleep",
            Self::Poll => "poll",
            Self::Disk => "disk",
            Self::Network => "network",
            Self::Pipe => "pipe",
            Self::PageFault => "page-fault",
            Self::Stopped => "stopped",
            Self::Tracer => "tracer",
            Self::Other => "other",
        }
    }

    /// Completes "waited for".
    pub fn awaited(self) -> &'static str {
        match self {
            Self::Condition => "a condition",
            Self::Join => "a thread or process to end",
            Self::Sleep => "a timer",
            Self::Poll => "input",
            Self::Disk => "the disk",
            Self::Network => "the network",
            Self::Pipe => "a pipe or terminal",
            Self::PageFault => "a page fault",
            Self::Stopped => "its process to be resumed",
            Self::Tracer => "stalltrace's own probes",
            Self::Other => "the kernel",
        }
    }
}

impl SlowPathStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Traced => "traced",
            Self::Sampled => "sampled",
            Self::NotApplicable => "not-applicable",
            Self::NotFound => "not-found",
        }
    }
}

impl Trigger {
    /// Completes "set off by".
    pub fn phrase(self) -> &'static str {
        match self {
            Self::LargeRequest => "a request of 1 KiB or more",
            Self::TopExhausted => "a request that the top of the heap could not serve",
            Self::LargeFree => "a free that left a chunk of 64 KiB or more",
            Self::MallocTrim => "malloc_trim",
            Self::Mallopt => "mallopt",
            Self::Unknown => "an unknown trigger",
        }
    }
}
