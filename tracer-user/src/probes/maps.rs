//! The maps, sized for the job.

use super::control::{self, Control, SamplingControl};
use super::object::{Object, SHARED};
use crate::sys::bpf::{HashMap, MapDefinition};
use crate::sys::{perf::TaskRecords, shared::SharedMemory};
use anyhow::Result;
use aya_obj::generated::BPF_F_NO_PREALLOC;
use stalltrace_common::control::CpuCosts;
use stalltrace_common::descriptors::{BLOCK, Descriptor};
use stalltrace_common::records::{self, Mapping, Process, Sum, SumKey, Thread};
use stalltrace_common::rule::Row;
use stalltrace_common::shared::{
    KernelName, SLEEPER_ON_MUTEX, SLEEPER_TIME_SHIFT, SLEEPERS, Shared, THREAD_SLOTS, WATCHED,
};
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// No map grows past these, so they bound the kernel's memory.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub processes: u32,
    pub threads: u32,
    pub rows: u32,
    pub mappings: u32,
    /// Distinct keys between two drains.
    pub sums: u32,
    /// A power of two.
    pub ring_bytes: u32,
}

impl Capacity {
    /// Gives a map its size. If the kernel `can_grow` a map in any context, those that are room for a
    /// crowd get their entries only as they need them.
    pub(super) fn fit(&self, map: &mut MapDefinition, cpus: u32, can_grow: bool) {
        let (entries, is_for_crowds) = match map.name {
            "COSTS" => (cpus, false),
            "SCRATCH" => (cpus * records::SCRATCH_PER_CPU, false),
            "MAPPINGS" => (self.mappings, false),
            "ROWS" => (self.rows.div_ceil(2), false),
            "SUMS_0" | "SUMS_1" => (self.sums, false),
            "EVENTS" => (self.ring_bytes, false),
            "PROCESSES" => (self.processes, true),
            "THREADS" | "SPILL_0" | "SPILL_1" => (self.threads, true),
            _ => return,
        };
        map.entries = entries;
        map.flags |= if is_for_crowds && can_grow { BPF_F_NO_PREALLOC } else { 0 };
    }

    /// About the most that the kernel allocates for the maps, and for each CPU's buffers.
    pub fn kernel_bytes(&self, cpus: usize) -> usize {
        /// The caches of rules and of stacks, the log, and the programs.
        const FIXED_BYTES: usize = 4 << 20;
        /// The kernel's part of an entry of a hash map, with its bucket.
        const ENTRY_BYTES: usize = 72;
        let sum = size_of::<SumKey>() + size_of::<Sum>() + ENTRY_BYTES;
        let each_cpu =
            records::SCRATCH_PER_CPU as usize * records::SCRATCH_BYTES + size_of::<CpuCosts>();
        FIXED_BYTES
            + size_of::<Shared>()
            + cpus * (each_cpu + TaskRecords::BYTES)
            + self.processes as usize * (size_of::<Process>() + ENTRY_BYTES)
            + self.threads as usize * (size_of::<Thread>() + ENTRY_BYTES + 2 * sum)
            + self.rows as usize * size_of::<Row>()
            + self.mappings as usize * size_of::<Mapping>()
            + self.sums as usize * 2 * sum
            + self.ring_bytes as usize
    }
}

pub struct Maps {
    pub control: Control,
    pub processes: HashMap<u32, Process>,
    threads: HashMap<u32, Thread>,
    shared: Arc<SharedMemory>,
    pub capacity: Capacity,
    pub(super) rows: OwnedFd,
    pub(super) mappings: SharedMemory,
    pub(super) descriptors: SharedMemory,
    sums: [[HashMap<SumKey, Sum>; 2]; 2],
    costs: SharedMemory,
    cpus: usize,
}

impl Maps {
    pub(super) fn of(
        object: &Object,
        capacity: Capacity,
        cpus: usize,
    ) -> Result<(Maps, SamplingControl)> {
        let mapped = |name, bytes| anyhow::Ok(SharedMemory::map(object.map(name)?, bytes)?);
        let sums = |name| HashMap::new(object.map(name)?);
        let shared = Arc::new(mapped(SHARED, size_of::<Shared>())?);
        let (control, sampling) = control::split(&shared);
        let maps = Maps {
            control,
            processes: HashMap::new(object.map("PROCESSES")?)?,
            threads: HashMap::new(object.map("THREADS")?)?,
            shared,
            capacity,
            rows: object.map("ROWS")?.try_clone_to_owned()?,
            mappings: mapped("MAPPINGS", capacity.mappings as usize * size_of::<Mapping>())?,
            descriptors: mapped("DESCRIPTORS", BLOCK * size_of::<Descriptor>())?,
            sums: [[sums("SUMS_0")?, sums("SPILL_0")?], [sums("SUMS_1")?, sums("SPILL_1")?]],
            costs: mapped("COSTS", cpus * size_of::<CpuCosts>())?,
            cpus,
        };
        Ok((maps, sampling))
    }

