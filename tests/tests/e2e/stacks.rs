//! Stacks are whole where that can be, and marked where it cannot.

use stalltrace_tests::*;
use std::fs;
use std::process::Command;

fn allocations(args: &[&str]) -> Folded {
    trace(&mut Target::fixture("stacks.c", args), EVERY_ALLOCATION).0.folded("alloc-calls")
}

#[test]
fn two_callers_with_equal_frames_keep_their_own_weight() {
    let calls = allocations(&["twins"]);
    calls.assert_exactly("main;twins;left_twin;leaf;malloc", 1000);
    calls.assert_exactly("main;twins;right_twin;leaf;malloc", 2000);
    calls.assert_exactly("_start", 3000);
}

#[test]
fn a_stack_of_180_frames_is_whole() {
    let path = format!("main;recursion;{}leaf;malloc", "descend;".repeat(180));
    allocations(&["recursion", "180"]).assert_exactly(&path, 100);
}

#[test]
fn recursion_1000_deep_keeps_its_innermost_frames_and_all_its_weight() {
    let calls = allocations(&["recursion", "1000"]);
    let innermost = format!("{}leaf;malloc", "descend;".repeat(127));
    assert_eq!(calls.under(&innermost).incomplete().total(), 100, "{calls}");
    assert_eq!(calls.total(), 100);
}

#[test]
fn through_signal_handlers_on_either_stack() {
    let handled = allocations(&["signals"]).under("on_signal;variable_frame;leaf;malloc");
    handled.assert_exactly("main;signals;interrupted", 100);
}

/// The program does little else than run the code in question, so hundreds of samples fall into it.
fn cpu_samples(program: &mut Command) -> Folded {
    trace(&mut Target::spawn(program.arg("1")), &["--exact", "--only", "cpu"]).0.folded("cpu")
}

#[test]
fn through_plt_stubs() {
    let cpu = cpu_samples(&mut command(Fixture::new("stacks.c").build(), ["through_plt"]));
    let in_stub = cpu.filter(|stack| stack.has("through_plt;stacks+0x*") || stack.has("*@plt"));
    in_stub.assert_share("main;through_plt", 1.0);
}

#[test]
fn through_the_loaders_lazy_binding() {
    let program = Fixture::new("stacks.c").flags("-Wl,-z,lazy").build();
    // Each call is then bound anew.
    let cpu = cpu_samples(command(program, ["through_plt"]).env("LD_BIND_NOT", "1"));
    cpu.assert_has("main;through_plt;*;*;*");
}

#[test]
fn through_the_vdso() {
    let cpu = cpu_samples(&mut command(Fixture::new("stacks.c").build(), ["in_vdso"]));
    // The first is libc's.
    cpu.under("main;in_vdso").assert_has("clock_gettime;*clock_gettime");
}

#[test]
fn a_stripped_go_program_is_named_from_its_own_table() {
    let (recording, _) = trace(&mut Target::start(&Fixture::go(false, "-s -w"), &[]), &[]);
    recording.folded("cpu").assert_has("main.deepen;main.deepen;main.burn");
}

fn jit_allocations(perf_map: impl Fn(u64) -> Vec<u8>) -> Folded {
    let mut target = Target::fixture("stacks.c", &["jit"]);
    let path = format!("/tmp/perf-{}.map", target.pid());
    fs::write(&path, perf_map(target.truth()["code_at"])).unwrap();
    let (recording, _) = trace(&mut target, EVERY_ALLOCATION);
    fs::remove_file(path).unwrap();
    recording.folded("alloc-calls")
}

#[test]
fn jit_code_is_named_from_its_perf_map() {
    let calls = jit_allocations(|start| format!("{start:x} 8 JS:hot function\n").into_bytes());
    calls.assert_exactly("main;jit;JS:hot function;leaf;malloc", 100);
}

#[test]
fn a_damaged_perf_map_costs_only_its_names() {
    let garbage = b"zz 8 a\nffffffffffffffff ffffffffffffffff b\n10\n\xff\xfe\0\n1 ";
    let calls = jit_allocations(|_| garbage.to_vec());
    assert_eq!(calls.under("leaf;malloc").total(), 100, "{calls}");
}

#[test]
fn the_workers_of_io_uring_are_whole_without_user_frames() {
    let (recording, _) =
        trace(&mut Target::fixture("odd_waits.c", &["ring_workers", "1"]), EVERY_WAIT);
    let blocked = recording.folded("off-cpu");
    blocked.assert_has("io_wq_worker_[k]");
    assert_eq!(blocked.under("io_wq_worker_[k]").incomplete().total(), 0, "{blocked}");
}
