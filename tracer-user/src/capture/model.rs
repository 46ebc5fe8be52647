//! What a capture holds. Ids index the capture's own lists. Times count from its start.

use serde::{Deserialize, Serialize};

use super::file::{is_default, number_or_zero};
use super::{BlindSpot, Blocker, Endpoint, Hold, Memory, Request, Session, Standing, Stop};

macro_rules! ids {
    ($($name:ident => $list:ident: $item:ty),* $(,)?) => {$(
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub u32);

        impl std::ops::Index<$name> for Capture {
            type Output = $item;
            fn index(&self, id: $name) -> &$item {
                &self.$list[id.0 as usize]
            }
        }
    )*};
}

ids! {
    ProcessId => processes: Process,
    ThreadId => threads: Thread,
    ModuleId => modules: Module,
    FrameId => frames: Frame,
    StackId => stacks: Stack,
    LockId => locks: Lock,
    LabelId => labels: Label,
    StatementId => statements: String,
    SessionId => sessions: Session,
    SlowPathId => slow_paths: SlowPath,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capture {
    pub tool_version: String,
    pub started_unix_ns: u64,
    pub duration_ns: u64,
    /// The length of one [`Sample::slice`]. A long recording has longer slices, not more.
    pub slice_ns: u64,
    /// True for a checkpoint: the tracer was still running when it wrote this.
    pub partial: bool,
    /// What a filter has cut from its start. It is not saved.
    #[serde(skip)]
    pub skipped_ns: u64,
    /// The episode for which a watch saved it.
    #[serde(skip_serializing_if = "is_default")]
    pub focus_ns: Option<std::ops::Range<u64>>,
    /// The CPUs that the targets may run on, or 0 if that is not known.
    pub cpus: u32,
    /// Those of the host, or 0.
    pub online_cpus: u32,
    /// The tables of known programs were switched off, to test what the diagnosis finds without.
    #[serde(skip_serializing_if = "is_default")]
    pub without_tables: bool,
    pub overhead: Overhead,
    /// What the estimated overhead is made of.
    pub overhead_parts: std::collections::BTreeMap<String, f64>,
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    pub modules: Vec<Module>,
    pub frames: Vec<Frame>,
    pub stacks: Vec<Stack>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<Label>,
    /// Their shapes, which hold no literal.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub statements: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sessions: Vec<Session>,
    /// Heaviest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<Blocker>,
    /// As last read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<Hold>,
    pub tables: Tables,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gauges: Vec<Gauge>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub memory: Vec<Memory>,
    pub sizes: Vec<SizeCount>,
    pub locks: Vec<Lock>,
    pub slow_paths: Vec<SlowPath>,
    pub deadlocks: Vec<Deadlock>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stops: Vec<Stop>,
    /// What the wakers did meanwhile, for waits that are not for a lock.
    pub dependencies: Vec<Dependency>,
    /// The longest waits of each stack.
    pub long_waits: Vec<Span>,
    /// The longest times for which a thread neither slept nor left a call.
    pub runs: Vec<Run>,
    /// Single events in order of their start. `None` without `--timeline`.
    pub timeline: Option<Vec<Span>>,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blind_spots: Vec<BlindSpot>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<Endpoint>,
    /// One for each service that these processes waited for. Their times count from the same start.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub followed: Vec<Capture>,
}

/// Slowdowns of the target, as shares of 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overhead {
    /// `None` under `--exact`.
    pub budget: Option<f64>,
    #[serde(deserialize_with = "number_or_zero")]
    pub estimated: f64,
}

impl Overhead {
    /// The names of two of its parts.
    pub const START: &str = "start";
    pub const STOP: &str = "stop";
}

