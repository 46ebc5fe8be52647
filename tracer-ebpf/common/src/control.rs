//! How userspace steers the kernel programs, and learns what they cost.

use bytemuck::{Pod, Zeroable};

/// The kernel calls our program for one page fault in at most this many. The period of CPU samples, in
/// nanoseconds, is far longer.
pub const LONGEST_FAULT_PERIOD: u64 = 13;

/// Offsets into the running kernel's structures, from its BTF. 0 marks an optional one absent.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct KernelLayout {
    pub task_state: u64,
    pub task_flags: u64,
    pub task_stack: u64,
    /// `tgid` follows it directly.
    pub task_pid: u64,
    pub task_thread_pid: u64,
    pub task_group_leader: u64,
    pub task_thread_pointer: u64,
    pub task_comm: u64,
    /// The count of preemptions follows it directly.
    pub task_sleeps: u64,
    /// Its count of system calls that read. That of those which write follows directly.
    pub task_reads: u64,
    pub task_ran: u64,
    /// What `task_ran` was when it last got a CPU.
    pub task_ran_before: u64,
    /// Absent if the kernel keeps no statistics of its queues. A census then has nothing to go by.
    pub task_sched_info: u64,
    /// The time of its last arrival on a CPU. That of its last entry into a queue follows directly.
    pub task_arrived: u64,
    pub task_on_cpu: u64,
    /// The head of the list of the tasks that it debugs, and its own link in such a list.
    pub task_debugs: u64,
    pub task_debugged_link: u64,
    pub task_files: u64,
    pub files_table: u64,
    pub table_length: u64,
    pub table_files: u64,
    pub file_inode: u64,
    pub file_dentry: u64,
    pub inode_mode: u64,
    pub inode_number: u64,
    pub inode_links: u64,
    pub dentry_parent: u64,
    pub dentry_name: u64,
    pub dentry_name_hash: u64,
    pub task_cfs_rq: u64,
    pub cfs_rq_throttle_count: u64,
    pub cfs_rq_throttled_time: u64,
    pub pid_level: u64,
    pub pid_numbers: u64,
    // For the socket census. What a kernel was built without is 0.
    pub table_open: u64,
    pub file_socket: u64,
    pub inode_locks: u64,
    pub locks_flock: u64,
    pub locks_posix: u64,
    pub lock_link: u64,
    pub lock_type: u64,
    pub lock_pid: u64,
    pub socket_sock: u64,
    pub socket_file: u64,
    pub socket_waiters: u64,
    pub waiter_link: u64,
    pub waiter_task: u64,
    pub sock_socket: u64,
    pub sock_family: u64,
    pub sock_references: u64,
    pub sock_state: u64,
    pub sock_type: u64,
    pub sock_protocol: u64,
    pub sock_local: u64,
    pub sock_remote: u64,
    pub sock_local6: u64,
    pub sock_remote6: u64,
    pub sock_local_port: u64,
    pub sock_remote_port: u64,
    pub sock_backlog: u64,
    pub sock_backlog_limit: u64,
    pub sock_queue: u64,
    pub sock_queue_length: u64,
    pub sock_peer_pid: u64,
    pub buffer_length: u64,
    pub unix_peer: u64,
    pub unix_address: u64,
    pub address_users: u64,
    pub address_length: u64,
    pub address_name: u64,
    pub tcp_received: u64,
    pub tcp_read: u64,
    pub tcp_sent: u64,
    pub tcp_segment_bytes: u64,
    pub tcp_written: u64,
    pub tcp_acknowledged: u64,
    pub tcp_last_segment: u64,
    pub tcp_segments_in: u64,
    pub tcp_segments_out: u64,
    pub tcp_received_at: u64,
    pub tcp_sent_at: u64,
    pub tcp_acknowledged_at: u64,
    pub tcp_active_at: u64,
    pub tcp_round_trip: u64,
    pub tcp_retransmissions: u64,
    pub sock_drops: u64,
    /// 1 if the kernel has this helper.
    pub has_task_pt_regs: u64,
    /// 1 if the tracer is in the first pid namespace, whose ids are in the task itself.
    pub has_host_pids: u64,
    /// 1 if the programs log. The verifier is spared that code otherwise.
    pub is_verbose: u64,
}

