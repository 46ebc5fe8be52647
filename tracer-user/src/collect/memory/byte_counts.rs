//! The bytes that an allocator itself has counted, which takes no probe.

use crate::binary::{ByteCounter, Role};
use crate::capture::Gauge;
use crate::collect::context::Context;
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

fn allocated(process: &Process, cx: &Context) -> Option<u64> {
    let counters = Counters::of(process).filter(|_| cx.options.kinds.alloc)?;
    sums(process, &cx.maps, [counters.allocated]).map(|[bytes]| bytes)
}

impl ByteCounts {
    pub fn read(cx: &Context) -> ByteCounts {
        let processes = cx.tracker.targets().take(MOST_PROCESSES);
        ByteCounts(processes.filter_map(|own| Some((own.pid, allocated(own, cx)?))).collect())
    }

    /// Reports what each process has allocated since the start.
    pub fn report(&self, at_ns: u64, cx: &mut Context) {
        for process in cx.tracker.targets() {
            let before = self.0.get(&process.pid);
            if let Some(bytes) = before.and_then(|own| allocated(process, cx)?.checked_sub(*own)) {
                cx.out.gauge(Gauge::ALLOCATED_BYTES, &process.pid.to_string(), cx.start_ns, 0);
                cx.out.gauge(Gauge::ALLOCATED_BYTES, &process.pid.to_string(), at_ns, bytes);
            }
        }
    }
}
