//! The target comes to no harm, whatever it does and whatever happens to the tracer.

use stalltrace_tests::*;
use std::fs;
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
    assert_eq!(calls.under("allocate_in_c;malloc").total(), truth["rounds"], "{calls}");
}

#[test]
fn a_strict_seccomp_filter() {
    let (calls, truth) = survive(Target::fixture("fragile.c", &["sandboxed"]));
    calls.assert_exactly("sandboxed;in_sandbox", truth["rounds"]);
}

/// The code of the target's libc, breakpoints and all.
fn libc_text(target: &Target) -> Vec<u8> {
    let maps = fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
    let line = maps.lines().find(|line| line.contains("r-xp") && line.contains("libc.so")).unwrap();
    let mut bounds = line.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
    target.read_memory(start, (end - start) as usize)
}

/// The ids of the BPF programs that a process has open.
fn bpf_programs(pid: u32) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let infos: String = descriptors.filter_map(|fd| fs::read_to_string(fd.path()).ok()).collect();
    infos.lines().filter_map(|line| Some(line.strip_prefix("prog_id:")?.trim().into())).collect()
}

#[test]
fn fifty_tracers_are_killed_at_random_moments() {
    let mut target = Target::fixture("rates.c", &["steady", "600"]);
    target.go();
    let (text, pid) = (libc_text(&target), target.pid().to_string());
    let pins = || fs::read_dir("/sys/fs/bpf").map_or(0, Iterator::count);
    let (old_pins, old_probes) = (pins(), lab::probe_definitions());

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
    wait_until("the target's text is as before", || libc_text(&target) == text);
    assert!(!programs.is_empty());
    wait_until("the programs are unloaded", || {
        let loaded = run(&mut command("/usr/sbin/bpftool", ["prog", "list"]));
        !loaded
            .lines()
            .filter_map(|line| line.split_once(':'))
            .any(|(id, _)| programs.iter().any(|p| p == id))
    });
    assert_eq!(pins(), old_pins);

    let mut orphans = lab::probe_definitions();
    orphans.retain(|probe| !old_probes.contains(probe));
    Tracer::attach(target.pid(), &["-d", "100ms"]).finish();
    wait_until("the probes are swept up", || {
        !lab::probe_definitions().iter().any(|probe| orphans.contains(probe))
    });
}

/// Rounds of the target's loop in a microsecond, at its best over 50 ms.
/// The best is taken so that another process on its CPU does not pass for a probe.
fn speed(target: &Target) -> f64 {
    let sample = |_| {
        let (start, before) = (Instant::now(), target.progress());
        sleep_ms(2);
        (target.progress() - before) as f64 / start.elapsed().as_micros() as f64
    };
    (0..25).map(sample).fold(0.0, f64::max)
}

/// An armed probe makes this loop a hundred times slower, so half speed means that none is.
fn stop_inside_windows(stop: impl Fn(&Process)) {
    let mut target = Target::fixture("rates.c", &["tight", "600"]);
    target.go();
    let (full_speed, text) = (speed(&target), libc_text(&target));
    let start_of_malloc = || target.read_memory(target.truth()["malloc_at"], 256);
    let pristine = start_of_malloc();
    let tracer = Tracer::attach(target.pid(), &["--budget", "50"]);
    for _ in 0..5 {
        let start = Instant::now();
        while start_of_malloc() == pristine {
            assert!(start.elapsed().as_secs() < 20, "malloc is not being probed");
        }
        stop(&tracer.process);
        sleep_ms(100);
        assert_at_least("speed against untraced", speed(&target) / full_speed, 0.5);
        tracer.process.signal_group(libc::SIGCONT);
        sleep_ms(200);
    }
    tracer.stop().folded("alloc-calls").assert_has("hot_loop");
    assert!(libc_text(&target) == text, "a breakpoint was left behind");
}

#[test]
fn the_tracer_gets_sigstop_inside_a_window() {
    stop_inside_windows(|tracer| tracer.signal(libc::SIGSTOP));
}

#[test]
fn the_tracer_gets_ctrl_z_inside_a_window() {
    stop_inside_windows(|tracer| tracer.signal_group(libc::SIGTSTP));
}
