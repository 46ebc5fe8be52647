//! The memory of all processes together.

use super::Analysis;
use crate::capture::{Memory, MemoryReading};

impl Analysis<'_> {
    /// The resident size by one reading of each process. Shared memory and mapped files count once for
    /// each program on a host, at the most that any of its processes has touched.
    pub fn resident_bytes(&self, reading: impl Fn(&Memory) -> Option<&MemoryReading>) -> u64 {
        let mut shared = rustc_hash::FxHashMap::<_, u64>::default();
        let mut own_bytes = 0;
        for memory in &self.capture.memory {
            let (process, Some(reading)) = (&self.capture[memory.process], reading(memory)) else {
                continue;
            };
            let most = shared
                .entry((&process.host, process.server.as_ref().unwrap_or(&process.name)))
                .or_default();
            let others = reading.resident_bytes.saturating_sub(reading.anonymous_bytes);
            *most = (others + reading.huge_bytes).max(*most);
            own_bytes += reading.anonymous_bytes;
        }
        own_bytes + shared.values().sum::<u64>()
    }

    pub fn last_reading_ns(&self) -> Option<u64> {
        let ends = self.capture.memory.iter().filter_map(|memory| memory.readings.last());
        ends.map(|reading| reading.at_ns).max()
    }

    /// At the start and at the end. A process that has ended counts only at the start, unless all have.
    pub fn resident_ends(&self) -> Option<[u64; 2]> {
        let last_ns = self.last_reading_ns()?;
        Some([
            self.resident_bytes(|memory| memory.readings.first()),
            self.resident_bytes(|memory| reading_at(memory, last_ns)),
        ])
    }
}

/// Processes are read in turn, so each counts for a moment before its first reading and after its last.
pub fn reading_at(memory: &Memory, at_ns: u64) -> Option<&MemoryReading> {
    const SLACK_NS: u64 = 1_000_000_000;
    let (first, last) = (memory.readings.first()?, memory.readings.last()?);
    let place = memory.readings.partition_point(|reading| reading.at_ns <= at_ns);
    (first.at_ns.saturating_sub(SLACK_NS)..=last.at_ns.saturating_add(SLACK_NS))
        .contains(&at_ns)
        .then(|| &memory.readings[place.saturating_sub(1)])
}
