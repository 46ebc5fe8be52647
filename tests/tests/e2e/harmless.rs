//! The target comes to no harm, whatever it does and whatever happens to the tracer.

use stalltrace_tests::stopping::{Stop, inside_windows, tight_loop};
use stalltrace_tests::traces::{Text, bpf_pins, bpf_programs, is_any_loaded};
use stalltrace_tests::*;
use std::time::Instant;

/// Records with every probe that there is. The target must then exit as usual.
fn survive(mut target: Target) -> (Folded, Truth) {
    let (recording, truth) = trace(&mut target, &["--exact", "--lifetimes"]);
    target.exit();
    (recording.folded("alloc-calls"), truth)
}

#[test]
fn cpp_throws_through_traced_frames() {
    for allocator in ["", "-ljemalloc"] {
        let program = Fixture::new("objects.cpp").flags(allocator).build();
        let (calls, truth) = survive(Target::start(&program, &["exceptions"]));
        assert_eq!(truth["caught"], truth["thrown"]);
        calls.assert_has("main;exceptions;ask_too_much");
    }
}

#[test]
fn fibers_move_between_threads() {
    let (calls, truth) = survive(Target::fixture("fragile.c", &["fibers"]));
    let in_fiber = calls.under("fiber_root;fiber_step;malloc");
    assert_eq!(in_fiber.total(), truth["rounds"], "{calls}");
    assert_eq!(in_fiber.under("resume_fiber").total() + in_fiber.under("main").total(), 0);
}

#[test]
fn go_without_cgo() {
    let mut target = Target::start(&Fixture::go(false, ""), &[]);
    let (recording, _) = trace(&mut target, &["--exact", "--lifetimes"]);
    target.exit();
    recording.folded("cpu").assert_has("main.burn");
}

#[test]
fn go_with_cgo() {
    let (calls, truth) = survive(Target::start(&Fixture::go(true, ""), &[]));
    calls.under("main.deepen;main.deepen").assert_exactly("allocate_in_c;malloc", truth["rounds"]);
}

#[test]
fn a_strict_seccomp_filter() {
    let (calls, truth) = survive(Target::fixture("fragile.c", &["sandboxed"]));
    calls.assert_exactly("sandboxed;in_sandbox", truth["rounds"]);
}

#[test]
fn fifty_tracers_are_killed_at_random_moments() {
    let mut target = Target::fixture("rates.c", &["steady", "600"]);
    target.go();
    let (text, pid) = (Text::of(target.pid()), target.pid().to_string());

    let (old_pins, old_probes) = (bpf_pins(), lab::probe_definitions());

    let mut random = fastrand::Rng::with_seed(50);
    let (mut programs, mut startup_ms) = (Vec::new(), 0);
    for round in 0..50 {
        let cost = if random.bool() { "--exact" } else { "--budget=50" };
        let start = Instant::now();
        let mut tracer = Tracer::spawn(stalltrace(), &["-p", &pid, cost], scratch());
        if round % 2 == 1 && round != 49 {
            sleep_ms(random.u64(..=startup_ms));
        } else {
            tracer.await_probes();
            startup_ms = start.elapsed().as_millis() as u64;
            sleep_ms(random.u64(..100));
        }
        programs.extend(bpf_programs(tracer.process.pid()));
        tracer.process.signal(libc::SIGKILL);
        assert_eq!(tracer.outcome().0, None, "it had ended by itself");
    }

    assert!(target.process.is_alive());
    wait_until("the target's text is as before", || Text::of(target.pid()) == text);
    assert!(!programs.is_empty());
    wait_until("the programs are unloaded", || !is_any_loaded(&programs));
    assert_eq!(bpf_pins(), old_pins);

    let mut orphans = lab::probe_definitions();
    orphans.retain(|probe| !old_probes.contains(probe));
    Tracer::attach(target.pid(), &["-d", "100ms"]).finish();
    wait_until("the probes are swept up", || {
        !lab::probe_definitions().iter().any(|probe| orphans.contains(probe))
    });
}

