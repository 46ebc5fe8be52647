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

    /// At the start and at the end. A process that has ended counts only at the start, unless all have.
    pub fn resident_ends(&self) -> Option<[u64; 2]> {
        const SLACK_NS: u64 = 1_000_000_000;
        let ends = self.capture.memory.iter().filter_map(|memory| memory.readings.last());
        let last_ns = ends.map(|reading| reading.at_ns).max()?;
        Some([
            self.resident_bytes(|memory| memory.readings.first()),
            self.resident_bytes(|memory| {
                memory.readings.last().filter(|last| last.at_ns + SLACK_NS >= last_ns)
            }),
        ])
    }
}
