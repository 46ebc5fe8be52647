//! The allocator's slow paths, from every event and with libc stripped.

use stalltrace_tests::*;

fn record(args: &[&str]) -> (Recording, Truth) {
    trace(&mut Target::fixture("heap.c", args), &["--exact"])
}

#[test]
fn a_consolidation_has_its_trigger_its_payer_and_its_length() {
    for flags in ["", "-static"] {
        let program = Fixture::new("heap.c").flags(flags).build();
        let (recording, truth) =
            trace(&mut Target::start(&program, &["freed_earlier"]), &["--exact"]);
        let report = recording.json();
        let path = report.slow_path("malloc_consolidate");
        assert_eq!((&*path.status, &*path.triggers[0].trigger), ("traced", "large-request"));
        assert_between("the pause", path.max_ns, truth["pause_ns"], truth["elapsed_ns"]);
        recording.folded("slow-path").assert_share("freed_earlier;build_reply", 1.0);
        assert!(path.freed_by.is_empty(), "{path:#?}");
        assert_mentions(path.note.as_deref().unwrap_or_default(), &["before"]);
    }
}

#[test]
fn each_block_above_the_mmap_threshold_is_mapped_and_unmapped() {
    let (recording, truth) = record(&["huge_blocks", "0.3"]);
    let report = recording.json();
    assert_eq!(["mmap", "munmap"].map(|name| report.slow_path(name).calls), [truth["calls"]; 2]);
}

#[test]
fn malloc_trim_and_its_madvise() {
    let (recording, truth) = record(&["explicit_trim", "0.3"]);
    expect::explicit_trims(&recording, &truth);
}

#[test]
fn jemalloc_has_no_consolidation_but_its_system_calls_show() {
    let mut purging =
        command(Fixture::new("heap.c").flags("-ljemalloc").build(), ["huge_blocks", "0.3"]);
    purging.env("MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0");
    let (recording, truth) = trace(&mut Target::spawn(&mut purging), &["--exact"]);
    let report = recording.json();
    assert_eq!(report.slow_path("malloc_consolidate").status, "not-applicable");
    assert_eq!(report.slow_path("madvise").calls, truth["calls"]);
    recording.folded("slow-path").assert_share("decode_image", 1.0);
}

#[test]
fn a_programs_own_mappings_are_not_the_allocators() {
    let (recording, _) = trace(&mut Target::fixture("locks.c", &["address_space", "1"]), &[]);
    recording.folded("cpu").assert_has("populate");
    assert_eq!(recording.folded("slow-path").under("populate").total(), 0);
    recording.json().assert_no_finding("mmap-churn");
}