/// One program image. A pid that calls `exec` appears once for each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub host: String,
    /// Such as `glibc 2.36` or `jemalloc`. `None` if no known allocator was found.
    pub allocator: Option<String>,
    /// The name of the server that it runs, if that is a known one.
    pub server: Option<String>,
    /// Of the settings that differ between builds of its allocator, those that it has, if known.
    #[serde(skip_serializing_if = "is_default")]
    pub allocator_settings: Option<Vec<String>>,
    /// Those of its server and its allocator that remedies depend on, as last read.
    #[serde(skip_serializing_if = "is_default")]
    pub settings: std::collections::BTreeMap<String, String>,
    /// It is a target in its own right, and not as another's child.
    #[serde(skip_serializing_if = "is_default")]
    pub is_top: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub standing: Standing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Thread {
    pub process: ProcessId,
    pub tid: u32,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Module {
    /// The file's base name, as `MODULE+0xSTART` shows it.
    pub name: String,
    pub path: String,
    /// In lower-case hex.
    pub build_id: Option<String>,
    /// The file is an allocator and nothing else, as `libjemalloc.so` is.
    pub is_allocator: bool,
    /// The package that would name its frames, where that is known.
    pub debug_package: Option<String>,
}

/// A function at one address. Inlined functions have frames of their own, at the same address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// Demangled, without hash or parameters, or else `MODULE+0xSTART`. Not escaped in any way.
    pub name: String,
    /// False for `MODULE+0xSTART`.
    pub named: bool,
    pub module: Option<ModuleId>,
    /// The ELF address of the instruction, for naming the frame again from a debug file.
    pub address: u64,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// What a function without a symbol was recognised as.
    #[serde(skip_serializing_if = "is_default")]
    pub known_as: Option<String>,
    /// The function of another file that it calls here. That one may have jumped on, and left no frame.
    #[serde(skip_serializing_if = "is_default")]
    pub calls: Option<String>,
    pub inlined: bool,
    pub kernel: bool,
}

impl Frame {
    /// What the inner functions of a stripped allocator are known as.
    pub const ALLOCATOR: &str = "allocator";
    /// And the code that a signal's handler returns to.
    pub const SIGNAL_RETURN: &str = "restore_rt";
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Stack {
    /// Root first; kernel frames last. May be empty, as for weight whose stack was lost.
    pub frames: Vec<FrameId>,
    /// Why it does not reach its thread's root.
    pub incomplete: Option<String>,
}

impl Stack {
    // What a holder's stack says in place of frames.
    pub const HELD_BY_READERS: &str = "held by readers";
    pub const HOLDER_EXITED: &str = "holder has exited";
    pub const HOLDER_IN_PARENT: &str = "holder stayed in the parent";
    pub const HOLDER_RUNNING: &str = "holder still running";
}

/// What a weight was for, beyond what its stack tells: names and their values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label(pub std::collections::BTreeMap<String, String>);

impl Label {
    /// The last two parts of the path of the file that was read, written or flushed.
    pub const FILE: &str = "file";
    /// Present if that file had been deleted.
    pub const DELETED: &str = "deleted";
    /// Present if the thread was spinning. Its value is the static variable that its first argument
    /// pointed into, if any.
    pub const SPIN: &str = "spin";
    /// The server's own name for a wait.
    pub const EVENT: &str = "event";
}

/// A value over time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gauge {
    /// What is measured, with its unit.
    pub name: String,
    /// Whose it is, such as a cgroup's path.
    pub subject: String,
    /// Each with its time, in order.
    pub readings: Vec<(u64, u64)>,
}

impl Gauge {
    /// Since the start, of the processes of one name that are not traced, on the targets' CPUs.
    pub const NEIGHBOUR_CPU_NS: &str = "neighbour_cpu_ns";
    pub const NEIGHBOUR_PROCESSES: &str = "neighbour_processes";
    /// One of those processes, if it was seen to run another program than the targets and we do.
    pub const NEIGHBOUR_PID: &str = "neighbour_pid";
    /// These are of the file with a target's CPU quota, if it is under just one.
    pub const CPU_QUOTA_US: &str = "cpu_quota_us";
    pub const CPU_PERIOD_US: &str = "cpu_period_us";
    /// Since the start, by the allocator's own count for one process. It rounds each request up.
    pub const ALLOCATED_BYTES: &str = "allocated_bytes";
    /// These are of the cgroup with the lowest limit of memory above a target.
    pub const MEMORY_LIMIT_BYTES: &str = "memory_limit_bytes";
    /// Of the file with that limit: how far the host and the other limits let it be raised.
    pub const MEMORY_CEILING_BYTES: &str = "memory_ceiling_bytes";
    pub const MEMORY_USED_BYTES: &str = "memory_used_bytes";
    pub const RECLAIMED_BYTES: &str = "reclaimed_bytes";
    /// Pages that were read again soon after they had been reclaimed.
    pub const REFAULTED_BYTES: &str = "refaulted_bytes";
    /// These are of one command, by its server's own count since that started.
    pub const COMMAND_CALLS: &str = "command_calls";
    pub const COMMAND_NS: &str = "command_ns";
    /// Of the client, by its id, for which a server keeps most.
    pub const UNREAD_REPLY_BYTES: &str = "unread_reply_bytes";

    /// By how much a counter grew.
    pub fn growth(&self) -> u64 {
        let (first, last) = (self.readings.first(), self.readings.last());
        first.zip(last).map_or(0, |(first, last)| last.1.saturating_sub(first.1))
    }

