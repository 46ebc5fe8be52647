//! Where probes go, against objdump's reading of the same code.

use super::fixtures::{Debian, LIB, Workshop, open, run, start_of};
use crate::binary::unwind::entry_rule;
use crate::binary::{Binary, Consolidate, ElfAddress, EntryPoint, ProbeSite, Role};
use stalltrace_common::rule::{RuleKind, rule_at};
use stalltrace_common::unwind::Arch;
use std::collections::BTreeSet;
use std::process::Command;

/// The mnemonic at a site, when objdump decodes from the start of its function.
fn mnemonic(binary: &Binary, site: &ProbeSite) -> String {
    let start = binary.function_at(site.address).unwrap().start.0;
    let tool = if binary.arch() == Arch::Arm64 { "aarch64-linux-gnu-objdump" } else { "objdump" };
    let range =
        [format!("--start-address={start}"), format!("--stop-address={}", site.address.0 + 16)];
    let listing =
        run(Command::new(tool).args(["-d", "--no-show-raw-insn", binary.path()]).args(range));
    let label = format!("{:x}:", site.address.0);
    let line = listing.lines().find_map(|line| line.trim().strip_prefix(&label));
    let line =
        line.unwrap_or_else(|| panic!("{site:?} is inside an instruction of {}", binary.path()));
    line.split_whitespace().next().unwrap().into()
}

fn assert_sound(binary: &Binary, site: &ProbeSite) {
    let emulated: &[&str] = match binary.arch() {
        Arch::X86_64 => &["push", "j", "call", "nop"],
        Arch::Arm64 => &["adr", "b", "cb", "tb", "ret", "ldr"],
    };
    let found = mnemonic(binary, site);
    assert!(!site.emulated || emulated.iter().any(|prefix| found.starts_with(prefix)), "{found}");
    assert!(found != "syscall" && found != "svc");
    assert_eq!(binary.elf.read(site.offset.0, 4), binary.elf.read_at(site.address.0, 4));
    let rule = rule_at(binary.unwind_rows(), site.address.0);
    assert!(rule.is(RuleKind::Sp) || rule.is(RuleKind::Fp), "{site:?} in {}", binary.path());
}

#[test]
fn large_requests_have_gates_that_small_ones_do_not_pass() {
    let libraries = [open(format!("{LIB}/libjemalloc.so.2"))];
    let glibcs = Debian::all().into_iter().map(|debian| debian.glibc());
    let least_bytes = |binary: Binary| {
        let gates = binary.allocator().unwrap().size_gates(&binary);
        for site in gates.iter().flatten().flat_map(|gate| &gate.sites) {
            assert_sound(&binary, site);
            assert!(site.emulated);
        }
        gates.each_ref().map(|gate| gate.as_ref().map_or(0, |gate| gate.least_bytes))
    };
    let found: Vec<_> =
        glibcs.filter(|own| own.arch() == Arch::X86_64).chain(libraries).map(least_bytes).collect();
    assert_eq!(found, [[11_648, 46_592], [11_648, 46_592], [11_648, 186_368], [5824, 23_296]]);
}

fn entry<'a>(binary: &'a Binary, name: &str) -> &'a EntryPoint {
    let found = binary.allocator().unwrap().entries.iter().find(|entry| entry.name == name);
    found.unwrap_or_else(|| panic!("{name} has no probe in {}", binary.path()))
}

fn assert_allocator(binary: &Binary, name: &str, dedicated: bool) {
    let allocator = binary.allocator().unwrap();
    assert!(allocator.name.starts_with(name) && allocator.dedicated == dedicated, "{allocator:?}");
    assert_eq!(allocator.unprobed, [""; 0], "{}", binary.path());
    let offsets: BTreeSet<_> = allocator.entries.iter().map(|entry| entry.site.offset).collect();
    assert_eq!(offsets.len(), allocator.entries.len());
    for (name, role) in [
        ("malloc", Role::Malloc),
        ("calloc", Role::Calloc),
        ("realloc", Role::Realloc),
        ("free", Role::Free),
    ] {
        let entry = entry(binary, name);
        assert_eq!(entry.role, role);
        [&entry.site]
            .into_iter()
            .chain(&entry.trap_timer)
            .for_each(|site| assert_sound(binary, site));
    }
    for entry in
        allocator.entries.iter().filter(|entry| !matches!(entry.role, Role::Free | Role::Delete))
    {
        assert!(binary.exits(entry).is_some(), "{} in {}", entry.name, binary.path());
    }
    for exit in binary.exits(entry(binary, "calloc")).unwrap() {
        assert_eq!(mnemonic(binary, &exit) != "ret", exit.result_in_first_argument);
    }
}

#[test]
fn each_c_library_has_sound_probes() {
    for debian in Debian::all() {
        let (glibc, musl) = (debian.glibc(), debian.musl());
        assert_allocator(&glibc, "glibc", false);
        assert_allocator(&musl, "musl", false);
        let names = |binary: &Binary| {
            binary.system_calls().iter().map(|call| call.name).collect::<Vec<_>>()
        };
        assert_eq!(names(&glibc), ["brk", "mmap", "munmap", "madvise"]);
        assert_eq!(names(&musl), ["mmap", "munmap", "madvise"], "{}", musl.path());
        let allocator = glibc.allocator().unwrap();
        let Consolidate::Found { function, .. } = &allocator.consolidate else {
            panic!("{allocator:?}")
        };
        for timed in glibc.system_calls().iter().chain([function, allocator.trim.as_ref().unwrap()])
        {
            [&timed.entry]
                .into_iter()
                .chain(&timed.exits)
                .for_each(|site| assert_sound(&glibc, site));
        }
        assert!(entry(&glibc, "malloc").site.emulated && entry(&glibc, "free").site.emulated);
    }
}

