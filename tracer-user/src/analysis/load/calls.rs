//! What the frames below a site say about its time: a flush, a fault, reclaim or a slow path.

use super::{DiskUse, SlowWork};
use crate::analysis::View;
use crate::analysis::roles::name_of;
use crate::analysis::stacks::Stacks;
use crate::capture::{Label, Sample, StackId};
use crate::programs::is_listed;

#[rustfmt::skip]
pub const RECLAIM: &[&str] = &[
    "try_to_free_*pages", "shrink_node*", "shrink_lruvec", "*mem_cgroup_handle_over_high",
    "reclaim_throttle", "try_to_compact_pages", "do_swap_page",
];
pub const FAULTS: &[&str] = &["*handle_mm_fault", "*exc_page_fault", "do_mem_abort"];
/// A lock that changes hands faster than its waiters fall asleep has them run in its slow path.
const SPINS: &[&str] = &[
    "pthread_spin_lock",
    "pthread_spin_trylock",
    "sched_yield",
    "lll_lock_wait*",
    "lll_lock_wake*",
];
const FLUSHES: &[&str] =
    &["*fsync*", "*fdatasync*", "*sync_file_range*", "*msync", "*syncfs", "generic_write_sync"];
const WRITES: &[&str] =
    &["*write", "*write64", "*writev*", "*fallocate*", "*truncate*", "*unlink*", "*rename*"];
/// The first that matches counts, since a trim also consolidates.
const SLOW_WORK: &[(SlowWork, &[&str])] = &[
    (SlowWork::Resizing, &["*malloc_trim", "systrim", "heap_trim", "*brk", "*madvise"]),
    (SlowWork::Consolidation, &["malloc_consolidate"]),
    (SlowWork::Mapping, &["*mmap", "mmap64", "*munmap"]),
];

impl<'a> Stacks<'a> {
    pub fn file_of(&self, sample: &Sample) -> Option<&'a String> {
        self.capture[sample.label?].0.get(Label::FILE)
    }

    /// It runs only to wait for another thread.
    pub fn spins(&self, sample: &Sample) -> bool {
        let frames =
            self.capture[sample.stack].frames.iter().rev().map(|frame| &self.capture[*frame]);
        let mut inner = frames.filter(|frame| !frame.kernel && !frame.inlined).take(1);
        sample.label.is_some_and(|label| self.capture[label].0.contains_key(Label::SPIN))
            || inner.any(|frame| is_listed(SPINS, name_of(frame)))
    }

    /// For a stack in the allocator, the slow path that it is in.
    pub fn slow_work(&self, stack: StackId) -> Option<SlowWork> {
        let inside =
            &self.capture[stack].frames[self.allocator_depths[stack.0 as usize]? as usize..];
        let names = || inside.iter().map(|frame| name_of(&self.capture[*frame]));
        let mut known =
            SLOW_WORK.iter().filter(|(_, own)| names().any(|name| is_listed(own, name)));
        known.next().map(|(work, _)| *work)
    }

    pub fn is_in_kernel(&self, sample: &Sample, patterns: &[&str]) -> bool {
        let frames =
            self.capture[sample.stack].frames.iter().rev().map(|frame| &self.capture[*frame]);
        frames.take_while(|frame| frame.kernel).any(|frame| is_listed(patterns, &frame.name))
    }

    /// By the C library's function, or by the kernel's frames below it.
    pub fn disk_use(&self, stack: StackId) -> DiskUse {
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
    pub(super) fn is_in_temporary_file(&self, sample: &Sample) -> bool {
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
