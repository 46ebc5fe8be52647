//! The keys and values of the maps.

use crate::requests::{NO_REQUEST, SessionLayout};
use crate::shared::{WATCH_FOLLOWED, WATCH_TARGET, WATCH_WAIT_EVENTS};
use crate::unwind::Registers;
use bytemuck::{Pod, Zeroable};

/// A thread of one program image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Who {
    /// When the process last forked or ran `exec`, or if that is later, when the thread was renamed.
    pub born_ns: u64,
    pub tid: u32,
    pub pid: u32,
}

/// A thread's renamings count as one if they are this close, so that it has few keys among the sums.
pub const RENAMING_NS: u64 = 10_000_000;

/// A traced process. A child starts with a copy of its parent's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    /// 0 for a launched command, which is not traced before its `exec`.
    pub born_ns: u64,
    pub wait_events: WaitEvents,
    pub sessions: SessionLayout,
    pub image: Image,
    /// 1 if its allocator is a glibc that has fastbins.
    pub fastbins: u16,
    /// 1 if it is no target, and is recorded because one waits for it. No uprobe counts in it.
    pub is_followed: u16,
    /// Those of [`Probe::Large`](crate::control::Probe) and of the next.
    pub size_gates: [SizeGate; 2],
}

/// How to read the size of a request at a place inside the allocator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SizeGate {
    /// Smaller requests may pass too, and are not counted. 0 if there is no such place.
    pub least_bytes: u32,
    /// The index among the saved registers of the one that holds the size, and what it holds more.
    pub register: u16,
    pub excess_bytes: u16,
    /// The low bits of each site's address, which tell it from another allocator's in the same process.
    pub sites: [u16; SizeGate::MOST_SITES],
}

impl SizeGate {
    pub const MOST_SITES: usize = 4;
    pub const SITE_MASK: u64 = 0xfff;
}

/// Where a server publishes the number of its current wait, as PostgreSQL does. The number's top
/// byte is its class.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct WaitEvents {
    /// The address of a pointer to the 32-bit number, or 0 if the process publishes none.
    pub pointer: u64,
    /// From where that points to the number.
    pub offset: u32,
    /// A bit for each class whose events are waits for locks.
    pub lock_classes: u32,
}

/// A layout of code in memory: a run of [`Mapping`]s, sorted by address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Image {
    /// Never reused. 0 is the empty layout.
    pub id: u32,
    pub first_mapping: u32,
    pub mappings: u32,
}

pub const MAPPING_SEARCH_STEPS: u32 = 12;
pub const ROW_SEARCH_STEPS: u32 = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// A process address less this is that of its row.
    pub bias: u64,
    /// For a library that may be unloaded: an address, and the word that it holds as long as
    /// the library is there. Otherwise 0.
    pub fingerprint_at: u64,
    pub fingerprint: u64,
    pub rows: Rows,
}

/// A run of unwind rows. It is one word, since it may change while a walk reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Rows(pub u64);

impl Rows {
    /// For code with no table.
    pub const FRAME_POINTERS: Rows = Rows::new(0, 0);
    /// For a file that no stack has reached yet. Userspace ends such a walk, and then adds the rows.
    pub const UNREAD: Rows = Rows::new(u32::MAX, 0);

    pub const fn new(first: u32, count: u32) -> Rows {
        Rows((first as u64) << 32 | count as u64)
    }

    #[inline(always)]
    pub const fn first(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub const fn count(self) -> u32 {
        self.0 as u32
    }
}

/// What a blocked thread's registers say about its wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct WaitClass {
    /// A futex address, a file's id, a locked file's id and descriptor, or a server's wait event.
    pub object: u64,
    /// The system call, or [`NO_CALL`].
    pub call: u32,
    pub flags: u32,
}

pub const NO_CALL: u32 = u32::MAX;
/// These bits of a file's id are 0. In a wait for the file's lock they hold its descriptor.
pub const DESCRIPTOR_MASK: u64 = 0xffff;