    pub fn latest(&self) -> u64 {
        self.readings.last().map_or(0, |reading| reading.1)
    }
}

/// Weights on stacks. A table that was not recorded is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tables {
    /// `count` calls for `value` bytes. The leaf frame is the allocator's entry point.
    pub allocations: Option<Table>,
    /// `count` calls.
    pub frees: Option<Table>,
    /// `count` calls, at the allocating stack.
    pub temporary: Option<Table>,
    /// `count` blocks of `value` bytes in all, at the allocating stack.
    pub live: Option<Table>,
    /// `count` calls for `value` ns, each with a [`Cause::SlowPath`].
    pub slow_paths: Option<Table>,
    /// `count` faults.
    pub page_faults: Option<Table>,
    /// `count` waits for `value` ns, each with a [`Cause::Wait`] or a [`Cause::Lock`].
    pub off_cpu: Option<Table>,
    /// `value` ns of waiting for a [`Cause::Lock`], at the holder's thread and stack.
    pub holders: Option<Table>,
    /// `value` ns of `off_cpu` with its cause, at the waker's thread and stack. A wake-up from
    /// an interrupt or an untraced task stays on the woken thread, with kernel frames only.
    pub wakers: Option<Table>,
    /// `count` waits for `value` ns, with [`Cause::None`] or [`Cause::Throttled`].
    pub run_queue: Option<Table>,
    /// `value` ns. Samples that fell into our own probes are left out.
    pub cpu: Option<Table>,
    /// `count` blocks of `value` bytes in all that stayed, at the allocating stack.
    #[serde(skip_serializing_if = "is_default")]
    pub heap_growth: Option<Table>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    pub samples: Vec<Sample>,
    /// Some weights were scaled up from a sample of the events.
    pub estimated: bool,
    /// Events whose stack could not be stored. Their weight is on an incomplete stack.
    pub lost: u64,
    /// What the recorder knows about why the table is empty.
    pub empty_because: Option<String>,
    /// The slices, in order, that needed a window and had none. Their weights are a neighbour's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unsampled: Vec<u32>,
    /// These two widen the upper ends of intervals, in captures whose samples have no `bias_percent`.
    #[serde(skip_serializing_if = "is_default")]
    pub window_slowdown_percent: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub burst_room_percent: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub thread: ThreadId,
    pub stack: StackId,
    #[serde(skip_serializing_if = "is_default")]
    pub slice: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Cause,
    #[serde(skip_serializing_if = "is_default")]
    pub label: Option<LabelId>,
    #[serde(skip_serializing_if = "is_default")]
    pub request: Request,
    pub count: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub value: u64,
    /// The independent observations behind the weight: events, or arming windows if it is
    /// scaled up from those. Without an `error_percent`, the variance goes by this.
    pub observations: u32,
    /// How much of the weight was scaled up or shared out, and not seen here. In an estimated table
    /// where no sample has this, all may have been.
    #[serde(skip_serializing_if = "is_default")]
    pub inferred_percent: u8,
    /// The standard deviation of the weight, if the recorder has estimated that. The variances of
    /// samples add up, so a thin slice of an uncertain whole may have far more than 100.
    #[serde(skip_serializing_if = "is_default")]
    pub error_percent: u16,
    /// By how much the inferred part may be off however many observations it has, as the percent of a
    /// natural logarithm. Those of all samples err together.
    #[serde(skip_serializing_if = "is_default")]
    pub bias_percent: u8,
    /// Some calls were missed, or their sizes are not known.
    #[serde(skip_serializing_if = "is_default")]
    pub lower_bound: bool,
}

impl Sample {
    /// The variance of one of its figures, of which `inferred` was not seen.
    pub fn variance(&self, figure: f64, inferred: f64) -> f64 {
        match self.error_percent {
            0 => inferred.powi(2) / f64::from(self.observations.max(1)),
            percent => (figure * f64::from(percent) / 100.0).powi(2),
        }
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    #[default]
    None,
    Wait(WaitReason),
    Lock(LockId),
    SlowPath(SlowPathId),
    /// Runnable, but its cgroup had used up its CPU quota.
    Throttled,
}

/// Why a thread was blocked, if not for a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WaitReason {
    /// Idle on a condition variable, a channel or a signal.
    Condition,
    /// For a thread or a child process to end.
    Join,
    Sleep,
    Poll,
    Disk,
    Network,
    /// On a pipe or a terminal.
    Pipe,
    PageFault,
    /// By a signal, a debugger or a cgroup's freezer.
    Stopped,
    /// Caused by our own probes.
    Tracer,
    /// Also a reason that a later release has added.
    #[serde(other)]
    Other,
}

