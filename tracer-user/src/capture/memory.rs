//! Each process's memory over time, and the state of its heap.

use super::ProcessId;
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub process: ProcessId,
    /// In order. Of a run of equal ones, the first and the last are kept.
    pub readings: Vec<MemoryReading>,
    /// As last surveyed.
    pub heap: Option<Heap>,
    pub room: Option<Room>,
    /// The part of its anonymous memory that was in transparent huge pages at the end, by a sample.
    pub transparent_huge_bytes: Option<u64>,
    /// Why the table `heap_growth` has nothing for it, although it grew.
    pub site_unknown: Option<String>,
    #[serde(skip_serializing_if = "super::file::is_default")]
    pub kept: Kept,
}

/// How the blocks in the table `heap_growth` are known to stay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "by")]
pub enum Kept {
    /// They add up to the growth, and none was seen freed.
    Summed,
    /// They are freed in order of age: at first after at most the one time, and now after more than the other.
    Queued { first_ns: u64, last_ns: u64 },
    /// A sample of them was followed. Also a way that a later release has added.
    #[default]
    #[serde(other)]
    Followed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryReading {
    pub at_ns: u64,
    /// With the next two, and with mapped files.
    pub resident_bytes: u64,
    pub anonymous_bytes: u64,
    pub shared_bytes: u64,
    pub swapped_bytes: u64,
    /// Reserved huge pages, which do not count as resident.
    pub huge_bytes: u64,
    /// Its address space, and the part of that which is private and writable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub writable_bytes: Option<u64>,
    /// All that the allocator has from the kernel, and the part that is in mappings of single blocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heap_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mapped_bytes: Option<u64>,
    /// Allocated less freed, since some earlier time. Only differences have a meaning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub net_bytes: Option<i64>,
}

/// glibc's heap at one time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heap {
    pub at_ns: u64,
    /// The main one first.
    pub arenas: Vec<Arena>,
    /// In mappings of single blocks.
    pub mapped_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Arena {
    pub size_bytes: u64,
    pub free_bytes: u64,
    /// Of the free bytes that take memory, those that `malloc_trim` would give back, and the others.
    pub trimmable_bytes: u64,
    pub pinned_bytes: u64,
    /// Free chunks in the fastbins, which have yet to be merged.
    pub fast_chunks: u64,
    pub fast_bytes: u64,
    /// How many of those lie far from the one before in their list.
    pub scattered_percent: u8,
    /// It changed while it was read, or had too many free chunks to count.
    pub estimated: bool,
}

/// How much more a process can take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Room {
    pub bytes: u64,
    /// The cgroup whose limit comes first, and that limit. `None` if the host's memory ends first.
    pub cgroup: Option<(String, u64)>,
}

/// A time in which a process's own memory grew steadily, and was not given back.
#[derive(Clone, Debug, PartialEq)]
pub struct Rise {
    pub span_ns: Range<u64>,
    pub bytes: u64,
    /// It lasted to the end of the readings.
    pub goes_on: bool,
}

impl MemoryReading {
    /// What no other process shares, and no file backs.
    pub fn own_bytes(&self) -> u64 {
        self.anonymous_bytes + self.swapped_bytes
    }
}

impl Heap {
    pub fn sum(&self, figure: impl Fn(&Arena) -> u64) -> u64 {
        self.arenas.iter().map(figure).sum()
    }

    pub fn size_bytes(&self) -> u64 {
        self.sum(|arena| arena.size_bytes) + self.mapped_bytes
    }

    pub fn used_bytes(&self) -> u64 {
        self.size_bytes().saturating_sub(self.sum(|arena| arena.free_bytes))
    }

    pub fn is_estimated(&self) -> bool {
        self.arenas.iter().any(|arena| arena.estimated)
    }
}

impl Rise {
    pub fn length_ns(&self) -> u64 {
        self.span_ns.end - self.span_ns.start
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 * 1e9 / self.length_ns() as f64
    }
}