impl WaitClass {
    /// It never blocked: it lost the CPU while runnable.
    pub const PREEMPTED: u32 = 1;
    pub const UNINTERRUPTIBLE: u32 = 2;
    /// `object` is a wait event.
    pub const WAIT_EVENT: u32 = 4;
    /// A futex wait for a value that looks like a held lock: the 2 of a three-state mutex, or
    /// a count under a high flag bit.
    pub const LOCKED_VALUE: u32 = 8;
    /// A futex that processes may share.
    pub const SHARED: u32 = 16;
    /// `object` is a futex address.
    pub const FUTEX: u32 = 32;
    /// A futex wait for a value below 4.
    pub const SMALL_VALUE: u32 = 64;
    /// An uninterruptible wait that began while breakpoints were being set or cleared.
    pub const WHILE_PATCHING: u32 = 128;

    /// The wait event is one for a lock.
    pub const LOCK_EVENT: u32 = 256;
    /// `object` is the id of a [`FileName`](crate::events::FileName).
    pub const FILE: u32 = 512;
    /// A signal or a debugger has stopped the thread.
    pub const STOPPED: u32 = 1024;

    /// The same wait, known by the event that its server published.
    #[inline(always)]
    pub const fn with_event(self, event: u32, lock_classes: u64) -> WaitClass {
        // A stop leaves the event of the wait that it interrupted in place.
        if self.has(Self::STOPPED) {
            return self;
        }
        let is_lock = (lock_classes >> (event >> 24 & 63) & 1) as u32;
        let flags = Self::WAIT_EVENT | (is_lock * Self::LOCK_EVENT);
        WaitClass { object: event as u64, call: self.call, flags }
    }

    /// Only locks have histograms of their waits.
    #[inline(always)]
    pub const fn may_be_lock(&self) -> bool {
        if self.has(Self::WAIT_EVENT) {
            return self.has(Self::LOCK_EVENT);
        }
        self.object != 0 || self.has(Self::UNINTERRUPTIBLE)
    }

    /// Whether it means the same in all processes that were forked from one.
    #[inline(always)]
    pub const fn is_common(&self) -> bool {
        self.object == 0 || self.has(Self::SHARED | Self::WAIT_EVENT | Self::FILE)
    }

    #[inline(always)]
    pub const fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

pub const FASTBINS: usize = 8;

/// A wake-up touches only its first cache line, and a switch the first four.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Thread {
    pub who: Who,
    /// When it left the CPU, or 0 while it runs.
    pub since_ns: u64,
    pub woken_ns: u64,
    pub class: WaitClass,
    /// [`NO_STACK`] unless this wait was chosen, with a chance of one in `odds`.
    pub stack: u64,
    /// 1 while censuses keep its time, and the hooks leave it alone.
    pub unhooked: u32,
    /// 1 if it has been woken since it came on the CPU, before its switch was noted.
    pub woken_early: u32,
    /// All its time off the CPU that the hooks have seen, which slow paths leave out of theirs.
    pub off_cpu_ns: u64,
    pub last_switch_ns: u64,
    /// The queue that it waits in, while throttling is watched.
    pub cfs_rq: u64,
    /// For waits in which it blocked, and for those in which it was preempted.
    pub unsummed: [Unsummed; 2],
    /// 0 if a census found the wait, so that no hook saw its start.
    pub odds: u64,
    pub mean_switch_gap_ns: u64,
    /// When it last had a stack taken only because its wait was of a new class. It wraps.
    pub last_novelty_us: u32,
    /// Marks of the latest classes that were found to have a stack, as in `unsummed`. They save a lookup.
    pub known_classes: [u16; 2],
    /// Where the kernel saves its user registers.
    pub registers_at: u64,
    /// Its user registers as it left the CPU.
    pub registers: Registers,
    /// Where [`WaitEvents::pointer`] last pointed, and the system call that it was in.
    pub wait_event_at: u64,
    pub wait_event_call: u32,
    /// The times that it has left the CPU.
    pub switches: u32,
    /// A copy from its process's [`WaitEvents`], which would take a lookup.
    pub lock_classes: u32,
    /// The mean length of its waits between two censuses, when none of them was long.
    pub usual_wait_ns: u32,
    /// How long its queue had been throttled when it joined.
    pub throttled_before_ns: u64,
    /// Counts its entries and exits that were reported.
    pub calls: u64,
    pub last_call: LastCall,
    pub bins: Bins,
    /// For a wait that a census found: the outermost of the kernel functions that `/proc` leaves
    /// out of its stack, or 0.
    pub hidden_function: u64,
    /// Since when its futex waits have timed out, each followed at once by the next. Otherwise 0.
    pub timeouts_since_ns: u64,
    pub counters: Counters,
    /// When a census last saw it, or 0.
    pub seen_ns: u64,
    /// Where its thread-local variables are.
    pub thread_pointer: u64,
    /// How long its queue had been throttled at that census, or 0.
    pub throttled_seen_ns: u64,
    /// That of its wait, if the wait has a stack.
    pub request: u64,
    /// By how much its latest hits came sooner than those of a tight loop would.
    pub tightness_ns: u64,
    pub counted_call: CountedCall,
    /// Its last hit in a window: that window, and its count of reads and writes then.
    pub hit_window: u32,
    pub hit_io_calls: u32,
    /// The address of its `task_struct`.
    pub task: u64,
    /// The first arguments of its system call, when userspace last asked for them.
    pub arguments: [u64; 3],
    /// Up to the end of the cache line.
    pub spare: [u64; 4],
}

