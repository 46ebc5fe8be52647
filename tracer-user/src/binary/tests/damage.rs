//! Damaged files must cost only their own names. With `PROPTEST_CASES` set, this is a fuzzer.

use super::fixtures::{ARM64_GCC, LIB, Workshop, open, seeded};
use crate::binary::{
    Binary, ElfAddress, FileOffset, KernelSymbols, PerfMap, Symbolizer, debug_package,
};
use proptest::prelude::*;
use proptest::sample::Index;
use stalltrace_common::rule::{Rule, rule_at};
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

struct Seed {
    bytes: Vec<u8>,
    /// The headers and each section, so that a small table is hit as often as a large one.
    areas: Vec<Range<usize>>,
}

impl Seed {
    fn new(path: &Path) -> Seed {
        let (binary, bytes) = (open(path), std::fs::read(path).unwrap());
        let sections = binary
            .elf
            .sections()
            .iter()
            .map(|s| s.offset as usize..(s.offset + s.size_bytes) as usize);
        let headers = [
            0..64,
            64..800,
            binary.elf.header().e_shoff.get(object::LittleEndian) as usize..bytes.len(),
        ];
        let areas = sections.chain(headers.clone()).chain(headers);
        Seed {
            areas: areas.filter(|area| !area.is_empty() && area.end <= bytes.len()).collect(),
            bytes,
        }
    }

    fn damaged(&self, changes: &[Change]) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for (area, place, value, width) in changes {
            let area = area.get(&self.areas);
            // Tables keep what matters most at their start.
            let reach = if value % 3 == 0 { area.len().min(96) } else { area.len() };
            let at = (area.start + place.index(reach)) / width * width;
            bytes[at..]
                .iter_mut()
                .zip(&value.to_le_bytes()[..*width])
                .for_each(|(byte, new)| *byte = *new);
        }
        bytes
    }
}

type Change = (Index, Index, u64, usize);

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let edges = prop::sample::select(
        &[0, 1, 0x7f, 0x80, u64::MAX, u64::MAX - 7, 1 << 31, 1 << 55, 1 << 63][..],
    );
    let value = prop_oneof![any::<u64>(), 0..0x6000u64, edges];
    let change =
        (any::<Index>(), any::<Index>(), value, prop::sample::select(&[1, 1, 2, 4, 8][..]));
    prop::collection::vec(change, 1..24)
}

static SMALL: LazyLock<Vec<Seed>> = LazyLock::new(|| {
    let builds = [
        ("gcc -O2 -g", "frames.c"),
        ("g++ -O2 -g -gz -fno-asynchronous-unwind-tables -fno-exceptions -no-pie", "names.cpp"),
        (
            &format!("{ARM64_GCC} -O2 -g -fno-asynchronous-unwind-tables -fno-unwind-tables"),
            "frames.c",
        ),
        ("gcc -shared", "shapes.s"),
        ("musl-gcc -O2 -static", "allocates.c"),
    ];
    builds
        .iter()
        .map(|(command, source)| Seed::new(&Workshop::new().build(command, source)))
        .collect()
});

static LARGE: LazyLock<Vec<Seed>> = LazyLock::new(|| {
    let go = Seed::new(&Workshop::new().build_go("amd64", &["-ldflags=-s -w"]));
    let stripped =
        Seed::new(&Workshop::new().build(&format!("{ARM64_GCC} -O2 -static -s"), "allocates.c"));
    vec![go, stripped, Seed::new(Path::new(&format!("{LIB}/libc.so.6")))]
});