impl KernelLayout {
    /// The high half of a constant whose low half is the offset of the field that is to replace it.
    pub const MARK: u32 = 0x4c41_594f;
}

/// A kind of uprobe. All the sites of one kind are armed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(u8)]
pub enum Probe {
    Malloc,
    New,
    Calloc,
    Realloc,
    ReallocArray,
    Aligned,
    PosixMemalign,
    Free,
    Delete,
    /// The returns of the allocating functions, for `--lifetimes`.
    Returns,
    Consolidate,
    Trim,
    Brk,
    Mmap,
    Munmap,
    Madvise,
    /// The functions of `stalltrace calls`.
    Function,
    /// A second probe right after another: the time between the two is one trap.
    TrapTimer,
    /// A place inside the allocator that large requests pass and most small ones do not. It can stay
    /// armed when `malloc` cannot.
    Large,
    /// The same for larger ones, which stays if those are still too many.
    Huge,
}

pub const PROBES: usize = Probe::Huge as usize + 1;

/// A kind of work, other than a uprobe's, whose cost is counted on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Work {
    Switches,
    WaitStacks,
    WakerStacks,
    CpuSamples,
    /// The stacks of page faults.
    PageFaults,
    /// The kernel's counting of them. A hit is one call of our program.
    FaultCounting,
    /// The kernel's records of a traced thread or process, from its start to its end.
    Forks,
}

pub const WORKS: usize = Work::Forks as usize + 1;

impl Probe {
    pub const ALL: [Probe; PROBES] = {
        use Probe::*;
        [
            Malloc,
            New,
            Calloc,
            Realloc,
            ReallocArray,
            Aligned,
            PosixMemalign,
            Free,
            Delete,
            Returns,
            Consolidate,
            Trim,
            Brk,
            Mmap,
            Munmap,
            Madvise,
            Function,
            TrapTimer,
            Large,
            Huge,
        ]
    };

    /// The function that it probes, or the best known one. Messages use this name.
    pub const fn name(self) -> &'static str {
        match self {
            Probe::Malloc => "malloc",
            Probe::New => "new",
            Probe::Calloc => "calloc",
            Probe::Realloc => "realloc",
            Probe::ReallocArray => "reallocarray",
            Probe::Aligned => "aligned_alloc",
            Probe::PosixMemalign => "posix_memalign",
            Probe::Free => "free",
            Probe::Delete => "delete",
            Probe::Returns => "returns",
            Probe::Consolidate => "malloc_consolidate",
            Probe::Trim => "malloc_trim",
            Probe::Brk => "brk",
            Probe::Mmap => "mmap",
            Probe::Munmap => "munmap",
            Probe::Madvise => "madvise",
            Probe::Function => "function",
            Probe::TrapTimer => "trap_timer",
            Probe::Large => "large_requests",
            Probe::Huge => "huge_requests",
        }
    }

    pub const fn allocates(self) -> bool {
        (self as u8) < Probe::Free as u8
    }

    pub const fn releases(self) -> bool {
        matches!(self, Probe::Free | Probe::Delete)
    }

    pub const fn is_size_gate(self) -> bool {
        matches!(self, Probe::Large | Probe::Huge)
    }

    pub const fn is_slow_path(self) -> bool {
        self as u8 >= Probe::Consolidate as u8 && self as u8 <= Probe::Madvise as u8
    }
}

