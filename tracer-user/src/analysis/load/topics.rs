//! What each sample's time went into.

use super::homes::Standing;
use super::{Class, Load, Phase};
use crate::analysis::{Analysis, View};
use crate::capture::{Cause, FrameId, Label, Sample, StackId, WaitReason};
use crate::programs::{Meaning, is_listed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Cpu,
    Allocator,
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

    pub fn phrase(self) -> &'static str {
        match self {
            Self::Flush => "flushes to disk",
            Self::Read => "reads from disk",
            Self::Write => "writes to disk",
            Self::Temporary => "temporary files",
            Self::Background => "the disk, in the background",
        }
    }
}

impl Topic {
    /// Whether work waits for it, and is not merely being done.
    pub fn holds_up(self) -> bool {
        !matches!(
            self,
            Self::Cpu | Self::Allocator | Self::Disk(DiskUse::Background) | Self::Unexplained(_)
        )
    }

    pub fn class(self) -> Class {
        match self {
            Self::Cpu => Class::Cpu,
            Self::Allocator => Class::Allocator,
            Self::Queue | Self::Throttled => Class::RunQueue,
            Self::Lock(_) => Class::Lock,
            Self::Disk(_) => Class::Disk,
            Self::Faults | Self::Reclaim => Class::Memory,
            Self::Wait(_, WaitReason::Network | WaitReason::Poll) => Class::Network,
            Self::Wait(..) | Self::Stopped => Class::Wait,
            Self::Unexplained(_) => Class::Unexplained,
        }
    }
}

#[rustfmt::skip]
const RECLAIM: &[&str] = &[
    "try_to_free_*pages", "shrink_node*", "shrink_lruvec", "*mem_cgroup_handle_over_high",
    "reclaim_throttle", "try_to_compact_pages", "do_swap_page",
];
const FAULTS: &[&str] = &["*handle_mm_fault", "*exc_page_fault", "do_mem_abort"];
const FLUSHES: &[&str] =
    &["*fsync*", "*fdatasync*", "*sync_file_range*", "*msync", "*syncfs", "generic_write_sync"];
const WRITES: &[&str] =
    &["*write", "*write64", "*writev*", "*fallocate*", "*truncate*", "*unlink*", "*rename*"];

impl Analysis<'_> {
    /// `None` for idle time, and for waits that we caused.
    pub(super) fn topic(&self, load: &Load, phase: Phase, sample: &Sample) -> Option<Topic> {
        let Sample { thread, stack, cause, .. } = *sample;
        let is_temporary =
            || self.means(thread, stack, Meaning::Temporary) || self.is_in_temporary_file(sample);
        let site = || self.site_key(View::OffCpu, stack);
        Some(match (phase, cause) {
            (Phase::Queued, Cause::Throttled) => Topic::Throttled,
            (Phase::Queued, _) => Topic::Queue,
            (_, Cause::Wait(WaitReason::Tracer)) => return None,
            (_, Cause::Wait(WaitReason::Stopped)) => Topic::Stopped,
            (_, Cause::Lock(lock)) if load.groups_of_locks.contains_key(&lock) => {
                Topic::Lock(load.groups_of_locks[&lock])
            }
            _ if self.is_in_kernel(sample, RECLAIM) => Topic::Reclaim,
            (Phase::Running, _) if self.in_allocator(stack) => Topic::Allocator,
            (Phase::Running, _) if is_temporary() => self.on_disk(load, sample, DiskUse::Temporary),
            (Phase::Running, _) if self.is_in_kernel(sample, FAULTS) => Topic::Faults,
            (Phase::Running, _) => Topic::Cpu,
            (_, Cause::Wait(WaitReason::PageFault)) => Topic::Faults,
            (_, Cause::Wait(WaitReason::Disk)) => match self.disk_use(stack) {
                DiskUse::Read | DiskUse::Write if is_temporary() => {
                    self.on_disk(load, sample, DiskUse::Temporary)
                }
                used => self.on_disk(load, sample, used),
            },
            _ => match load.homes.standing(self, sample) {
                Standing::Idle => return None,
                _ if load.flushes.hold_up(self, sample) => Topic::Disk(DiskUse::Flush),
                Standing::Busy => Topic::Wait(site(), super::homes::reason_of(cause)),
                Standing::Unexplained => Topic::Unexplained(site()),
            },
        })
    }

    fn on_disk(&self, load: &Load, sample: &Sample, used: DiskUse) -> Topic {
        let is_background = match self.purpose(sample.thread, sample.stack) {
            Some(purpose) => purpose == Meaning::Background,
            None => load.homes.works_by_the_clock(sample.thread),
        };
        Topic::Disk(if is_background { DiskUse::Background } else { used })
    }

    pub(in crate::analysis) fn is_in_kernel(&self, sample: &Sample, patterns: &[&str]) -> bool {
        let frames =
            self.capture[sample.stack].frames.iter().rev().map(|frame| &self.capture[*frame]);
        frames.take_while(|frame| frame.kernel).any(|frame| is_listed(patterns, &frame.name))
    }

    /// By the C library's function, or by the kernel's frames below it.
    pub(in crate::analysis) fn disk_use(&self, stack: StackId) -> DiskUse {
        let below = self.site_depth(View::OffCpu, stack).map_or(0, |depth| depth + 1);
        let frames = &self.capture[stack].frames[below..];
        let has =
            |patterns| frames.iter().any(|frame| is_listed(patterns, &self.capture[*frame].name));
        match (has(FLUSHES), has(WRITES)) {
            (true, _) => DiskUse::Flush,
            (_, true) => DiskUse::Write,
            _ => DiskUse::Read,
        }
    }

    /// Programs delete such a file while they use it, or name it for what it is.
    fn is_in_temporary_file(&self, sample: &Sample) -> bool {
        let Some(Label(label)) = sample.label.map(|label| &self.capture[label]) else {
            return false;
        };
        let name =
            label.get(Label::FILE).and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let mut words = name.split(|c: char| !c.is_ascii_alphabetic());
        label.contains_key(Label::DELETED)
            || words.any(|word| is_listed(&["*tmp", "temp", "temptable", "spill"], word))
    }
}