/// Allocations of one stack that asked for `2^(bucket-1) + 1` to `2^bucket` bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SizeCount {
    pub stack: StackId,
    pub bucket: u8,
    pub calls: u64,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum LockKind {
    Mutex,
    Rwlock,
    MallocArena,
    #[default]
    Futex,
    Semaphore,
    File,
    Kernel,
    PostgresLwlock,
    PostgresLock,
    InnodbRow,
    Metadata,
    /// A kind that a later release has added.
    #[serde(other)]
    Unknown,
}

/// A lock that was waited for. Its waits and holders are the samples with its [`Cause::Lock`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lock {
    /// Its symbol (`pool+0x40`), arena or database name. Without one, reports name it by its
    /// address and the code that takes it.
    pub name: Option<String>,
    pub kind: LockKind,
    /// For a lock that processes share, their common ancestor among the targets.
    pub process: ProcessId,
    pub address: Option<u64>,
    pub max_wait_ns: u64,
    /// Element `n` counts the waits of up to `4^n` µs that no earlier one counts.
    pub histogram: Vec<u64>,
    pub holder_waits: Vec<HolderWait>,
}

/// Waiting for a lock during which its holder was itself blocked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HolderWait {
    /// What the holder waited for.
    pub cause: Cause,
    /// Where it did so, if that stack was taken.
    pub stack: Option<StackId>,
    /// The part of the lock's waiting that this explains.
    pub wait_ns: u64,
}

/// Waiting at one stack that was ended from another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dependency {
    pub waiter: StackId,
    pub waker: StackId,
    /// What the waker was itself blocked on, and where. [`Cause::None`] for the rest of the time.
    pub blocked: HolderWait,
}

/// A time in which all of a thread's CPU samples lay under one stack, with no sleep between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub thread: ThreadId,
    /// Down to the call that did not return.
    pub stack: StackId,
    pub start_ns: u64,
    pub duration_ns: u64,
    pub samples: u32,
}

/// Each thread waits for a lock that the next one holds, and the last for the first's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Deadlock {
    pub cycle: Vec<DeadlockedThread>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeadlockedThread {
    pub thread: ThreadId,
    pub stack: StackId,
    pub waits_for: LockId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SlowPathStatus {
    /// Every call was timed.
    Traced,
    /// Calls are estimated from arming windows, and time from CPU samples.
    Sampled,
    NotApplicable,
    #[default]
    NotFound,
}

/// One slow path, over all processes. Its calls are the samples with its [`Cause::SlowPath`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlowPath {
    /// `malloc_consolidate`, `malloc_trim`, `brk`, `mmap`, `munmap` or `madvise`.
    pub name: String,
    pub status: SlowPathStatus,
    /// Why it has that status, or why `freed_by` is empty.
    pub note: Option<String>,
    /// The standard deviation of its calls, if windows have seen some.
    #[serde(skip_serializing_if = "is_default")]
    pub calls_error: Option<u64>,
    pub max_ns: u64,
    /// The stack of the longest call.
    pub max_stack: Option<StackId>,
    /// The bytes that the calls mapped or released, where their arguments tell.
    pub bytes: u64,
    /// For `malloc_consolidate`: what set it off.
    pub triggers: Vec<TriggerCount>,
    /// For `malloc_consolidate`: the frees that filled the fastbins, heaviest first.
    pub freed_by: Vec<FreedBy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trigger {
    /// A request of about 1 KiB or more that missed the tcache.
    LargeRequest,
    /// The top chunk was too small for a request.
    TopExhausted,
    /// A `free` whose merged chunk reached 64 KiB.
    LargeFree,
    MallocTrim,
    Mallopt,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TriggerCount {
    pub trigger: Trigger,
    pub calls: u64,
    pub total_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FreedBy {
    pub stack: StackId,
    /// Always an estimate.
    #[serde(deserialize_with = "number_or_zero")]
    pub share: f64,
}

/// One wait, slow path or traced call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Span {
    pub thread: ThreadId,
    pub start_ns: u64,
    pub duration_ns: u64,
    /// [`Cause::None`] for a call of the stack's innermost function.
    pub cause: Cause,
    pub stack: Option<StackId>,
    /// The traced thread that ended the wait.
    pub waker: Option<ThreadId>,
    /// Its start or end was not seen, only inferred.
    pub inferred: bool,
}
