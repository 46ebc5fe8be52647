//! The target keeps its pace, whatever happens to the tracer.

use stalltrace_tests::stopping::{Stop, inside_windows, tight_loop};
use stalltrace_tests::*;
use std::time::Instant;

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

/// Half speed means that no probe is armed.
fn assert_lets_go_at_once(stop: Stop) {
    let target = tight_loop();
    let full_speed = speed(&target);
    inside_windows(&target, stop, || {
        sleep_ms(100);
        assert_at_least("speed against untraced", speed(&target) / full_speed, 0.5);
    });
}

#[test]
fn sigstop_inside_a_window_lets_go_at_once() {
    assert_lets_go_at_once(Stop::Sigstop);
}

#[test]
fn ctrl_z_inside_a_window_lets_go_at_once() {
    assert_lets_go_at_once(Stop::CtrlZ);
}

#[test]
fn a_frozen_cgroup_inside_a_window_lets_go_at_once() {
    assert_lets_go_at_once(Stop::FrozenCgroup);
}

#[test]
fn a_killed_exact_tracer_lets_go_at_once() {
    let target = tight_loop();
    let full_speed = speed(&target);
    // The second has perf events for its probes, on every kernel.
    for flags in [&["--exact"][..], &["--exact", "--no-children"]] {
        let tracer = Tracer::attach(target.pid(), flags);
        assert_at_most("speed while traced", speed(&target) / full_speed, 0.5);
        tracer.process.signal(libc::SIGKILL);
        sleep_ms(150);
        assert_at_least("speed after the kill", speed(&target) / full_speed, 0.5);
    }
}

fn longest_ms(truth: &Truth) -> f64 {
    truth["longest_ns"] as f64 / 1e6
}

#[test]
fn a_real_time_target_on_every_cpu_keeps_its_pace() {
    let (recording, truth) = trace(&mut Target::fixture("punctual.c", &["real_time", "10"]), &[]);
    assert_at_most("ms behind", longest_ms(&truth), 20.0);
    recording.folded("cpu").assert_has("mix_audio");
}

/// A kernel without preemption clears each map in one go. A start at high priority takes 80 ms.
#[test]
fn a_start_on_the_targets_cpu_takes_short_turns() {
    let mut target = Target::fixture("punctual.c", &["restless"]);
    let mut pinned = command("taskset", ["-c", "0"]);
    pinned.arg(binary());
    let _tracer = Tracer::start_with(pinned, &["-p", &target.pid().to_string()]);
    assert_at_most("the longest pause in ms", longest_ms(&target.work()), 45.0);
}

#[test]
fn among_10_000_threads_our_pauses_are_short_and_no_finding() {
    let (recording, truth) = trace(&mut Target::fixture("punctual.c", &["multitude", "2"]), &[]);
    let report = recording.json();
    ["arena-contention", "lock-contention"].iter().for_each(|id| report.assert_no_finding(id));
    assert_at_most("the longest malloc in ms", longest_ms(&truth), 10.0);
}

#[test]
fn a_short_recording_of_a_saturated_host_states_its_start_and_its_stop() {
    let cpus = std::thread::available_parallelism().unwrap().get();
    let spin = |_| Process::spawn(&mut command("sh", ["-c", "while :; do :; done"]));
    let spinners: Vec<Process> = (0..cpus + 1).map(spin).collect();
    let recording = Tracer::attach(spinners[0].pid(), &["-d", "500ms"]).finish();
    let report = recording.json();
    let cpu_s = |part: &str| report.overhead_parts[part] * 0.5 * cpus as f64;
    assert!((0.03..1.0).contains(&cpu_s("start")), "{:?}", report.overhead_parts);
    assert!((0.001..0.3).contains(&cpu_s("stop")), "{:?}", report.overhead_parts);
    let parts: f64 = report.overhead_parts.values().sum();
    assert!((parts - report.overhead.estimated).abs() < 1e-9);
    if report.overhead.estimated > 0.04 {
        assert_mentions(&recording.stdout, &["to start and stop"]);
    }
}
