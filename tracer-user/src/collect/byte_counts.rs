//! The bytes that an allocator itself has counted, which takes no probe.

use super::Collector;
use crate::binary::{ByteCounter, Role};
use crate::capture::Gauge;
use crate::observation::Observation;
use crate::probes::Maps;
use crate::process::{Process, memory};
use rustc_hash::FxHashMap;

/// The allocated bytes of each process at the start, by pid.
#[derive(Default)]
pub struct ByteCounts(FxHashMap<u32, u64>);

/// They are read one by one while the target runs.
const MOST_THREADS: usize = 256;
const MOST_PROCESSES: usize = 8;

/// Where a process's threads count, each at this distance from its thread pointer.
#[derive(Clone, Copy)]
pub struct Counters {
    allocated: u64,
    freed: Option<u64>,
}

impl Counters {
    pub fn of(process: &Process) -> Option<Counters> {
        let distance = |role| {
            let mut binaries = process.binaries();
            let (bias, ByteCounter { slot, offset }) = binaries
                .find_map(|(region, binary)| Some((region.bias, binary.byte_counter(role)?)))?;
            let read = |address| memory::read::<u64>(process.live_thread()?, address);
            Some(slot.map_or(Some(0), |slot| read(slot.0.wrapping_add(bias)))?.wrapping_add(offset))
        };
        Some(Counters { allocated: distance(Role::Malloc)?, freed: distance(Role::Free) })
    }

    /// Allocated less freed.
    pub fn net_bytes(self, process: &Process, maps: &Maps) -> Option<i64> {
        let [allocated, freed] = sums(process, maps, [self.allocated, self.freed?])?;
        Some(allocated.wrapping_sub(freed) as i64)
    }
}

/// A thread's counts end with it, so a process in which one has ended has no sums.
fn sums<const N: usize>(process: &Process, maps: &Maps, distances: [u64; N]) -> Option<[u64; N]> {
    if process.has_lost_threads || process.live_threads.len() > MOST_THREADS {
        return None;
    }
    let mut sums = [0u64; N];
    for tid in &process.live_threads {
        let variables = maps.thread(*tid)?.thread_pointer;
        for (sum, distance) in sums.iter_mut().zip(distances) {
            *sum = sum.wrapping_add(memory::read(*tid, variables.wrapping_add(distance))?);
        }
    }
    Some(sums)
}

impl Collector {
    pub(super) fn begin_byte_counts(&mut self) {
        let processes = self.tracker.live().take(MOST_PROCESSES);
        let counts = processes.filter_map(|process| Some((process.pid, self.allocated(process)?)));
        self.byte_counts = ByteCounts(counts.collect());
    }

    pub(super) fn observe_byte_counts(&mut self, at_ns: u64) {
        let growth = |process: &Process| {
            let before = self.byte_counts.0.get(&process.pid)?;
            Some((process.pid, self.allocated(process)?.checked_sub(*before)?))
        };
        for (pid, bytes) in self.tracker.live().filter_map(growth).collect::<Vec<_>>() {
            self.translator.out.extend([(self.start_ns, 0), (at_ns, bytes)].map(
                |(at_ns, value)| {
                    let (name, subject) = (Gauge::ALLOCATED_BYTES.into(), pid.to_string());
                    Observation::Gauge { name, subject, at_ns, value }
                },
            ));
        }
    }

    fn allocated(&self, process: &Process) -> Option<u64> {
        let counters = Counters::of(process).filter(|_| self.options.kinds.alloc)?;
        sums(process, &self.maps, [counters.allocated]).map(|[bytes]| bytes)
    }
}