#[test]
fn replacement_allocators_are_probed_with_their_operators() {
    for (name, library) in [
        ("jemalloc", "libjemalloc.so.2"),
        ("tcmalloc", "libtcmalloc.so.4"),
        ("mimalloc", "libmimalloc.so.2"),
    ] {
        let binary = open(format!("{LIB}/{library}"));
        assert_allocator(&binary, name, true);
        assert_eq!(entry(&binary, "operator new").role, Role::New);
        assert!(matches!(binary.allocator().unwrap().consolidate, Consolidate::NotApplicable(_)));
    }
    assert!(open(format!("{LIB}/libstdc++.so.6")).allocator().is_none());
    assert!(open("/lib64/ld-linux-x86-64.so.2").allocator().is_none());
}

#[test]
fn allocators_are_found_inside_programs() {
    let workshop = Workshop::new();
    assert_allocator(&open(workshop.build("musl-gcc -O2 -static", "allocates.c")), "musl", false);
    let program = workshop.build("gcc -O2 -l:libjemalloc_pic.a -lm", "allocates.c");
    assert_allocator(&open(&program), "jemalloc", false);
    let names = ["malloc", "mallocx", "sdallocx", "mallctl"];
    let renames = names.map(|name| format!("--redefine-sym={name}=_rjem_{name}")).join(" ");
    let archive = workshop.copy_archive(&format!("{LIB}/libjemalloc_pic.a"), &renames);
    let prefixed =
        open(workshop.build(&format!("gcc -O2 {} -lm", archive.display()), "allocates.c"));
    let roles =
        ["_rjem_malloc", "_rjem_mallocx", "_rjem_sdallocx"].map(|name| entry(&prefixed, name).role);
    assert_eq!(roles, [Role::Malloc, Role::New, Role::Delete]);
}

#[test]
fn the_free_inside_mimallocs_realloc_is_an_inner_call() {
    let binary = open(format!("{LIB}/libmimalloc.so.2"));
    let inner = &binary.allocator().unwrap().inner_code;
    let callers = binary.callers_of(entry(&binary, "free").start.0);
    let is_inner = |start| inner.iter().any(|range| range.contains(&ElfAddress(start)));
    let realloc_exit = binary.exits(entry(&binary, "realloc")).unwrap()[0].address;
    let worker = callers.iter().find(|body| body.contains(realloc_exit.0)).unwrap();
    assert!(worker.start != entry(&binary, "realloc").start.0 && is_inner(worker.start));
    assert!(!is_inner(start_of(&binary, "mi_heap_realpath").0));
}

#[test]
fn doubtful_code_gets_the_entry_or_no_probe() {
    let workshop = Workshop::new();
    let binary = open(workshop.build("gcc -shared", "shapes.s"));
    let place = |name| {
        (
            entry(&binary, name).site.address.0 - entry(&binary, name).start.0,
            entry(&binary, name).site.emulated,
        )
    };
    assert_eq!(["malloc", "calloc", "realloc"].map(place), [(0, false), (0, false), (7, true)]);
    let allocator = binary.allocator().unwrap();
    assert_eq!((allocator.entries.len(), &allocator.unprobed[..]), (3, &["free".to_owned()][..]));
    assert_eq!(binary.exits(entry(&binary, "calloc")), None);
    let realloc = entry(&binary, "realloc");
    let from_start = |addresses: Vec<ElfAddress>| {
        addresses.iter().map(|a| a.0 - realloc.start.0).collect::<Vec<_>>()
    };
    assert_eq!(
        from_start(binary.exits(realloc).unwrap().iter().map(|exit| exit.address).collect()),
        [9, 14]
    );
    assert_eq!(from_start(realloc.site.resumes_at.clone()), [9, 12]);
    assert_eq!(binary.call_probes(start_of(&binary, "spins")), None);
}

#[test]
fn a_cold_part_returns_for_its_function_and_a_tail_call_leaves_it() {
    let workshop = Workshop::new();
    let library = workshop.build("gcc -shared", "shapes.s");
    let cold = open(&library).symbol_address("split.cold").unwrap();
    for binary in [open(&library), open(workshop.strip(&library))] {
        let probes = binary.call_probes(start_of(&binary, "split")).unwrap();
        assert_eq!(
            probes.returns.iter().map(|site| site.address.0).collect::<Vec<_>>(),
            [cold.0 + 1]
        );
        assert_eq!(
            probes.tail_jumps.iter().map(|site| mnemonic(&binary, site)).collect::<Vec<_>>(),
            ["jmp"]
        );
    }
}

#[test]
fn a_go_function_is_entered_after_its_stack_check() {
    for arch in ["amd64", "arm64"] {
        let workshop = Workshop::new();
        let binary = open(workshop.build_go(arch, &["-ldflags=-s -w"]));
        assert!(binary.allocator().is_none());
        let start = start_of(&binary, "main.outer");
        let probes = binary.call_probes(start).unwrap();
        let body = binary.body(start.0).unwrap();
        let check = body.instructions.iter().find(|i| i.jump_target().is_some()).unwrap();
        assert!(probes.entry.address.0 > check.address && probes.tail_jumps.is_empty());
        let [exit] = &probes.returns[..] else { panic!("{probes:?}") };
        assert_eq!(rule_at(binary.unwind_rows(), exit.address.0), entry_rule(binary.arch()));
    }
}