impl Thread {
    #[inline(always)]
    pub const fn request(&self) -> u64 {
        if self.stack == NO_STACK { NO_REQUEST } else { self.request }
    }
}

/// The kernel's own totals for a thread, up to the start of the interval off the CPU that it is in,
/// or else up to the census that read them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub until_ns: u64,
    pub ran_ns: u64,
    pub queued_ns: u64,
    /// Its waits that have ended.
    pub sleeps: u64,
    /// The times that it has got a CPU.
    pub arrivals: u64,
}

const _: () = assert!(size_of::<Thread>().is_multiple_of(64));

/// A thread's latest run of like waits that have no stack and are not for a lock. Adding to this
/// is much cheaper than finding their sum.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Unsummed {
    pub class: WaitClass,
    pub count: u32,
    /// [`Control::active_sums`](crate::control::Control) when the run began.
    pub sums: u32,
    pub blocked_ns: u64,
    pub queued_ns: u64,
}

impl Unsummed {
    #[inline(always)]
    pub const fn add(&mut self, blocked_ns: u64, queued_ns: u64) {
        self.count += 1;
        self.blocked_ns += blocked_ns;
        self.queued_ns += queued_ns;
    }

    #[inline(always)]
    pub const fn key(&self, who: Who) -> SumKey {
        SumKey {
            who,
            stack: NO_STACK,
            request: NO_REQUEST,
            class: self.class,
            window: 0,
            cpu: 0,
            kind: sum_kind::WAIT,
            bucket: 0,
        }
    }

    #[inline(always)]
    pub const fn add_to(&self, sum: &mut Sum) {
        sum.count += self.count as u64;
        sum.value += self.blocked_ns;
        sum.queued_ns += self.queued_ns;
    }
}

/// The last allocator entry that a thread passed, by which a tail call to another is known.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct LastCall {
    /// The probe that the application's own call hit.
    pub probe: u64,
    /// A hash of the frame and the return address; 0 if they are unknown.
    pub caller: u64,
    /// The size or the pointer.
    pub argument: u64,
    pub may_forward: u64,
    /// Where a call of `posix_memalign` puts its result, and that call's frame.
    pub result_at: u64,
    pub result_frame: u64,
}

/// The last request that an entry point's probe has counted, and that may yet pass a size gate.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CountedCall {
    /// 0 if there is none.
    pub size_bytes: u64,
    /// Its caller's stack pointer.
    pub frame: u64,
    /// These are of the sum that has it.
    pub stack: u64,
    pub request: u64,
    pub window: u32,
    pub cpu: u16,
    pub probe: u16,
}

/// A model of a thread's small free chunks.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Bins {
    /// The window and consolidation since which the model holds.
    pub generation: u64,
    /// Frees less allocations, for each size.
    pub level: [u32; FASTBINS],
    /// The stack that last freed past the tcache, for each size.
    pub filler: [u64; FASTBINS],
}

