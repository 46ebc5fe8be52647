//! The maps, sized for the job, and the programs, loaded on demand.

use super::control::{self, Control, SamplingControl};
use super::events::Events;
use super::{btf, kernel, object};
use crate::sys::{self, bpf::HashMap, perf::TaskRecords, shared::SharedMemory};
use anyhow::{Context, Result, anyhow, ensure};
use aya::maps::{Map, MapData};
use aya::programs::{BtfTracePoint, Iter, Program, ProgramError, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader, Endianness, VerifierLogLevel};
use stalltrace_common::control::CpuCosts;
use stalltrace_common::descriptors::{BLOCK, Descriptor};
use stalltrace_common::records::{self, Mapping, Process, Sum, SumKey, Thread};
use stalltrace_common::rule::Row;
use stalltrace_common::shared::{
    SLEEPER_ON_MUTEX, SLEEPER_TIME_SHIFT, SLEEPERS, Shared, THREAD_SLOTS, WATCHED,
};
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// All maps are allocated in full at the start, so these bound the kernel's memory.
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
    /// About what the kernel allocates for the maps, and for each CPU's buffers.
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
    pub(super) rows: SharedMemory,
    pub(super) mappings: SharedMemory,
    pub(super) descriptors: SharedMemory,
    sums: [[HashMap<SumKey, Sum>; 2]; 2],
    costs: SharedMemory,
    cpus: usize,
}

