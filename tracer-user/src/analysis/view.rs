//! The views: which table each one reads, and in which unit.

use std::fmt;

use crate::capture::{Capture, Table};

/// A weight on stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum View {
    AllocCalls,
    AllocBytes,
    FreeCalls,
    Temporary,
    LiveBytes,
    AllocTime,
    SlowPath,
    PageFaults,
    OffCpu,
    LockWait,
    LockHolder,
    Wakers,
    RunQueue,
    Cpu,
    Load,
    HeapGrowth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Calls,
    Bytes,
    Nanoseconds,
    Faults,
}

struct Row {
    name: &'static str,
    unit: Unit,
    recorded_by: &'static str,
    description: &'static str,
    /// What an empty view means, if the recorder knows no better.
    if_empty: &'static str,
}

impl View {
    pub const ALL: [View; 16] = {
        use View::*;
        [
            AllocCalls, AllocBytes, FreeCalls, Temporary, LiveBytes, AllocTime, SlowPath,
            PageFaults, OffCpu, LockWait, LockHolder, Wakers, RunQueue, Cpu, Load, HeapGrowth,
        ]
    };

    #[rustfmt::skip]
    fn row(self) -> Row {
        use Unit::*;
        const ALLOC: &str = "--only alloc";
        const WAIT: &str = "--only wait";
        const CPU: &str = "--only cpu";
        let (name, unit, recorded_by, description, if_empty) = match self {
            Self::AllocCalls => ("alloc-calls", Calls, ALLOC,
                "Allocations", "no allocation was seen"),
            Self::AllocBytes => ("alloc-bytes", Bytes, ALLOC,
                "Bytes asked for", "no allocation was seen"),
            Self::FreeCalls => ("free-calls", Calls, ALLOC,
                "Releases, at the releasing stack", "no release was seen"),
            Self::Temporary => ("temporary", Calls, "--lifetimes",
                "Allocations freed before their thread's next one",
                "no allocation was freed before its thread's next one"),
            Self::LiveBytes => ("live-bytes", Bytes, "--lifetimes --exact",
                "Bytes allocated and not freed", "nothing that was allocated was still live at the end"),
            Self::AllocTime => ("alloc-time", Nanoseconds, CPU,
                "CPU time inside the allocator", "no CPU sample fell inside the allocator"),
            Self::SlowPath => ("slow-path", Nanoseconds, ALLOC,
                "Time in the allocator's slow paths", "the allocator took no slow path"),
            Self::PageFaults => ("page-faults", Faults, ALLOC,
                "Page faults", "no page fault was seen"),
            Self::OffCpu => ("off-cpu", Nanoseconds, WAIT,
                "All time blocked", "no thread blocked"),
            Self::LockWait => ("lock-wait", Nanoseconds, WAIT,
                "Time waiting for locks, at the waiter", "no thread slept on a lock"),
            Self::LockHolder => ("lock-holder", Nanoseconds, WAIT,
                "Time waiting for locks, at the holder", "no lock was released to a sleeping thread"),
            Self::Wakers => ("wakers", Nanoseconds, WAIT,
                "Time blocked, at the thread that ended the wait", "no blocked thread was woken"),
            Self::RunQueue => ("run-queue", Nanoseconds, WAIT,
                "Time runnable, but not on a CPU", "no thread waited for a CPU"),
            Self::Cpu => ("cpu", Nanoseconds, CPU,
                "CPU time", "the target ran too little for a CPU sample to fall on it"),
            Self::Load => ("load", Nanoseconds, "--only wait,cpu",
                "Time of threads that had work: running, queued or blocked", "no thread had work"),
            Self::HeapGrowth => ("heap-growth", Bytes, ALLOC,
                "Bytes allocated and still live long after", "memory did not grow steadily"),
        };
        Row { name, unit, recorded_by, description, if_empty }
    }

    pub fn name(self) -> &'static str {
        self.row().name
    }

    pub fn unit(self) -> Unit {
        self.row().unit
    }

    /// A heading, such as "Bytes asked for".
    pub fn description(self) -> &'static str {
        self.row().description
    }

    /// The flags of `record` that bring this view.
    pub fn recorded_by(self) -> &'static str {
        self.row().recorded_by
    }

    /// Whether it is scaled up from the allocator's windows when it is an estimate.
    pub fn has_windows(self) -> bool {
        matches!(self, View::AllocCalls | View::AllocBytes | View::FreeCalls | View::Temporary)
    }

    pub(super) fn if_empty(self) -> &'static str {
        self.row().if_empty
    }

    /// The table that it draws on, if that was recorded.
    pub fn table(self, capture: &Capture) -> Option<&Table> {
        let tables = &capture.tables;
        match self {
            Self::AllocCalls | Self::AllocBytes => &tables.allocations,
            Self::FreeCalls => &tables.frees,
            Self::Temporary => &tables.temporary,
            Self::LiveBytes => &tables.live,
            Self::HeapGrowth => &tables.heap_growth,
            Self::SlowPath => &tables.slow_paths,
            Self::PageFaults => &tables.page_faults,
            Self::OffCpu | Self::LockWait => &tables.off_cpu,
            Self::LockHolder => &tables.holders,
            Self::Wakers => &tables.wakers,
            Self::RunQueue => &tables.run_queue,
            Self::AllocTime | Self::Cpu => &tables.cpu,
            // It draws on the run queue too.
            Self::Load if tables.off_cpu.is_some() => &tables.off_cpu,
            Self::Load => &tables.cpu,
        }
        .as_ref()
    }

    /// All views, those that tell most on their own first.
    pub fn by_preference() -> impl Iterator<Item = View> {
        [Self::AllocCalls, Self::LockWait, Self::OffCpu, Self::Cpu].into_iter().chain(Self::ALL)
    }

    /// The views that `capture` holds, empty ones included.
    pub fn recorded(capture: &Capture) -> impl Iterator<Item = View> {
        Self::ALL.into_iter().filter(|view| view.table(capture).is_some())
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Calls => "calls",
            Self::Bytes => "bytes",
            Self::Nanoseconds => "ns",
            Self::Faults => "faults",
        }
    }
}
