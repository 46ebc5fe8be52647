//! The kernel's functions, from `/proc/kallsyms`.

use super::without_suffixes;
use std::ops::Range;

/// The list has no sizes. No function is this long, so an address that far on is not in it.
const MAX_FUNCTION_BYTES: u64 = 1 << 18;

#[derive(Default)]
pub struct KernelSymbols {
    names: String,
    /// Sorted. An empty name marks where the function before it has ended.
    starts: Vec<(u64, Range<u32>)>,
}

impl KernelSymbols {
    pub fn parse(kallsyms: &str) -> Self {
        let mut symbols = KernelSymbols::default();
        for (address, name) in kallsyms.lines().filter_map(parse_line) {
            let start = symbols.names.len() as u32;
            symbols.names.push_str(name);
            symbols.starts.push((address, start..symbols.names.len() as u32));
        }
        // Among aliases the last one wins: a function rather than the marker of a section.
        let names = &symbols.names;
        let is_marker = |name: &Range<u32>| {
            let name = &names[name.start as usize..name.end as usize];
            name.is_empty() || name.ends_with("text") || name.ends_with("_text_start")
        };
        symbols
            .starts
            .sort_by(|a, b| a.0.cmp(&b.0).then_with(|| is_marker(&b.1).cmp(&is_marker(&a.1))));
        symbols
    }

    pub fn name_at(&self, address: u64) -> Option<&str> {
        let after = self.starts.partition_point(|(start, _)| *start <= address);
        let (start, name) = self.starts[..after].last()?;
        let is_inside = address - start < MAX_FUNCTION_BYTES && !name.is_empty();
        is_inside.then(|| &self.names[name.start as usize..name.end as usize])
    }
}

fn parse_line(line: &str) -> Option<(u64, &str)> {
    let mut fields = line.split_ascii_whitespace();
    // Without privilege every address reads as 0.
    let address = u64::from_str_radix(fields.next()?, 16).ok().filter(|address| *address != 0)?;
    let (kind, name) = (fields.next()?, fields.next()?);
    let is_function =
        matches!(kind, "t" | "T" | "w" | "W") && !matches!(name, "_etext" | "_einittext");
    Some((address, if is_function { without_suffixes(name) } else { "" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_gets_the_function_that_holds_it() {
        let symbols = KernelSymbols::parse(
            "ffffffffc0001000 t ext4_sync.isra.0.cold\t[ext4]\n\
             ffffffff81000000 T __schedule\n\
             ffffffff81000000 T __sched_text_start\n\
             ffffffff81000400 T _etext\n\
             nonsense\n",
        );
        assert_eq!(symbols.name_at(0xffff_ffff_8100_03ff), Some("__schedule"));
        assert_eq!(symbols.name_at(0xffff_ffff_8100_0400), None);
        assert_eq!(symbols.name_at(0xffff_ffff_c000_1010), Some("ext4_sync"));
        assert_eq!(symbols.name_at(0xffff_ffff_d000_0000), None);
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert_eq!(KernelSymbols::parse("0000000000000000 T schedule\n").name_at(16), None);
    }
}
