use super::*;
use crate::capture::builder::{Builder, MS, SECOND};
use crate::capture::{Capture, Cause, LockKind, WaitReason};

fn changes(base: &Capture, new: &Capture, view: View, per: Per) -> Vec<(String, f64)> {
    let (base, new) = (Analysis::new(base), Analysis::new(new));
    let changed =
        Diff::new(&base, &new, view, per).functions.into_iter().filter(|f| f.delta != 0.0);
    changed.map(|change| (change.name.into(), change.delta)).collect()
}

fn exact(seconds: u64, sites: &[(&str, u64)]) -> Capture {
    let mut b = Builder::default();
    b.capture.duration_ns = seconds * SECOND;
    for (site, calls) in sites {
        b.allocate(&format!("main;{site};malloc"), *calls, 8);
    }
    b.capture
}

/// Fifty windows in 10 s. Each site shows in a part of them, at a rate that varies a lot.
fn sampled(seed: u64, hot_factor: f64) -> Capture {
    let (mut b, mut random) = (Builder::default(), fastrand::Rng::with_seed(seed));
    for site in 0..40 {
        let (presence, rate) =
            if site == 0 { (1.0, 1e5 * hot_factor) } else { (2.0 / f64::from(site), 2e4) };
        for slice in 0..10 {
            let seen = (0..5).filter(|_| random.f64() < presence).count();
            let calls: f64 = (0..seen).map(|_| random.f64() * 2.0 * rate / 5.0).sum();
            b.slice = slice;
            b.allocate(&format!("main;site{site};malloc"), calls as u64, 8).observations =
                seen as u32;
        }
    }
    b.capture.tables.allocations.as_mut().unwrap().estimated = true;
    b.capture
}

#[test]
fn exact_totals_differ_to_the_call_and_match_across_builds() {
    let base = exact(10, &[("steady", 9000), ("grows.isra.0", 1000), ("gone", 5)]);
    let new = exact(10, &[("added", 1), ("grows", 3000), ("steady", 9000)]);
    let expected = [("grows".into(), 2000.0), ("gone".into(), -5.0), ("added".into(), 1.0)];
    assert_eq!(changes(&base, &new, View::AllocCalls, Per::Total), expected);
    assert_eq!(changes(&base, &new, View::AllocCalls, Per::Second)[0], ("grows".into(), 200.0));
}

#[test]
fn rates_compare_captures_of_different_length() {
    let (short, long) = (exact(10, &[("a", 1000)]), exact(30, &[("a", 3050)]));
    assert_eq!(changes(&short, &long, View::AllocCalls, Per::Second), []);
    assert_eq!(changes(&short, &long, View::AllocCalls, Per::Total), [("a".into(), 2050.0)]);
}

#[test]
fn the_same_work_in_more_time_is_no_change() {
    let (base, new) =
        (exact(10, &[("a", 1000), ("b", 1000)]), exact(20, &[("a", 1000), ("b", 3000)]));
    assert_eq!(changes(&base, &new, View::AllocCalls, Per::Second), [("b".into(), 50.0)]);
}

#[test]
fn sampling_noise_is_rarely_a_change_and_a_tripling_always_is() {
    let mut false_alarms = 0;
    for seed in 0..100 {
        let base = sampled(seed, 1.0);
        false_alarms +=
            changes(&base, &sampled(seed + 100, 1.0), View::AllocCalls, Per::Second).len();
        let (name, delta) =
            &changes(&base, &sampled(seed + 200, 3.0), View::AllocCalls, Per::Second)[0];
        assert!(name == "site0" && (1e5..3e5).contains(delta), "{name} {delta}");
    }
    assert!(false_alarms <= 5, "{false_alarms} among 4,000 unchanged sites");
}

#[test]
fn timings_may_jitter_but_not_double() {
    let waiting = |wait_ns| {
        let mut b = Builder::default();
        b.wait("main;flush;libc.so.6!fsync", Cause::Wait(WaitReason::Disk), 1, wait_ns);
        b.capture
    };
    let change = |a, b| changes(&waiting(a), &waiting(b), View::OffCpu, Per::Total);
    assert_eq!(change(2000 * MS, 2300 * MS), []);
    assert_eq!(change(MS, 5 * MS), []);
    assert_eq!(change(2000 * MS, 4000 * MS), [("flush".into(), 2e9)]);
}

#[test]
fn growth_and_stacks_follow_the_changed_sites() {
    let base = exact(10, &[("heavy", 100_000), ("x;light", 1000)]);
    let new = exact(10, &[("x;light", 2000), ("y;light", 1020), ("heavy", 103_000)]);
    let (base, new) = (Analysis::new(&base), Analysis::new(&new));
    let diff = Diff::new(&base, &new, View::AllocCalls, Per::Second);
    assert_eq!(diff.total.delta, 0.0);
    assert!((diff.growth() - 0.02).abs() < 1e-9);
    let stacks: Vec<_> = diff
        .stacks()
        .iter()
        .map(|s| (&*s.frames[1].name, s.base, s.new, s.delta.round()))
        .collect();
    assert_eq!(
        stacks,
        [("heavy", 10_000.0, 10_300.0, 0.0), ("x", 100.0, 200.0, 100.0), ("y", 0.0, 102.0, 102.0)]
    );
}

#[test]
fn noisy_totals_that_are_far_apart_are_not_the_same_total() {
    let counted = |seconds: u64, calls: u64| {
        let mut b = Builder::default();
        b.capture.duration_ns = seconds * SECOND;
        for (slice, tenths) in (0..seconds as u32).zip([9, 11].into_iter().cycle()) {
            b.slice = slice;
            b.allocate("main;a;malloc", calls / seconds * tenths / 10, 8).observations = 5;
        }
        b.capture.tables.allocations.as_mut().unwrap().estimated = true;
        b.capture
    };
    let (base, new) = (counted(14, 2_366_000), counted(10, 2_790_000));
    assert_eq!(changes(&base, &new, View::AllocCalls, Per::Second), [("a".into(), 110_000.0)]);
}

#[test]
fn a_stall_opens_on_its_lock_and_not_on_the_work_that_it_stopped() {
    let server = |cpu_s: u64, lock_s: u64| {
        let mut b = Builder::default();
        let lock = b.lock(Some("table_lock"), LockKind::Mutex, MS);
        b.cpu("main;serve", cpu_s * SECOND);
        b.allocate("main;serve;malloc", cpu_s * 10_000, 8);
        b.wait("main;serve;pthread_mutex_lock", lock, 100, lock_s * SECOND);
        b.capture
    };
    let (well, stalled) = (server(20, 1), server(1, 80));
    let (well, stalled) = (Analysis::new(&well), Analysis::new(&stalled));
    assert_eq!(Diff::most_changed(&well, &stalled, Per::Total), Some(View::LockWait));
    assert_eq!(Diff::most_changed(&well, &well, Per::Total), None);
    let parts = Diff::new(&well, &stalled, View::Load, Per::Total).load_parts();
    let parts: Vec<_> =
        parts.iter().map(|(_, name, change)| (name.as_str(), change.delta)).collect();
    assert_eq!(parts, [("table_lock", 79e9), ("running", -19e9)]);
}
