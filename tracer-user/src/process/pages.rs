//! Reads a live process's data, and leaves its pages where they are: none is swapped in, and none that
//! it has given back is mapped again.

use super::memory::Live;
use super::procfs;
use crate::sys;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Bits of an entry of `pagemap`, and of `kpageflags`.
pub(super) const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FRAME: u64 = (1 << 55) - 1;
const TRANSPARENT_HUGE: u64 = 1 << 22;
/// A share of pages is estimated from this many.
const SAMPLED_PAGES: u32 = 200;

/// Says where each page is: a process's `pagemap`, or in tests an image.
pub(super) trait PageMap {
    fn fill(&self, first_page: u64, entries: &mut [u64]) -> Option<()>;
}

impl PageMap for File {
    fn fill(&self, first_page: u64, entries: &mut [u64]) -> Option<()> {
        self.read_exact_at(bytemuck::cast_slice_mut(entries), first_page * 8).ok()
    }
}

pub struct Pages<'a> {
    pub(super) memory: Live<'a>,
    pub(super) map: Box<dyn PageMap + 'a>,
    pub(super) has_swap: bool,
    pub page_bytes: u64,
}

impl Pages<'_> {
    pub fn open(tid: u32, has_swap: bool) -> Option<Pages<'static>> {
        let map = Box::new(File::open(format!("/proc/{tid}/pagemap")).ok()?);
        Some(Pages { memory: Live::of(tid), map, has_swap, page_bytes: sys::page_bytes() as u64 })
    }

    /// One for each page that the addresses touch.
    fn entries(&self, addresses: Range<u64>) -> Option<Vec<u64>> {
        let first = addresses.start / self.page_bytes;
        let mut entries = vec![0; (addresses.end.div_ceil(self.page_bytes) - first) as usize];
        self.map.fill(first, &mut entries)?;
        Some(entries)
    }

    fn entry(&self, address: u64) -> Option<u64> {
        Some(self.entries(address..address + 1)?[0]).filter(|entry| entry & PRESENT != 0)
    }

    pub fn is_swapped(&self, address: u64) -> bool {
        self.has_swap
            && self
                .entries(address..address.saturating_add(1))
                .is_some_and(|all| all[0] & SWAPPED != 0)
    }

    /// For bytes that the process has written. `None` if any is in swap, or is not mapped.
    pub fn read_into(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let end = address.checked_add(into.len() as u64)?;
        if self.has_swap && self.entries(address..end)?.iter().any(|entry| entry & PRESENT == 0) {
            return None;
        }
        self.memory.read_into(address, into)
    }

    pub fn read<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read_into(address, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    /// The words at some addresses, with zeros for the pages that are not in memory.
    pub fn copy(&self, addresses: Range<u64>) -> Vec<u64> {
        let mut words = vec![0; (addresses.end - addresses.start) as usize / 8];
        let entries = self.entries(addresses.clone()).unwrap_or_default();
        let mut from = addresses.start;
        for run in entries.chunk_by(|a, b| (a ^ b) & PRESENT == 0) {
            let to = (from / self.page_bytes + run.len() as u64) * self.page_bytes;
            let [start, end] =
                [from, to.min(addresses.end)].map(|at| (at - addresses.start) as usize / 8);
            if run[0] & PRESENT != 0 {
                // A page that has just been unmapped stays zero.
                let into = bytemuck::cast_slice_mut(&mut words[start..end]);
                let _ = self.memory.read_into(from, into);
            }
            from = to;
        }
        words
    }

    /// How many of the bytes in some ranges are in memory. Each range counts as often as its weight.
    pub fn resident_bytes(&self, ranges: &[(Range<u64>, f64)]) -> f64 {
        let (addresses, each_bytes) = spread_over(ranges, self.page_bytes);
        addresses.into_iter().filter_map(|address| self.entry(address)).count() as f64 * each_bytes
    }

    /// The share of its anonymous memory that is in transparent huge pages.
    pub fn transparent_huge_share(&self) -> Option<f64> {
        let frames = File::open("/proc/kpageflags").ok()?;
        let ranges =
            procfs::anonymous_ranges(self.memory.tid).into_iter().map(|range| (range, 1.0));
        let (addresses, _) = spread_over(&ranges.collect::<Vec<_>>(), self.page_bytes);
        let is_huge = |entry: u64| {
            let mut flags = [0; 8];
            frames.read_exact_at(&mut flags, (entry & FRAME) * 8).ok()?;
            Some(f64::from(u64::from_ne_bytes(flags) & TRANSPARENT_HUGE != 0))
        };
        let seen: Vec<f64> =
            addresses.into_iter().filter_map(|at| is_huge(self.entry(at)?)).collect();
        (!seen.is_empty()).then(|| seen.iter().sum::<f64>() / seen.len() as f64)
    }
}

/// An address at random in each of some equal parts of the ranges, and the bytes that a part has.
fn spread_over(ranges: &[(Range<u64>, f64)], page_bytes: u64) -> (Vec<u64>, f64) {
    let bytes = |(range, weight): &(Range<u64>, f64)| (range.end - range.start) as f64 * weight;
    let total: f64 = ranges.iter().map(bytes).sum();
    let parts = (total / page_bytes as f64).ceil().min(SAMPLED_PAGES.into());
    let (mut rest, mut passed, mut addresses) = (ranges, 0.0, Vec::new());
    for part in 0..parts as u32 {
        let at = (f64::from(part) + fastrand::f64()) * total / parts;
        while let [first, others @ ..] = rest {
            if at < passed + bytes(first) {
                addresses.push(first.0.start + ((at - passed) / first.1) as u64);
                break;
            }
            (rest, passed) = (others, passed + bytes(first));
        }
    }
    (addresses, total / parts.max(1.0))
}
