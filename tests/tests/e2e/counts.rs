//! With `--exact`, every allocation is counted once, in every language and under every allocator.

use stalltrace_tests::expect::{self, Site};
use stalltrace_tests::*;
use std::collections::HashSet;
use std::thread;

const MALLOCX: &str = "-DMALLOCX -ljemalloc";
const CPP_SITES: [Site; 5] = [
    ("worker;shop::Cart::by_new", 1, 72),
    ("worker;shop::Cart::by_array", 1, 333),
    ("worker;shop::Cart::by_aligned", 1, 128),
    ("worker;shop::Cart::by_nothrow", 1, 72),
    ("worker;shop::Cart::by_vector", 1, 100),
];
const RUST_SITES: [Site; 4] = [
    ("counts::worker;counts::by_box", 1, 72),
    ("counts::worker;counts::by_zeroed", 1, 300),
    ("counts::worker;counts::by_growth", 2, 5050),
    ("counts::worker;counts::by_aligned", 1, 512),
];

fn record(mut target: Target, allocator: &str) -> (Recording, Truth) {
    let (recording, truth) = trace(&mut target, &["--exact"]);
    target.exit();
    let found = recording.json().processes.remove(0).allocator.unwrap_or_default();
    assert!(found.starts_with(allocator), "the allocator is {allocator}, not {found:?}");
    assert_eq!(recording.folded("alloc-calls").incomplete().to_string(), "");
    (recording, truth)
}

fn c_under(fixture: Fixture, allocator: &str) -> (Recording, Truth) {
    let (recording, truth) = record(Target::start(&fixture.build(), &[]), allocator);
    expect::c_counts(&recording, &truth);
    (recording, truth)
}

fn cpp_under(flags: &str, allocator: &str) {
    let program = Fixture::new("objects.cpp").flags(flags).build();
    let (recording, truth) = record(Target::start(&program, &["counts"]), allocator);
    expect::sites(&recording, &CPP_SITES, truth["rounds"]);
    recording.folded("free-calls").assert_exactly("worker", 5 * truth["rounds"]);
}

fn rust_under(flags: &str, allocator: &str) {
    let (recording, truth) = record(Target::start(&Fixture::rust("counts", flags), &[]), allocator);
    expect::sites(&recording, &RUST_SITES, truth["rounds"]);
    recording.folded("free-calls").assert_exactly("counts::by_box", truth["rounds"]);
}

fn counts_c() -> Fixture {
    Fixture::new("counts.c")
}

#[test]
fn c_with_threads_from_before_and_after_the_attach() {
    let (recording, truth) = c_under(counts_c(), "glibc 2.");
    recording.folded("alloc-calls").assert_exactly("by_malloc;malloc", truth["rounds"] + 1);
    recording.folded("free-calls").assert_exactly("by_realloc;free", truth["rounds"]);
    assert_eq!(recording.json().overhead.budget, None);
}

#[test]
fn c_linked_statically() {
    c_under(counts_c().flags("-static"), "glibc");
}

fn assert_mallocx_counts(recording: &Recording, truth: &Truth) {
    expect::sites(recording, &[("worker;by_mallocx", 3, 4200)], truth["rounds"]);
    recording.folded("free-calls").assert_exactly("by_mallocx;*dallocx", 2 * truth["rounds"]);
}

#[test]
fn c_under_jemalloc_with_mallocx() {
    let (recording, truth) = c_under(counts_c().flags(MALLOCX), "jemalloc");
    assert_mallocx_counts(&recording, &truth);
}

/// A tracer that starts removes every definition that is not in use, and so one that is half written.
#[test]
fn no_function_is_left_out_when_its_probes_are_swept_while_they_are_defined() {
    let mut target = Target::start(&counts_c().flags(MALLOCX).build(), &[]);
    lab::mount_tracefs();
    let args = ["-p", &target.pid().to_string(), "--exact"];
    let mut tracer = Tracer::spawn(stalltrace(), &args, scratch());
    let group = format!(":stalltrace_{}_", tracer.process.pid());
    thread::scope(|scope| {
        let starting = scope.spawn(|| tracer.await_probes());
        let mut seen = HashSet::new();
        while !starting.is_finished() {
            let all = lab::probe_definitions();
            let mut probes: Vec<_> = all.iter().filter_map(|line| line.split_once(' ')).collect();
            probes.retain(|(event, _)| event.contains(&group));
            probes.dedup_by_key(|(event, _)| *event);
            // A second attempt begins at the same place, and is spared.
            for (event, first_place) in probes {
                if seen.insert(first_place.to_owned()) {
                    lab::sweep_definition(event.trim_start_matches("p:"));
                }
            }
        }
    });
    let truth = target.work();
    let recording = tracer.stop();
    expect::c_counts(&recording, &truth);
    assert_mallocx_counts(&recording, &truth);
}