/// Asks for everything, and checks what must hold of any answer.
fn use_fully(binary: &Binary) {
    let rows = binary.unwind_rows();
    assert!(rows.is_sorted_by(|a, b| a.address < b.address));
    assert!(rows.last().is_none_or(|row| row.rule() == Rule::GAP));
    let mut addresses: Vec<_> = rows
        .iter()
        .step_by(rows.len() / 40 + 1)
        .map(|row| ElfAddress(row.address.into()))
        .collect();
    addresses.extend([0, u64::MAX].map(ElfAddress));
    for address in &addresses {
        assert!(binary.function_at(*address).is_none_or(|function| function.start <= *address));
        let _ = (binary.data_symbol_at(*address), binary.address_of_mapping(FileOffset(address.0)));
    }
    let _ = (binary.fingerprint(), binary.interpreter(), binary.needed(), binary.run_paths());
    let _ = (binary.system_calls(), crate::programs::recognise(binary), debug_package(binary));
    for entry in binary.allocator().iter().flat_map(|allocator| &allocator.entries) {
        let mut sites = binary.exits(entry).into_iter().flatten().chain([entry.site.clone()]);
        assert!(sites.all(|site| binary.elf.offset_of(site.address.0) == Some(site.offset.0)));
    }
    binary.functions().take(40).for_each(|(start, _)| drop(binary.call_probes(start)));
    if binary.glibc().is_none() {
        let frames = Symbolizer::new(&[]).frames(binary, &[], &addresses);
        assert!(frames.len() == addresses.len() && frames.iter().all(|frames| !frames.is_empty()));
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_damaged_small_file_breaks_nothing(seed: Index, changes in changes()) {
        Binary::from_bytes(seed.get(&SMALL).damaged(&changes), "damaged").iter().for_each(use_fully);
    }

    #[test]
    fn a_perf_map_names_an_address_by_its_last_line(
        lines in prop::collection::vec((0..40u64, 0..12u64, any::<Vec<u8>>()), 0..12),
    ) {
        let mut text = Vec::new();
        for (number, (start, size_bytes, noise)) in lines.iter().enumerate() {
            text.extend(format!("{start:x} {size_bytes:x} f{number}\n!").bytes());
            text.extend(noise.iter().filter(|byte| **byte != b'\n').chain(b"\n"));
        }
        let map = PerfMap::parse(&text);
        for address in 0..60 {
            let last = lines.iter().rposition(|(start, size_bytes, _)| (*start..start + size_bytes).contains(&address));
            prop_assert_eq!(map.name_at(address).map(String::from), last.map(|number| format!("f{number}")));
        }
    }

    #[test]
    fn any_text_is_a_symbol_list(text in "([0-9a-fx]{0,17}[ \t]{1,2}[0-9a-fT]{0,17} [.@a-z0-9é]{0,9}\n?){0,9}", address: u64) {
        let (map, kernel) = (PerfMap::parse(text.as_bytes()), KernelSymbols::parse(&text));
        for name in [map.name_at(address), kernel.name_at(address)].into_iter().flatten() {
            prop_assert!(text.contains(name));
        }
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn a_damaged_large_file_breaks_nothing(seed: Index, changes in changes()) {
        Binary::from_bytes(seed.get(&LARGE).damaged(&changes), "damaged").iter().for_each(use_fully);
    }
}

#[test]
fn a_file_that_shrinks_while_it_is_in_use_breaks_nothing() {
    let workshop = Workshop::new();
    let path = workshop.path("shrinking");
    for size_bytes in (0..SMALL[0].bytes.len()).step_by(1500) {
        std::fs::write(&path, &SMALL[0].bytes).unwrap();
        let (unread, read) = (open(&path), open(&path));
        let call = super::fixtures::inlined_call(&read);
        let mut symbolizer = Symbolizer::new(&[]);
        symbolizer.frames(&read, &[], &[ElfAddress(0)]);
        std::fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_len(size_bytes as u64)
            .unwrap();
        use_fully(&unread);
        assert_eq!(symbolizer.frames(&read, &[], &[call])[0].len(), 2);
    }
}

#[test]
fn a_damaged_unwind_table_keeps_the_entries_before_the_damage() {
    let path = format!("{LIB}/libc.so.6");
    let (whole, mut bytes) = (open(&path), std::fs::read(&path).unwrap());
    let table = whole.elf.section(".eh_frame").unwrap();
    bytes[(table.offset + table.size_bytes * 9 / 10) as usize..][..512].fill(0xff);
    let damaged = Binary::from_bytes(bytes, &path).unwrap();
    let rows = whole.unwind_rows();
    let kept =
        rows.iter().filter(|row| rule_at(damaged.unwind_rows(), row.address.into()) == row.rule());
    assert!((rows.len() * 8 / 10..rows.len()).contains(&kept.count()));
}

#[test]
fn dwarf_that_nests_without_end_costs_only_its_lines() {
    let workshop = Workshop::new();
    let lines = |depth| {
        let binary =
            open(workshop.build(&format!("gcc -shared -Wa,--defsym,DEPTH={depth}"), "nested.s"));
        let frames =
            Symbolizer::new(&[]).frames(&binary, &[], &[binary.symbol_address("nested").unwrap()]);
        (frames[0][0].name.clone(), frames[0][0].line)
    };
    assert_eq!(lines(10), ("nested".into(), Some(7)));
    assert_eq!(lines(1_000_000), ("nested".into(), None));
}