impl Memory {
    /// `None` if it did not grow, or only in a step or two, or in the latest tooth of a saw.
    pub fn rise(&self) -> Option<Rise> {
        let (readings, own) = (&self.readings, MemoryReading::own_bytes);
        let (first, last) = (readings.first()?, readings.last()?);
        let grown = own(last).checked_sub(own(first)).filter(|bytes| *bytes > 0)?;
        let slack = grown / 50;
        let from = readings.iter().rposition(|reading| own(reading) <= own(first) + slack)?;
        let to = from + readings[from..].iter().position(|r| own(r) >= own(last) - slack)?;
        let span_ns = readings[from].at_ns..readings[to].at_ns;
        let quarter_ns = span_ns.end.checked_sub(span_ns.start)? / 4;
        let floor_from = |quarter: u64| {
            let at_ns =
                if quarter == 4 { span_ns.end } else { span_ns.start + quarter * quarter_ns };
            let next = readings.partition_point(|reading| reading.at_ns <= at_ns);
            readings[next.saturating_sub(1)..].iter().map(own).min().unwrap_or(0)
        };
        let is_steady =
            (0..4).all(|quarter| floor_from(quarter + 1) > floor_from(quarter) + grown / 16);
        let had_peaked = readings[..from].iter().any(|r| own(r) > own(first) + grown / 2);
        (is_steady && !had_peaked).then(|| Rise {
            bytes: own(&readings[to]).min(own(last)) - own(&readings[from]),
            goes_on: last.at_ns.saturating_sub(span_ns.end) <= quarter_ns,
            span_ns,
        })
    }

    /// The change of the bytes in use, unless it is lost in the error of surveys that had to estimate.
    pub fn net_change(&self, span_ns: &Range<u64>) -> Option<f64> {
        let own = self.change(span_ns, |reading| Some(reading.own_bytes() as i64))?;
        let doubt = self.heap.as_ref().map_or(0, |heap| heap.sum(|arena| arena.free_bytes) / 2);
        self.change(span_ns, |reading| reading.net_bytes).filter(|_| doubt as f64 <= own.abs())
    }

    /// By how much a figure changed, between the readings that have it. Beyond the first and the last
    /// of those it goes on as it did between them.
    pub fn change(
        &self,
        span_ns: &Range<u64>,
        figure: impl Fn(&MemoryReading) -> Option<i64>,
    ) -> Option<f64> {
        let point = |reading: &MemoryReading| Some((reading.at_ns as f64, figure(reading)? as f64));
        let points: Vec<_> = self.readings.iter().filter_map(point).collect();
        let ends = (*points.first()?, *points.last()?);
        let at = |at_ns: u64| {
            let next = points.partition_point(|(ns, _)| *ns <= at_ns as f64);
            let inside =
                (1..points.len()).contains(&next).then(|| (points[next - 1], points[next]));
            let (before, after) = inside.unwrap_or(ends);
            before.1 + (after.1 - before.1) * (at_ns as f64 - before.0) / (after.0 - before.0)
        };
        (ends.1.0 > ends.0.0).then(|| at(span_ns.end) - at(span_ns.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One reading a second.
    fn memory(sizes: &[u64]) -> Memory {
        let reading = |(second, bytes): (u64, &u64)| MemoryReading {
            at_ns: second * 1_000_000_000,
            anonymous_bytes: *bytes,
            ..MemoryReading::default()
        };
        Memory { readings: (0..).zip(sizes).map(reading).collect(), ..Memory::default() }
    }

    #[test]
    fn a_rise_is_timed_from_where_it_begins_to_where_it_ends() {
        let rise = memory(&[50, 50, 50, 150, 250, 350, 450, 450, 450]).rise().unwrap();
        assert_eq!((rise.bytes_per_second(), rise.length_ns()), (100.0, 4_000_000_000));
        assert!(!rise.goes_on);
        assert!(memory(&[0, 130, 190, 340, 400]).rise().unwrap().goes_on);
    }

    #[test]
    fn steps_and_saws_are_no_rise() {
        let saw = [0, 100, 200, 300, 400, 0, 100, 200, 300, 400];
        for sizes in [&[0, 0, 400, 400][..], &[0, 200, 200, 200, 200, 200, 400], &saw, &[9, 5], &[]]
        {
            assert_eq!(memory(sizes).rise(), None, "{sizes:?}");
        }
    }

    #[test]
    fn a_change_is_read_between_readings_and_beyond_them() {
        let own = |reading: &MemoryReading| Some(reading.own_bytes() as i64);
        let memory = memory(&[0, 100, 400]);
        assert_eq!(memory.change(&(500_000_000..1_500_000_000), own), Some(200.0));
        assert_eq!(memory.change(&(0..3_000_000_000), own), Some(600.0));
        assert_eq!(memory.change(&(0..1), |reading| reading.net_bytes), None);
    }
}
