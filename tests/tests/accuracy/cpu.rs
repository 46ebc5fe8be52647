//! CPU samples, and the allocator's share of them.

use stalltrace_tests::*;

/// The probes take longer than all of this program's work, and its allocator about 1% as long.
#[test]
fn our_probes_do_not_count_as_the_allocators_time() {
    let (recording, truth) = trace(&mut Target::fixture("rates.c", &["steady", "3"]), &["--exact"]);
    let share = recording.json().views["alloc-time"].total as f64 / truth["work_ns"] as f64;
    assert_at_most("alloc-time against the program's own work", share, 0.1);
}

#[test]
fn sled_has_inlined_frames_and_named_glibc_internals() {
    let (recording, _) =
        trace(&mut Target::start(&Fixture::rust("store", "--features sled"), &[]), &[]);
    let cpu = recording.folded("cpu");
    let inlined_sled = |frame: &String| frame.starts_with("sled::") && frame.ends_with("_[i]");
    assert!(cpu.0.iter().flat_map(|stack| &stack.frames).any(inlined_sled), "{cpu}");
    cpu.assert_has("_int_*");
    let incomplete = cpu.incomplete();
    assert!(incomplete.total() * 100 < cpu.total(), "of {} ns:\n{incomplete}", cpu.total());
}

#[test]
fn through_plt_stubs() {
    let cpu = trace(&mut Target::fixture("stacks.c", &["through_plt", "3"]), &[]).0.folded("cpu");
    cpu.assert_share("main;through_plt", 0.99);
    let in_stub = cpu.filter(|stack| stack.has("through_plt;stacks+0x*") || stack.has("*@plt"));
    assert!(in_stub.total() > 0, "no sample fell into the stub:\n{cpu}");
}

#[test]
fn through_the_loaders_lazy_binding() {
    let mut program =
        command(Fixture::new("stacks.c").flags("-Wl,-z,lazy").build(), ["through_plt", "2"]);
    // Each call is then bound anew.
    let mut target = Target::spawn(program.env("LD_BIND_NOT", "1"));
    let cpu = trace(&mut target, &[]).0.folded("cpu");
    cpu.assert_share("main;through_plt", 0.99);
    cpu.assert_share("through_plt;*;*;*", 0.05);
}

#[test]
fn through_the_vdso() {
    let cpu = trace(&mut Target::fixture("stacks.c", &["in_vdso", "2"]), &[]).0.folded("cpu");
    cpu.assert_share("main;in_vdso", 0.99);
    // The first is libc's.
    cpu.assert_share("clock_gettime;*clock_gettime", 0.5);
}

#[test]
fn go_is_named_with_or_without_its_symbols() {
    for flags in ["", "-s -w"] {
        let (recording, _) = trace(&mut Target::start(&Fixture::go(false, flags), &[]), &[]);
        recording.folded("cpu").assert_share("main.deepen;main.deepen;main.burn", 0.8);
    }
}
