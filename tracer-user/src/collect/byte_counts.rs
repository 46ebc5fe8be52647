//! The bytes that an allocator itself has counted, which takes no probe.

use super::Collector;
use crate::capture::Gauge;
use crate::observation::Observation;
use crate::target::{Process, memory};
use rustc_hash::FxHashMap;

/// Each thread's count at the start, by pid and tid.
#[derive(Default)]
pub struct ByteCounts(FxHashMap<u32, FxHashMap<u32, u64>>);

/// They are read one by one while the target runs.
const MOST_THREADS: usize = 256;
const MOST_PROCESSES: usize = 8;

impl Collector {
    pub(super) fn begin_byte_counts(&mut self) {
        let processes = self.tracker.live().take(MOST_PROCESSES);
        let counts = processes.filter_map(|process| Some((process.pid, self.counts(process)?)));
        self.byte_counts = ByteCounts(counts.collect());
    }

    /// A thread's count ends with it, so a process in which one has ended has none.
    pub(super) fn observe_byte_counts(&mut self, at_ns: u64) {
        let growth = |process: &Process| {
            let (before, now) = (self.byte_counts.0.get(&process.pid)?, self.counts(process)?);
            let grown =
                |(tid, count): (&u32, &u64)| count.checked_sub(*before.get(tid).unwrap_or(&0));
            let bytes = now.iter().map(grown).sum::<Option<u64>>()?;
            (!process.has_lost_threads).then_some((process.pid, bytes))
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

    fn counts(&self, process: &Process) -> Option<FxHashMap<u32, u64>> {
        if !self.options.kinds.alloc || process.live_threads.len() > MOST_THREADS {
            return None;
        }
        let mut binaries = process.binaries();
        let (bias, counter) =
            binaries.find_map(|(region, binary)| Some((region.bias, binary.byte_counter()?)))?;
        let read = |address| memory::read::<u64>(process.live_thread()?, address);
        let distance = counter.slot.map_or(Some(0), |slot| read(slot.0.wrapping_add(bias)))?;
        let count = |tid: &u32| {
            let variables = self.maps.thread(*tid)?.thread_pointer.wrapping_add(distance);
            Some((*tid, read(variables.wrapping_add(counter.offset))?))
        };
        process.live_threads.iter().map(count).collect()
    }
}