fn assert_disarms(stop: Stop) {
    let target = tight_loop();
    let text = Text::of(target.pid());
    inside_windows(&target, stop, || {
        wait_until("the probes are out", || text.changes(target.pid()).is_empty());
    });
}

#[test]
fn the_tracer_gets_sigstop_inside_a_window() {
    assert_disarms(Stop::Sigstop);
}

#[test]
fn the_tracer_gets_ctrl_z_inside_a_window() {
    assert_disarms(Stop::CtrlZ);
}

#[test]
fn the_tracers_cgroup_is_frozen_inside_a_window() {
    assert_disarms(Stop::FrozenCgroup);
}

#[test]
fn a_killed_exact_tracer_leaves_no_breakpoint() {
    let target = tight_loop();
    let (pid, text) = (target.pid(), Text::of(target.pid()));
    // The second has perf events for its probes, on every kernel.
    for flags in [&["--exact"][..], &["--exact", "--no-children"]] {
        let tracer = Tracer::attach(pid, flags);
        assert!(!text.changes(pid).is_empty(), "nothing was probed");
        tracer.process.signal(libc::SIGKILL);
        wait_until("the probes are out", || text.changes(pid).is_empty());
    }
}

#[test]
fn a_debugger_that_comes_later_finds_no_breakpoint_of_ours() {
    let mut target = Target::fixture("counts.c", &[]);
    let (pid, text) = (target.pid(), Text::of(target.pid()));
    let tracer = Tracer::attach(pid, &[]);
    let (sites, mut gdb) = (text.changes(pid), Debugger::attach(pid));
    assert!(!sites.is_empty(), "nothing was probed");
    sites.iter().for_each(|site| gdb.break_at(*site));
    let recording = tracer.stop();
    gdb.detach();
    assert_eq!(text.changes(pid), [0; 0]);
    target.work();
    target.exit();
    assert_mentions(&recording.json().blind_to("allocations"), &["debugger"]);
}

#[test]
fn nothing_is_armed_under_a_debugger() {
    let target = Target::fixture("counts.c", &[]);
    // gdb sets a breakpoint of its own, in the loader.
    let (pid, _gdb) = (target.pid(), Debugger::attach(target.pid()));
    let text = Text::of(pid);
    let tracer = Tracer::attach(pid, &["--exact"]);
    assert_eq!(text.changes(pid), [0; 0]);
    expect::blind(&tracer.stop(), pid, "allocations", &["debugger"]);
}

#[test]
fn a_real_time_target_on_every_cpu_is_not_probed() {
    let target = Target::fixture("punctual.c", &["real_time", "10"]);
    let (pid, text) = (target.pid(), Text::of(target.pid()));
    let limits = expect::limits(pid);
    let tracer = Tracer::attach(pid, &[]);
    assert_eq!(text.changes(pid), [0; 0]);
    let recording = tracer.stop();
    recording.folded("off-cpu").assert_has("mix_audio");
    assert_mentions(&recording.json().blind_to("allocations"), &["real-time"]);
    assert_mentions(&limits, &["real-time"]);
}

#[test]
fn a_thread_that_turns_real_time_ends_the_probing() {
    let target = Target::fixture("counts.c", &[]);
    let (pid, text) = (target.pid(), Text::of(target.pid()));
    let tracer = Tracer::attach(pid, &[]);
    assert!(!text.changes(pid).is_empty(), "nothing was probed");
    run(&mut command("chrt", ["-f", "-p", "10", &pid.to_string()]));
    // The probes also go for a moment if the tracer is held up, so that alone proves nothing.
    wait_until("the tracer has noticed", || {
        tracer
            .checkpoint()
            .is_some_and(|report| report.blind_to("allocations").contains("real-time"))
    });
    wait_until("the probes are out", || text.changes(pid).is_empty());
    expect::blind(&tracer.stop(), pid, "allocations", &["real-time"]);
}

#[test]
fn a_short_soak() {
    assert!(soak::run(12, 18) > 1000);
}