/// One record, which userspace maps and writes while the programs run. What every switch reads is
/// in its first cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Control {
    pub recording: u64,
    /// 0 while the scheduler's hooks stand. In a window of theirs, how many like wake-ups each one
    /// stands for.
    pub hook_window_weight: u64,
    /// Without this, switches only keep each thread's total time off the CPU.
    pub report_waits: u64,
    /// Some target has a CPU quota.
    pub watch_throttling: u64,
    /// Which of the two sets of sums takes additions while the other is drained.
    pub active_sums: u64,
    /// A thread's waits have their stacks taken about this far apart; 0 takes all.
    pub stack_gap_ns: u64,
    /// Hits of probes that are not steady count only between these two times.
    pub window_open_ns: u64,
    pub window_close_ns: u64,
    /// A wake-up is reported if its wait spans a multiple of this; 1 reports all.
    pub wake_gap_ns: u64,
    /// Waits that are not for a lock are reported on their own only if they are this much longer
    /// than [`LONG_WAIT_NS`](crate::records::LONG_WAIT_NS).
    pub longer_wait_ns: u64,
    /// Perf goes on telling a program the period that its event was opened with.
    pub cpu_period_ns: u64,
    /// Page faults count until this time, each call of the program for this many.
    pub faults_until_ns: u64,
    pub fault_weight: u64,
    /// A stack is taken for about this many faults; 0 takes one at each call.
    pub fault_spacing: u64,
    pub window: u64,
    /// 1 from the arming of a window to the end of its disarming.
    pub window_armed: u64,
    /// 1 while breakpoints are being set or cleared, which locks the target's address space.
    pub patching: u64,
    /// 1 if the next census is to hand each thread over to the hooks, and 0 if it takes it over.
    pub hooked: u64,
    /// Added to the scheduler's clock, it gives that of the programs. The drift between the two is
    /// measured again whenever userspace sets the flag.
    pub clock_shift_ns: u64,
    pub clock_is_stale: u64,
    pub follow_children: u64,
    /// Report each allocator call as an event, besides summing it.
    pub report_calls: u64,
    /// For each probe: 0 while it is armed in windows only, else the generation of its arming. A call
    /// whose entry and exit differ in that may have had other calls between them, unseen.
    pub steady: [u64; PROBES],
    /// For each probe: hits that come closer together than this, on average, are those of a tight loop.
    pub tight_gap_ns: [u64; PROBES],
    /// The argument by which the calibration program knows the tracer's system call.
    pub calibration_mark: u64,
    /// From `task->stack` to the saved user registers. Written by the calibration program.
    pub registers_offset: u64,
    /// The tracer's pid namespace, in which all pids are given, and its depth. Written likewise.
    pub namespace: u64,
    pub namespace_level: u64,
    /// Counts calls of `malloc_consolidate`, each of which empties the fastbins.
    pub consolidations: u64,
    /// 1 once the sums have been full.
    pub spilled: u64,
    /// A traced process that has been seen under a debugger, or 0.
    pub debugged: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Cost {
    pub hits: u64,
    /// The hits that were on a function's exit.
    pub exits: u64,
    /// Time inside the program, without the trap.
    pub program_ns: u64,
}

/// What traced threads have done, by which the windows of uprobes are compared with other times.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Activity {
    /// Their time on any CPU, and the times that they blocked, as a census on this one found them.
    pub busy_ns: u64,
    pub sleeps: u64,
    /// The same on this CPU, inside windows. The time since its last switch is not yet in it.
    pub window_busy_ns: u64,
    pub window_sleeps: u64,
    /// The reads and writes between two hits of one thread.
    pub window_io_calls: u64,
    /// Its last switch that was seen.
    pub switched_ns: u64,
    /// When a traced thread was last known to have it, or 0 if another has had it since.
    pub traced_ns: u64,
}

/// Running totals of one CPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CpuCosts {
    pub work: [Cost; WORKS],
    pub activity: Activity,
    /// Calls of the scheduler's hooks, for any process.
    pub hook_calls: u64,
    /// Every hit, those of untraced processes too.
    pub all: [Cost; PROBES],
    /// The hits that counted for a window.
    pub windowed: [Cost; PROBES],
    /// When the last uprobe program ended.
    pub last_probe_ns: u64,
    pub timed_traps: u64,
    pub timed_traps_ns: u64,
    /// Events that found the ring buffer full.
    pub dropped_events: u64,
    /// Times that the table of threads had no room.
    pub dropped_threads: u64,
    /// Children for which the table of processes had no room.
    pub dropped_processes: u64,
    /// Page faults that no stack stands for yet. Below 0, the last one stands for some that are to come.
    pub stackless_faults: i64,
    // Keeps two CPUs off one cache line.
    padding: [u64; 4],
}

const _: () = assert!(size_of::<CpuCosts>().is_multiple_of(64));