pub const NO_STACK: u64 = 0;
/// A stack that was taken, but could not be stored.
pub const LOST_STACK: u64 = 1;

/// What a [`Sum`] adds up.
pub mod sum_kind {
    /// `value` bytes; `bucket` is the size's. Here and for frees, `max` of the calls were in a tight loop.
    pub const ALLOCATION: u8 = 1;
    /// `value` of the frees went past the tcache into a fastbin.
    pub const FREE: u8 = 2;
    /// Chunks that the stack had put into a fastbin, and that were allocated again.
    pub const REUSE: u8 = 3;
    /// `value` bytes.
    pub const SLOW_PATH: u8 = 4;
    /// `value` ns blocked; `bucket` is the duration's.
    pub const WAIT: u8 = 5;
    /// `count` samples of `value` faults.
    pub const PAGE_FAULT: u8 = 6;
    /// `value` ns of one CPU, taken by a process that is not traced. `stack` and `class.object`
    /// hold its name.
    pub const NEIGHBOUR: u8 = 7;
    /// What the hooks did not see of a thread: `count` waits of `value` ns, and `count_passed_over`
    /// preemptions.
    pub const UNATTRIBUTED: u8 = 8;
}

/// Each key names one thread, and only that thread's events touch it, so sums need no atomics.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SumKey {
    pub who: Who,
    pub stack: u64,
    pub request: u64,
    /// For a uprobe's hits, `call` is the probe.
    pub class: WaitClass,
    /// 0 outside windows, and then `cpu` is 0 too. All windows of the scheduler's hooks are 1.
    pub window: u32,
    pub cpu: u16,
    pub kind: u8,
    pub bucket: u8,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[repr(C)]
pub struct Sum {
    pub count: u64,
    pub value: u64,
    pub max: u64,
    /// `value` and `count` of the like waits that these stand for, whose stacks were not taken.
    pub value_passed_over: u64,
    pub count_passed_over: u64,
    pub queued_ns: u64,
    pub throttled_ns: u64,
}

/// A wait this long is reported on its own, and has its stack even if it was not chosen.
pub const LONG_WAIT_NS: u64 = 60_000_000;

/// A census disturbs the threads that it looks at, so it tells nothing of waits younger than this.
/// It is the upper end of a [`wait_bucket`].
pub const YOUNG_WAIT_NS: u64 = 1_024_000;

/// Locks and long waits have their wake-ups sampled at least this often, whatever that costs.
/// Fewer instants could all miss the true holder.
pub const WIDEST_LOCK_GAP_NS: u64 = 200_000_000;

impl Process {
    #[inline(always)]
    pub const fn watch_flags(&self) -> u8 {
        let events = if self.wait_events.pointer == 0 { 0 } else { WATCH_WAIT_EVENTS };
        events | if self.is_followed == 0 { WATCH_TARGET } else { WATCH_FOLLOWED }
    }
}

/// The walker's work areas on each CPU.
pub const SCRATCH_PER_CPU: u32 = 6;
/// No work area is larger.
pub const SCRATCH_BYTES: usize = 17 << 10;

/// The `n` for which `2^(n-1) < value <= 2^n`, without a loop or a branch.
#[inline(always)]
pub const fn log2_ceil(value: u64) -> u8 {
    let mut bits = value.saturating_sub(1);
    bits |= bits >> 1;
    bits |= bits >> 2;
    bits |= bits >> 4;
    bits |= bits >> 8;
    bits |= bits >> 16;
    bits |= bits >> 32;
    bits.count_ones() as u8
}

/// The `n` for which a wait lasted up to `4^n` µs.
#[inline(always)]
pub const fn wait_bucket(wait_ns: u64) -> u8 {
    log2_ceil(wait_ns.div_ceil(1000)).div_ceil(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_include_their_upper_bound() {
        assert_eq!([0, 1, 2, 3, 4, 5, 1024, 1025].map(log2_ceil), [0, 0, 1, 2, 2, 3, 10, 11]);
        assert_eq!([1000, 1001, 4000, 4001, 16_000].map(wait_bucket), [0, 1, 1, 2, 2]);
    }
}