impl Maps {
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
        let slots = (0..THREAD_SLOTS).map(|slot| self.thread_in_slot(slot));
        let mut threads: Vec<Thread> = slots.filter(|thread| thread.who.tid != 0).collect();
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

pub struct Programs {
    ebpf: Ebpf,
    /// The instructions of programs that are yet to be loaded hold its number.
    _shared_fd: OwnedFd,
    /// Kept only until the programs that need it are loaded.
    btf: Option<Btf>,
    pub maps: Arc<Maps>,
    pub can_see_throttling: bool,
    /// The kernel keeps the counters that a census goes by.
    pub(super) can_count: bool,
    /// The object as it was loaded, and its maps by name.
    pub(super) object: (Vec<u64>, Vec<(String, OwnedFd)>),
}

impl Programs {
    pub fn load(capacity: Capacity) -> Result<(Programs, Events, SamplingControl)> {
        let mut layout = btf::layout(&kernel::read_btf()?).context("unsupported kernel")?;
        layout.has_host_pids = kernel::has_host_pids().into();
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
        let no_maps = || {
            format!(
                "cannot create BPF maps. Check that the host has {} MB of memory free, and that no \
                 seccomp or SELinux policy forbids bpf()",
                capacity.kernel_bytes(cpus).div_ceil(1_000_000)
            )
        };
        let mut loader = EbpfLoader::new();
        loader.btf(None).verifier_log_level(VerifierLogLevel::DISABLE);
        if std::env::var_os("STALLTRACE_VERIFIER_LOG").is_some() {
            loader.verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS);
        }
        for (name, entries) in [
            ("COSTS", cpus as u32),
            ("SCRATCH", cpus as u32 * records::SCRATCH_PER_CPU),
            ("MAPPINGS", capacity.mappings),
            ("ROWS", capacity.rows.div_ceil(2)),
            ("PROCESSES", capacity.processes),
            ("THREADS", capacity.threads),
            ("SUMS_0", capacity.sums),
            ("SUMS_1", capacity.sums),
            ("SPILL_0", capacity.threads),
            ("SPILL_1", capacity.threads),
            ("EVENTS", capacity.ring_bytes),
        ] {
            loader.map_max_entries(name, entries);
        }
        let shared_fd = sys::bpf::create_shared_value(size_of::<Shared>()).with_context(no_maps)?;
        let shared = Arc::new(SharedMemory::map(shared_fd.as_fd(), size_of::<Shared>())?);
        let object = object::patched(&layout, shared_fd.as_fd());
        let mut ebpf = loader.load(bytemuck::cast_slice(&object)).with_context(no_maps)?;
        let data = |name| match ebpf.map(name) {
            Some(Map::Array(data) | Map::HashMap(data)) => Ok(data),
            _ => Err(anyhow!("the kernel programs lack the map {name}")),
        };
        let mapped = |name, bytes| -> Result<SharedMemory> {
            Ok(SharedMemory::map(MapData::fd(data(name)?).as_fd(), bytes)?)
        };
        let (control, sampling) = control::split(&shared);
        let maps = Maps {
            control,
            processes: HashMap::new(data("PROCESSES")?)?,
            threads: HashMap::new(data("THREADS")?)?,
            shared,
            capacity,
            rows: mapped("ROWS", capacity.rows as usize * size_of::<Row>())?,
            mappings: mapped("MAPPINGS", capacity.mappings as usize * size_of::<Mapping>())?,
            descriptors: mapped("DESCRIPTORS", BLOCK * size_of::<Descriptor>())?,
            sums: [
                [HashMap::new(data("SUMS_0")?)?, HashMap::new(data("SPILL_0")?)?],
                [HashMap::new(data("SUMS_1")?)?, HashMap::new(data("SPILL_1")?)?],
            ],
            costs: mapped("COSTS", cpus * size_of::<CpuCosts>())?,
            cpus,
        };
        let descriptor = |(name, map): (&str, &Map)| match map {
            Map::Array(data) | Map::HashMap(data) | Map::RingBuf(data) => {
                Ok((name.to_owned(), data.fd().as_fd().try_clone_to_owned()?))
            }
            _ => Err(anyhow!("the map {name} is of an unknown kind")),
        };
        let descriptors = ebpf.maps().map(descriptor).collect::<Result<_>>()?;
        let events = Events::new(&mut ebpf)?;
        let can_see_throttling = layout.task_cfs_rq != 0 && layout.cfs_rq_throttle_count != 0;
        let mut programs = Programs {
            ebpf,
            _shared_fd: shared_fd,
            btf: None,
            maps: Arc::new(maps),
            can_see_throttling,
            can_count: layout.task_sched_info != 0,
            object: (object, descriptors),
        };
        programs.calibrate()?;
        Ok((programs, events, sampling))
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("the kernel programs lack {name}"))
    }

    /// A program, which the verifier sees on its first use.
    pub(super) fn fd(&mut self, name: &str) -> Result<BorrowedFd<'_>> {
        let program = self.program(name)?;
        if program.fd().is_err() {
            match program {
                Program::UProbe(program) => program.load(),
                Program::PerfEvent(program) => program.load(),
                Program::RawTracePoint(program) => program.load(),
                _ => Err(ProgramError::UnexpectedProgramType),
            }
            .map_err(|error| refused(name, error))?;
        }
        Ok(Program::fd(program)?.as_fd())
    }

    fn tracepoint(&mut self, name: &str) -> Result<&mut RawTracePoint> {
        self.fd(name)?;
        Ok(self.program(name)?.try_into()?)
    }

    /// Attaches the programs that bear the names of their tracepoints.
    pub fn attach(&mut self, names: &[&str]) -> Result<()> {
        for name in names {
            self.tracepoint(name)?
                .attach(name)
                .with_context(|| format!("cannot attach to {name}"))?;
        }
        Ok(())
    }

    /// The host's system calls are slowed a little for the moment that this takes.
    fn calibrate(&mut self) -> Result<()> {
        let mark = fastrand::u64(1 << 62..);
        self.maps.control.set_calibration_mark(mark);
        let program = self.tracepoint("calibrate")?;
        let link = program.attach("sys_enter").context("cannot attach to sys_enter")?;
        sys::marked_call(mark);
        program.detach(link)?;
        ensure!(
            (1..1 << 20).contains(&self.maps.control.registers_offset()),
            "unsupported kernel: the saved user registers of a task were not found"
        );
        Ok(())
    }

    /// A program that is checked against the kernel's types, and those.
    fn typed(&mut self, name: &str) -> Result<(&mut Program, &Btf)> {
        let btf = match &mut self.btf {
            Some(btf) => btf,
            none => none.insert(Btf::parse(&kernel::read_btf()?, Endianness::default())?),
        };
        Ok((
            self.ebpf
                .program_mut(name)
                .with_context(|| format!("the kernel programs lack {name}"))?,
            btf,
        ))
    }

    pub fn forget_types(&mut self) {
        self.btf = None;
    }

    /// A program for a tracepoint, or with `None` for the iterator over tasks.
    pub(super) fn load_typed(&mut self, name: &str, tracepoint: Option<&str>) -> Result<OwnedFd> {
        let (program, btf) = self.typed(name)?;
        match tracepoint {
            Some(tracepoint) => {
                <&mut BtfTracePoint>::try_from(&mut *program)?.load(tracepoint, btf)
            }
            None => <&mut Iter>::try_from(&mut *program)?.load("task", btf),
        }
        .map_err(|error| refused(name, error))?;
        Ok(Program::fd(program)?.as_fd().try_clone_to_owned()?)
    }
}

fn refused(name: &str, error: ProgramError) -> anyhow::Error {
    let cause = match error {
        ProgramError::LoadError { io_error, verifier_log } => format!("{io_error} {verifier_log}"),
        other => other.to_string(),
    };
    anyhow!(
        "the kernel refused the BPF program {name}: {}. Run again with STALLTRACE_VERIFIER_LOG=1, \
         and report the output with the kernel's version",
        cause.trim()
    )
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