    pub(super) fn kernel_name(&self) -> KernelName {
        self.shared.read(offset_of!(Shared, kernel_name))
    }

    pub fn trace(&self, pid: u32, process: Process) -> std::io::Result<()> {
        self.processes.insert(&pid, process)?;
        self.watch(pid, &process);
        Ok(())
    }

    pub fn watch(&self, pid: u32, process: &Process) {
        let slot = offset_of!(Shared, watched) + pid as usize % WATCHED;
        self.shared.write(slot, &[self.shared.read::<u8>(slot) | process.watch_flags()]);
    }

    /// Also for all whose pids differ from this one by a multiple of [`WATCHED`].
    pub fn unwatch(&self, pid: u32) {
        self.shared.write(offset_of!(Shared, watched) + pid as usize % WATCHED, &[0u8]);
    }

    fn thread_in_slot(&self, slot: usize) -> Thread {
        self.shared.read(offset_of!(Shared, threads) + slot * size_of::<Thread>())
    }

    pub fn thread(&self, tid: u32) -> Option<Thread> {
        Some(self.thread_in_slot(tid as usize % THREAD_SLOTS))
            .filter(|t| t.who.tid == tid)
            .or_else(|| self.threads.get(&tid))
    }

    pub fn threads(&self) -> std::io::Result<Vec<Thread>> {
        let tid_at = offset_of!(Shared, threads) + offset_of!(Thread, who.tid);
        let is_taken =
            |slot: &usize| self.shared.read::<u32>(tid_at + slot * size_of::<Thread>()) != 0;
        let taken = (0..THREAD_SLOTS).filter(is_taken).map(|slot| self.thread_in_slot(slot));
        let mut threads: Vec<Thread> = taken.filter(|thread| thread.who.tid != 0).collect();
        self.threads.for_each(|_, thread| threads.push(*thread)).map(|()| threads)
    }

    /// Empties the idle set of sums, and then makes it the active one. A program that was
    /// preempted across the switch has until the next call to finish its addition.
    pub fn drain_sums(&self, mut visit: impl FnMut(&SumKey, &Sum)) -> std::io::Result<()> {
        let idle = 1 - self.control.active_sums();
        let [sums, spill] = &self.sums[idle as usize];
        sums.drain(&mut visit)?;
        // Even an empty map has all its buckets visited.
        if self.control.has_spilled() {
            spill.drain(&mut visit)?;
        }
        self.control.activate_sums(idle);
        Ok(())
    }

    /// The slots of the threads that last left the CPU before this time, each with its note.
    fn sleepers(&self, before_ns: u64) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let before = (before_ns >> SLEEPER_TIME_SHIFT) as u32;
        let slots = self.shared.words()[offset_of!(Shared, sleepers) / 8..][..SLEEPERS].iter();
        let notes = slots.map(|slot| (slot, slot.load(Relaxed)));
        notes.filter(move |(_, note)| *note != 0 && before.wrapping_sub(*note as u32) as i32 > 0)
    }

    /// The threads that last left the CPU before this time, each only once.
    pub fn take_sleepers(&self, before_ns: u64) -> impl Iterator<Item = u32> {
        self.sleepers(before_ns).filter_map(|(slot, note)| replace_note(slot, note, 0))
    }

    /// Those of them that may wait for a mutex, each only once. They stay sleepers.
    pub fn take_mutex_waiters(&self, before_ns: u64) -> impl Iterator<Item = u32> {
        self.sleepers(before_ns)
            .filter(|(_, note)| note & SLEEPER_ON_MUTEX != 0)
            .filter_map(|(slot, note)| replace_note(slot, note, note & !SLEEPER_ON_MUTEX))
    }

    pub fn costs(&self) -> Vec<CpuCosts> {
        let mut costs = vec![bytemuck::Zeroable::zeroed(); self.cpus];
        self.costs.read_into(0, &mut costs);
        costs
    }
}

/// Gives the note's thread, unless the kernel has written a newer note meanwhile.
fn replace_note(slot: &AtomicU64, note: u64, with: u64) -> Option<u32> {
    slot.compare_exchange(note, with, Relaxed, Relaxed).ok()?;
    Some(((note & !SLEEPER_ON_MUTEX) >> 32) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each CPU has a ring of 256 KiB for its tasks, and the walker's six work areas.
    #[test]
    fn the_memory_that_is_asked_for_grows_with_the_cpus() {
        let capacity =
            Capacity { processes: 1, threads: 1, rows: 1, mappings: 1, sums: 1, ring_bytes: 4096 };
        let added_bytes = capacity.kernel_bytes(256) - capacity.kernel_bytes(0);
        assert!((90_000_000..100_000_000).contains(&added_bytes), "{added_bytes}");
    }
}
