//! The judge on scripted targets, with a simulated clock. Times are in milliseconds.

use super::judge::{Judge, Stall};
use super::snapshot::Snapshot;
use crate::analysis::episodes::{length, overlap};
use crate::analysis::{Analysis, State};
use crate::capture::builder::{Builder, MS};
use crate::capture::{
    Capture, Cause, Gauge, LockKind, Run, SlowPathStatus, Span, ThreadId, WaitReason,
};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    /// It waits for a lock, once.
    Lock(&'static str),
    /// It waits for a lock for this percentage of the time, in many short waits.
    Contend(&'static str, u64),
    /// It waits for another service's answer, in a call that only its loop shows to be work.
    Ask,
    /// The same in a deeper call, which is unexplained while its loop is not seen.
    Fetch,
    /// It waits for a CPU for four fifths of the time.
    Queue,
    /// The same, while other processes have the CPUs.
    Starve,
    /// Its event loop stays in one call.
    Compute,
}

/// What some threads do for a time. The first step that applies counts.
struct Step {
    ms: Range<u64>,
    threads: Range<u32>,
    doing: Doing,
}

fn all(ms: Range<u64>, doing: Doing) -> Step {
    Step { ms, threads: 0..u32::MAX, doing }
}

fn every(period_ms: u64, first_ms: Range<u64>, times: u64, doing: Doing) -> Vec<Step> {
    let at = |turn| first_ms.start + turn * period_ms..first_ms.end + turn * period_ms;
    (0..times).map(|turn| all(at(turn), doing)).collect()
}

/// Outside its steps, each thread runs for `busy_percent` of the time, and otherwise waits for work.
struct Target {
    steps: Vec<Step>,
    threads: u32,
    busy_percent: u64,
    slice_ms: u64,
    idle: (&'static str, WaitReason),
}

const CACHE: Doing = Doing::Lock("cache_lock");
const WORK: &str = "libc.so.6!start_thread;worker;handle;parse";
const LOCK: &str = "libc.so.6!start_thread;worker;handle;lookup;libc.so.6!pthread_mutex_lock";
const ASK: &str = "libc.so.6!start_thread;worker;handle;libc.so.6!nanosleep";
const FETCH: &str = "libc.so.6!start_thread;worker;handle;fetch;retry;libc.so.6!nanosleep";
const COMPUTE: &str = "libc.so.6!start_thread;worker;handle;rebuild_index";

impl Target {
    fn new(steps: impl IntoIterator<Item = Step>) -> Target {
        let idle = ("libc.so.6!start_thread;worker;libc.so.6!recv", WaitReason::Network);
        Target {
            steps: steps.into_iter().collect(),
            threads: 4,
            busy_percent: 20,
            slice_ms: 250,
            idle,
        }
    }

    fn capture(&self, ms: Range<u64>) -> Capture {
        let mut b = Builder::default();
        (b.capture.duration_ns, b.capture.slice_ns) = (length(&ms) * MS, self.slice_ms * MS);
        b.capture.cpus = 2;
        let mut locks = Vec::<(&str, Cause)>::new();
        let mut cause_of = |b: &mut Builder, name| {
            if locks.iter().all(|(known, _)| *known != name) {
                locks.push((name, b.lock(Some(name), LockKind::Mutex, MS)));
            }
            locks.iter().find(|(known, _)| *known == name).unwrap().1
        };
        let (sleep, mut taken_ns) = (Cause::Wait(WaitReason::Sleep), 0);
        for number in 0..self.threads {
            let thread = b.thread(200 + number, "worker");
            let own = || self.steps.iter().filter(|step| step.threads.contains(&number));
            for (from_ms, slice) in ms.clone().step_by(self.slice_ms as usize).zip(0..) {
                b.slice = slice;
                let mut free_ns = self.slice_ms * MS;
                for Step { ms, doing, .. } in own() {
                    let common = overlap(ms, &(from_ms..from_ms + self.slice_ms));
                    let ns = common.map_or(0, |common| length(&common) * MS).min(free_ns);
                    if ns == 0 {
                        continue;
                    }
                    free_ns -= ns;
                    match *doing {
                        Doing::Lock(name) => {
                            let lock = cause_of(&mut b, name);
                            b.wait(LOCK, lock, 1, ns);
                        }
                        Doing::Contend(name, percent) => {
                            let lock = cause_of(&mut b, name);
                            b.wait(LOCK, lock, 100, ns * percent / 100);
                            b.cpu(WORK, ns * (100 - percent) / 100);
                        }
                        Doing::Ask => _ = b.wait(ASK, sleep, 1, ns),
                        Doing::Fetch => _ = b.wait(FETCH, sleep, 1, ns),
                        Doing::Compute => _ = b.cpu(COMPUTE, ns),
                        Doing::Queue | Doing::Starve => {
                            b.add(|t| &mut t.run_queue, WORK, Cause::None, 50, ns * 4 / 5);
                            b.cpu(WORK, if *doing == Doing::Queue { ns / 2 } else { ns / 20 });
                            taken_ns += if *doing == Doing::Starve { ns * 2 / 5 } else { 0 };
                        }
                    }
                }
                if free_ns > 0 {
                    let work_ns = free_ns * self.busy_percent / 100;
                    b.cpu(WORK, work_ns);
                    b.wait(self.idle.0, Cause::Wait(self.idle.1), 50, free_ns - work_ns);
                }
            }
            for step in own() {
                let Some(common) = overlap(&step.ms, &ms) else { continue };
                let (start_ns, duration_ns) =
                    ((common.start - ms.start) * MS, length(&common) * MS);
                let (stack, cause) = match step.doing {
                    Doing::Lock(name) => (LOCK, cause_of(&mut b, name)),
                    Doing::Ask => (ASK, sleep),
                    Doing::Fetch => (FETCH, sleep),
                    Doing::Compute => (COMPUTE, Cause::None),
                    _ => continue,
                };
                add_single(&mut b, thread, stack, cause, start_ns..start_ns + duration_ns);
            }
        }
        let readings = (0..=b.capture.duration_ns / (250 * MS)).map(|quarter| {
            let until_ms = ms.start + quarter * 250;
            let starved = self.steps.iter().filter(|step| step.doing == Doing::Starve);
            let starved = starved.filter_map(|step| overlap(&step.ms, &(ms.start..until_ms)));
            (quarter * 250 * MS, starved.map(|common| length(&common) * MS * 9 / 5).sum())
        });
        let (name, subject) = (Gauge::NEIGHBOUR_CPU_NS.into(), "backup".into());
        let gauge = Gauge { name, subject, readings: readings.collect() };
        b.capture.gauges.extend((taken_ns > 0).then_some(gauge));
        b.capture.tables.cpu.get_or_insert_default();
        b.capture.tables.off_cpu.get_or_insert_default();
        b.capture
    }

    /// What a watch tells that checks every `gap_ms`.
    fn stalls(&self, until_ms: u64, gap_ms: u64) -> Vec<Stall> {
        let (mut judge, mut stalls) = (Judge::default(), Vec::new());
        for judged_ms in (0..until_ms).step_by(gap_ms as usize) {
            let from_ms = judged_ms.saturating_sub(1000).min(judge.needs_from_ns() / MS);
            let (from_ms, now_ms) = (from_ms - from_ms % self.slice_ms, judged_ms + gap_ms);
            let capture = self.capture(from_ms..now_ms);
            let analysis = &Analysis::new(&capture);
            let slice = |at_ms| ((at_ms - from_ms) / self.slice_ms) as usize;
            let (start_ns, new) = (from_ms * MS, slice(judged_ms)..slice(now_ms));
            let snapshot = Snapshot { analysis, series: &analysis.load_series(), start_ns, new };
            stalls.extend(judge.judge(&snapshot, now_ms >= until_ms));
        }
        stalls
    }

    /// The finding and the times of each stall, as it was last told. Each is new only once.
    fn told(&self, until_ms: u64) -> Vec<(&'static str, Range<u64>)> {
        let [often, rarely] = [4000, 20_000].map(|gap_ms| {
            let mut stalls = self.stalls(until_ms, gap_ms);
            let counted = stalls.iter().filter(|stall| stall.is_new).count();
            stalls.sort_by_key(|stall| (stall.span_ns.start, stall.is_new));
            stalls.dedup_by_key(|stall| stall.span_ns.start);
            assert_eq!(stalls.len(), counted);
            let in_ms = |s: Stall| (s.finding, s.span_ns.start / MS..s.span_ns.end / MS);
            stalls.into_iter().map(in_ms).collect::<Vec<_>>()
        });
        assert_eq!(often, rarely, "it depends on how often the watch checks");
        often
    }
}

fn add_single(b: &mut Builder, thread: ThreadId, stack: &str, cause: Cause, span_ns: Range<u64>) {
    let (stack, start_ns, duration_ns) = (b.stack(stack), span_ns.start, length(&span_ns));
    if cause == Cause::None {
        let samples = (duration_ns / (10 * MS)) as u32;
        b.capture.runs.push(Run { thread, stack, start_ns, duration_ns, samples });
    } else {
        let (stack, waker, inferred) = (Some(stack), None, false);
        let wait = Span { thread, start_ns, duration_ns, cause, stack, waker, inferred };
        b.capture.long_waits.push(wait);
    }
}

/// Asserts that each step is one stall, with its own times.
#[track_caller]
fn assert_each_is_told(target: Target, finding: &'static str, until_ms: u64) {
    let steps: Vec<_> = target.steps.iter().map(|step| (finding, step.ms.clone())).collect();
    assert_eq!(target.told(until_ms), steps);
}

#[test]
fn each_of_many_stalls_is_told() {
    for (period_ms, length_ms) in [(8000, 1500), (2000, 400), (3000, 1500), (12_000, 10_000)] {
        let steps = every(period_ms, 1100..1100 + length_ms, 120_000 / period_ms, CACHE);
        assert_each_is_told(Target::new(steps), "lock-contention", 140_000);
    }
}

#[test]
fn a_pause_between_probes_goes_by_its_likeliest_length() {
    let findings = |samples: u64| {
        let mut b = Builder::default();
        (b.capture.duration_ns, b.capture.slice_ns) = (5000 * MS, 250 * MS);
        b.capture.tables.off_cpu.get_or_insert_default();
        let (path, stack) = ("malloc_consolidate", "main;reply;malloc;malloc_consolidate");
        let cause = b.slow_path(path, (samples - 1) * 20 * MS);
        b.capture.slow_paths[0].status = SlowPathStatus::Sampled;
        b.capture.slow_paths[0].max_stack = Some(b.stack(stack));
        b.slice = 4;
        b.slow(stack, cause, 0, samples * 20 * MS);
        b.cpu(stack, samples * 20 * MS).observations = samples as u32;
        let analysis = &Analysis::new(&b.capture);
        let snapshot =
            Snapshot { analysis, series: &analysis.load_series(), start_ns: 0, new: 0..20 };
        Judge::default()
            .judge(&snapshot, true)
            .iter()
            .map(|stall| stall.finding)
            .collect::<Vec<_>>()
    };
    assert_eq!(findings(3), ["fastbin-consolidation"], "they span 40 ms, of about 60");
    assert_eq!(findings(2), [""; 0]);
}

#[test]
fn two_outages_after_five_healthy_minutes_have_their_true_lengths() {
    let target = Target::new(every(70_000, 300_100..340_100, 2, CACHE));
    let lines = target.stalls(440_000, 5000).into_iter();
    let lines: Vec<_> =
        lines.map(|s| (length(&s.span_ns) / MS / 1000, s.is_new, s.goes_on)).collect();
    assert_eq!(lines, [(15, true, true), (40, false, false)].repeat(2));
    assert_each_is_told(target, "lock-contention", 440_000);
}

#[test]
fn a_stall_needs_no_history() {
    for first_ms in [0..2000, 3000..4500, 0..30_000] {
        let target = Target::new([all(first_ms, CACHE), all(35_000..36_000, CACHE)]);
        assert_each_is_told(target, "lock-contention", 40_000);
    }
}

#[test]
fn one_that_never_ends_is_told_once_and_hides_no_other() {
    let convoy = || all(0..200_000, Doing::Contend("cache_lock", 75));
    for outage in [CACHE, Doing::Lock("log_lock")] {
        for ms in [50_000..51_500, 50_000..90_000] {
            let told = Target::new([all(ms.clone(), outage), convoy()]).told(200_000);
            assert_eq!(told, [("lock-contention", 0..200_000), ("lock-contention", ms)]);
        }
    }
    let last = Target::new([convoy()]).stalls(200_000, 5000).pop().unwrap();
    assert!(last.goes_on && !last.is_new);
}

#[test]
fn a_long_stall_does_not_end_when_its_loop_is_out_of_sight() {
    assert_each_is_told(Target::new([all(10_000..100_000, Doing::Ask)]), "long-wait", 120_000);
    let idle = ("libc.so.6!start_thread;worker;libc.so.6!epoll_wait", WaitReason::Poll);
    let frozen = Target { threads: 1, idle, ..Target::new([all(10_000..100_000, Doing::Compute)]) };
    assert_each_is_told(frozen, "event-loop-stall", 120_000);
}

#[test]
fn a_wait_that_is_unexplained_from_the_start_is_told_whole_once_its_loop_is_seen() {
    let mut steps = vec![all(0..29_000, Doing::Fetch)];
    steps.extend(every(3000, 32_000..33_500, 5, Doing::Fetch));
    assert_each_is_told(Target::new(steps), "long-wait", 60_000);
}

#[test]
fn idling_that_one_snapshot_takes_for_work_is_no_stall() {
    // The snapshots that see the thread elsewhere too take its long sleep for a part of its work.
    let steps = [all(0..20_000, Doing::Ask), all(22_000..100_000, Doing::Ask)];
    let target = Target { threads: 1, ..Target::new(steps) };
    let state = |ms| Analysis::new(&target.capture(ms)).diagnose().verdict.state;
    assert_eq!([state(0..5000), state(19_000..28_000)], [State::Idle, State::Stalled]);
    assert_eq!(target.told(100_000), []);
}

#[test]
fn a_stall_on_several_locks_is_one() {
    let locks = ["a", "b", "c", "d"].into_iter().zip(0..);
    let step = |(name, n)| Step { ms: 9000..39_000, threads: n..n + 1, doing: Doing::Lock(name) };
    assert_eq!(Target::new(locks.map(step)).told(60_000), [("lock-contention", 9000..39_000)]);
}

#[test]
fn stalls_that_are_too_short_to_stand_out_are_told_by_the_verdict() {
    let target = Target { busy_percent: 2, ..Target::new(every(1000, 0..100, 60, CACHE)) };
    assert_eq!(target.told(80_000), [("lock-contention", 0..59_250)]);
}

#[test]
fn a_rise_that_is_too_slow_to_stand_out_is_told_by_the_verdict() {
    let step = |(from_ms, percent)| all(from_ms..from_ms + 40_000, Doing::Contend("a", percent));
    let target = Target::new([(0, 30), (40_000, 45), (80_000, 70), (120_000, 10)].map(step));
    assert_eq!(target.told(160_000), [("lock-contention", 80_000..120_000)]);
}

#[test]
fn a_stall_that_is_much_shorter_than_a_slice_is_told() {
    let target =
        Target { slice_ms: 4000, busy_percent: 50, ..Target::new([all(21_000..21_500, CACHE)]) };
    assert_each_is_told(target, "lock-contention", 40_000);
}

#[test]
fn a_healthy_target_gives_none() {
    for busy_percent in [0, 20, 100] {
        assert_eq!(Target { busy_percent, ..Target::new([]) }.told(60_000), []);
    }
    // Flat out from the start or from later on, and with some contention that wavers.
    for steps in [
        vec![all(0..60_000, Doing::Queue)],
        vec![all(20_000..60_000, Doing::Queue)],
        every(5000, 0..3000, 12, Doing::Queue),
        (every(5000, 4000..4500, 12, Doing::Contend("a", 55)).into_iter())
            .chain([all(0..60_000, Doing::Contend("a", 30))])
            .collect(),
    ] {
        assert_eq!(Target::new(steps).told(60_000), []);
    }
}

#[test]
fn a_target_that_is_flat_out_still_has_its_stalls_told() {
    let target = Target::new([all(3000..4500, CACHE), all(0..60_000, Doing::Queue)]);
    assert_eq!(target.told(60_000), [("lock-contention", 3000..4500)]);
}

#[test]
fn a_queue_for_the_cpus_counts_if_others_took_them_or_it_is_a_rare_burst() {
    let starved = Target::new(every(50_000, 0..40_000, 2, Doing::Starve));
    assert_each_is_told(starved, "cpu-starvation", 100_000);
    assert_each_is_told(Target::new([all(20_000..24_000, Doing::Queue)]), "cpu-bound", 40_000);
}
