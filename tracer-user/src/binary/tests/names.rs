//! Names from symbol tables and from DWARF.

use super::fixtures::{Debian, LIB, Workshop, name_at, open, run, source, start_of};
use crate::binary::{Binary, ElfAddress, Symbolizer};
use std::collections::BTreeSet;
use std::process::Command;

/// Each distinct list of frames in a function, as `outer;inlined`.
fn chains(binary: &Binary, function: &str) -> BTreeSet<String> {
    let body = binary.body(start_of(binary, function).0).unwrap();
    let addresses: Vec<_> = body.instructions.iter().map(|i| ElfAddress(i.address)).collect();
    let all = Symbolizer::new(&[]).frames(binary, &[], &addresses);
    all.iter()
        .map(|frames| frames.iter().map(|f| f.name.as_str()).collect::<Vec<_>>().join(";"))
        .collect()
}

#[test]
fn aliases_give_way_to_the_public_name() {
    for debian in Debian::all() {
        let libc = debian.glibc();
        let debug_file = debian.debug_file(&libc);
        for name in
            ["malloc", "free", "calloc", "realloc", "pthread_mutex_lock", "mmap", "nanosleep"]
        {
            let address = libc.symbol_address(name).unwrap().0 + 4;
            assert_eq!([name_at(&libc, address), name_at(&debug_file, address)], [Some(name); 2]);
        }
    }
    let in_free = chains(&open(format!("{LIB}/libc.so.6")), "free");
    assert!(in_free.contains("free;arena_for_chunk"), "{in_free:?}");
}

#[test]
fn a_stripped_function_never_takes_its_neighbours_name() {
    let workshop = Workshop::new();
    let library = workshop.build("gcc -shared", "shapes.s");
    let (whole, stripped) = (open(&library), open(workshop.strip(&library)));
    let cold = whole.symbol_address("split.cold").unwrap();
    assert_eq!(name_at(&whole, cold.0 + 1), Some("split"));
    assert_eq!(name_at(&stripped, cold.0 - 1), Some("split"));
    let frames = Symbolizer::new(&[]).frames(&stripped, &[], &[ElfAddress(cold.0 + 1)]);
    assert_eq!(
        (&frames[0][0].name, frames[0][0].named),
        (&format!("stripped+{:#x}", cold.0), false)
    );
}

#[test]
fn a_symbol_without_a_size_names_only_its_own_code() {
    let workshop = Workshop::new();
    let program = workshop.build("gcc -O2 -g", "frames.c");
    let compare = start_of(&open(&program), "compare");
    let binary = open(workshop.copy(&program, "--strip-all --keep-symbol=frame_dummy", "labelled"));
    let label = binary.symbols().named("frame_dummy").unwrap();
    assert!(label.size_bytes == 0 && label.address < compare.0);
    assert_eq!(name_at(&binary, label.address + 1), Some("frame_dummy"));
    assert!(!Symbolizer::new(&[]).frames(&binary, &[], &[compare])[0][0].named);
}

#[test]
fn variables_are_named_with_their_offset() {
    let workshop = Workshop::new();
    let binary = open(workshop.build("gcc -O2", "frames.c"));
    let name = |symbol, offset| {
        binary.data_symbol_at(ElfAddress(binary.symbol_address(symbol).unwrap().0 + offset))
    };
    assert_eq!(name("cache_lock", 0), Some(("cache_lock", 0)));
    assert_eq!(name("pool", 0x40), Some(("pool", 0x40)));
    assert_eq!(name("pool", 0x1000), None);
}

#[test]
fn symbols_are_read_from_gnu_debugdata() {
    let workshop = Workshop::new();
    let program = workshop.build("gcc -O2", "frames.c");
    let symbols = workshop.copy(&program, "--only-keep-debug", "symbols");
    run(Command::new("xz").arg(&symbols));
    let flags = format!("--strip-all --add-section .gnu_debugdata={}.xz", symbols.display());
    let packed = open(workshop.copy(&program, &flags, "packed"));
    assert_eq!(name_at(&packed, start_of(&open(&program), "with_alloca").0), Some("with_alloca"));
}

#[test]
fn an_inlined_frame_has_its_own_line_and_its_caller_that_of_the_call() {
    let text = std::fs::read_to_string(source("frames.c")).unwrap();
    let line_of =
        |mark| Some(text.lines().position(|line| line.contains(mark)).unwrap() as u32 + 1);
    for flags in ["-g", "-gdwarf-4 -gz=zlib", "-g -Wl,--compress-debug-sections=zstd"] {
        let workshop = Workshop::new();
        let binary = open(workshop.build(&format!("gcc -O2 {flags}"), "frames.c"));
        let frames =
            &Symbolizer::new(&[]).frames(&binary, &[], &[super::fixtures::inlined_call(&binary)])
                [0];
        let found: Vec<_> = frames.iter().map(|f| (f.name.as_str(), f.line, f.inlined)).collect();
        assert_eq!(
            found,
            [
                ("with_alloca", line_of("the outer call"), false),
                ("inlined_sort", line_of("the inlined call"), true)
            ]
        );
        assert!(frames.iter().all(|frame| frame.file.as_deref() == source("frames.c").to_str()));
    }
}

#[test]
fn cpp_names_are_qualified_and_have_no_parameters() {
    let workshop = Workshop::new();
    let binary = open(workshop.build("g++ -O2 -g", "names.cpp"));
    let names: Vec<_> = binary.functions().map(|(_, name)| name).collect();
    assert!(
        names.contains(&"load") && names.iter().all(|name| !name.contains("char")),
        "{names:?}"
    );
    let insert = names.iter().find(|name| name.starts_with("db::insert<")).unwrap();
    assert!(chains(&binary, insert).contains(&format!("{insert};db::Table::grow")));
}

#[test]
fn both_rust_manglings_lose_their_hashes() {
    for (flag, method) in
        [("", "names::Cache::grow"), ("-Csymbol-mangling-version=v0", "<names::Cache>::grow")]
    {
        let workshop = Workshop::new();
        let binary = open(workshop.build(&format!("rustc -O -g {flag}"), "names.rs"));
        let found = chains(&binary, "names::insert");
        assert!(
            found.iter().any(|chain| chain.starts_with(&format!("names::insert;{method};"))),
            "{found:?}"
        );
    }
}