#[test]
fn c_under_static_jemalloc() {
    c_under(counts_c().flags("-l:libjemalloc_pic.a -lm"), "jemalloc");
}

#[test]
fn c_under_tcmalloc() {
    c_under(counts_c().flags("-ltcmalloc_minimal"), "tcmalloc");
}

#[test]
fn c_under_mimalloc() {
    c_under(counts_c().flags("-lmimalloc"), "mimalloc");
}

/// musl has next to no unwind tables, so only the counts are certain, not the roots.
#[test]
fn c_under_musl() {
    let mut target = Target::start(&counts_c().compiler("musl-gcc").build(), &[]);
    let (recording, truth) = trace(&mut target, &["--exact"]);
    assert_mentions(recording.json().processes[0].allocator.as_ref().unwrap(), &["musl"]);
    let (calls, bytes) = (recording.folded("alloc-calls"), recording.folded("alloc-bytes"));
    assert_eq!(calls.total(), 8 * truth["rounds"] + 1, "{calls}");
    assert_eq!(bytes.total(), 6479 * truth["rounds"] + 100, "{bytes}");
    for site in ["worker;by_malloc", "worker;by_calloc", "worker;by_posix_memalign"] {
        assert_eq!(calls.under(site).total(), truth["rounds"], "{site} in:\n{calls}");
    }
}

#[test]
fn cpp() {
    cpp_under("", "glibc");
}

#[test]
fn cpp_under_jemalloc() {
    cpp_under("-ljemalloc", "jemalloc");
}

#[test]
fn cpp_under_tcmalloc() {
    cpp_under("-ltcmalloc_minimal", "tcmalloc");
}

#[test]
fn cpp_under_mimalloc() {
    cpp_under("-lmimalloc", "mimalloc");
}

#[test]
fn rust() {
    rust_under("", "glibc");
}

#[test]
fn rust_with_v0_mangling() {
    rust_under("-- -Csymbol-mangling-version=v0", "glibc");
}

#[test]
fn rust_under_prefixed_jemalloc() {
    rust_under("--features jemalloc", "jemalloc");
}

#[test]
fn each_site_has_a_histogram_of_sizes() {
    let (recording, truth) = trace(&mut Target::fixture("counts.c", &[]), &["--exact"]);
    let report = recording.json();
    let sizes = &report.views["alloc-calls"].site("by_realloc").sizes;
    let sizes: Vec<_> = sizes.iter().map(|size| (size.max_bytes, size.calls)).collect();
    assert_eq!(sizes, [(64, truth["rounds"]), (8192, truth["rounds"])]);
}

#[test]
fn live_bytes_survive_every_way_to_fail_or_move() {
    let mut target = Target::fixture("lifetimes.c", &[]);
    let (recording, truth) = trace(&mut target, &["--exact", "--lifetimes"]);
    let live = recording.folded("live-bytes");
    for (site, bytes) in [
        ("leaks", 1000),
        ("nested", 0),
        ("malloc_fails", 0),
        ("realloc_fails", 300),
        ("realloc_moves", 200_000),
        ("realloc_shrinks", 500),
        ("realloc_to_zero", 0),
        ("posix_memalign_leaks", 640),
        ("handed_over", 0),
        ("frees_older_block", 0),
    ] {
        live.assert_exactly(site, bytes * truth["rounds"]);
    }
}

#[test]
fn a_temporary_is_freed_before_its_thread_allocates_again() {
    let mut target = Target::fixture("lifetimes.c", &[]);
    let (recording, truth) = trace(&mut target, &["--exact", "--lifetimes"]);
    let temporary = recording.folded("temporary");
    temporary.assert_exactly("nested;temporary", truth["rounds"]);
    for site in ["outer_block", "leaks", "handed_over", "malloc_fails"] {
        temporary.assert_exactly(site, 0);
    }
}

#[test]
fn totals_stay_right_past_the_limit_of_stacks() {
    const STACKS: u64 = 300_000;
    let mut target = Target::fixture("stacks.c", &["many", &STACKS.to_string()]);
    let (recording, _) = trace(&mut target, EVERY_ALLOCATION);
    let (report, calls) = (recording.json(), recording.folded("alloc-calls"));
    let view = &report.views["alloc-calls"];
    assert_eq!((view.total, calls.total()), (STACKS, STACKS));
    assert_eq!(report.views["alloc-bytes"].total, 16 * STACKS);
    assert!((1..=STACKS - 100_000).contains(&view.lost), "{} lost", view.lost);
    assert_eq!(calls.incomplete().total(), view.lost);
    assert!(calls.0.iter().all(|stack| stack.weight == 1 || !stack.is_complete()), "{calls}");
    assert_mentions(&recording.stdout, &["lost"]);
}
