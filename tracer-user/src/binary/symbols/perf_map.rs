//! The names that a JIT compiler writes to `/tmp/perf-PID.map`.

use std::collections::BTreeMap;
use std::sync::Arc;

const MAX_NAME_BYTES: usize = 1024;
const MAX_LINES: usize = 2_000_000;

#[derive(Default)]
pub struct PerfMap {
    /// From start to end and name, without overlap.
    ranges: BTreeMap<u64, (u64, Arc<str>)>,
}

impl PerfMap {
    /// Skips what it cannot read. Code space is reused, so a later line wins over an earlier.
    pub fn parse(bytes: &[u8]) -> Self {
        let mut map = PerfMap::default();
        let lines = bytes.split(|byte| *byte == b'\n').take(MAX_LINES);
        for (start, end, name) in lines.filter_map(parse_line) {
            map.insert(start, end, name);
        }
        map
    }

    pub fn name_at(&self, address: u64) -> Option<&str> {
        let (_, (end, name)) = self.ranges.range(..=address).next_back()?;
        (address < *end).then_some(name)
    }

    fn insert(&mut self, start: u64, end: u64, name: Arc<str>) {
        self.split_at(start);
        self.split_at(end);
        self.ranges.extract_if(start..end, |_, _| true).for_each(drop);
        self.ranges.insert(start, (end, name));
    }

    fn split_at(&mut self, address: u64) {
        if let Some((_, (end, name))) = self.ranges.range_mut(..address).next_back()
            && *end > address
        {
            let rest = (std::mem::replace(end, address), name.clone());
            self.ranges.insert(address, rest);
        }
    }
}

fn parse_line(line: &[u8]) -> Option<(u64, u64, Arc<str>)> {
    let line = String::from_utf8_lossy(&line[..line.len().min(MAX_NAME_BYTES)]);
    let hex = |field: &str| u64::from_str_radix(field.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim().split_once(' ')?;
    let (size, name) = rest.trim_start().split_once(' ')?;
    let (start, size_bytes) = (hex(start)?, hex(size).filter(|size| *size > 0)?);
    Some((start, start.checked_add(size_bytes)?, name.trim_start().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_line_replaces_only_what_it_covers() {
        let map = PerfMap::parse(
            b"100 100 old\nbroken\n0x140 0x10 JS:*new a.js:1\r\nffffffffffffffff 9 x",
        );
        let names = [0xff, 0x13f, 0x140, 0x150, 0x200].map(|address| map.name_at(address));
        assert_eq!(names, [None, Some("old"), Some("JS:*new a.js:1"), Some("old"), None]);
    }
}
