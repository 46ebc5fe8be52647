//! CPU samples, and the allocator's share of them.

use stalltrace_tests::*;

#[test]
fn samples_split_the_time_as_the_program_measured_it() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["phases", "5"]), &[]);
    let (cpu, in_allocator) = (recording.folded("cpu"), recording.folded("alloc-time"));
    assert_within("compute", cpu.whole("phases;compute"), truth["compute_ns"], 0.25);
    assert_within("shuffle", cpu.whole("phases;shuffle_blocks"), truth["allocate_ns"], 0.25);
    assert_within("allocator", in_allocator.total(), truth["allocate_ns"], 0.25);
    in_allocator.assert_share("shuffle_blocks", 0.99);
    in_allocator.assert_has("shuffle_blocks;malloc;_int_malloc");
    in_allocator.assert_has("shuffle_blocks;free;_int_free*");
}

/// The probes take longer than all of this program's work, and its allocator about 1% as long.
#[test]
fn our_probes_do_not_count_as_the_allocators_time() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["steady", "3"]), &["--exact"]);
    let share = recording.json().views["alloc-time"].total as f64 / truth["work_ns"] as f64;
    assert_at_most("alloc-time against the program's own work", share, 0.1);
}

#[test]
fn sled_has_inlined_frames_and_named_glibc_internals() {
    let (recording, _) = trace(&mut Target::start(&Fixture::rust("store", ""), &[]), &[]);
    let cpu = recording.folded("cpu");
    let inlined_sled = |frame: &String| frame.starts_with("sled::") && frame.ends_with("_[i]");
    assert!(cpu.0.iter().flat_map(|stack| &stack.frames).any(inlined_sled), "{cpu}");
    cpu.assert_has("_int_*");
    let incomplete = cpu.incomplete();
    assert!(incomplete.total() * 100 < cpu.total(), "of {} ns:\n{incomplete}", cpu.total());
}

#[test]
fn go_has_no_known_allocator_and_the_rest_is_recorded() {
    let (recording, _) = trace(&mut Target::start(&Fixture::go(false, ""), &[]), &[]);
    let report = recording.json();
    assert_eq!(report.processes[0].allocator, None);
    assert_mentions(&format!("{}{}", recording.stderr, recording.stdout), &["no known allocator"]);
    assert!(report.views["off-cpu"].total > 0);
    recording.folded("cpu").assert_share("main.deepen;main.burn", 0.8);
}
