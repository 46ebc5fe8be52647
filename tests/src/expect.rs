//! What is known of the test programs that run under several allocators, kernels and installs.

use crate::json::Report;
use crate::{Recording, Truth, assert_at_least, assert_mentions, assert_within, run, stalltrace};

/// A path of frames, with the calls and bytes that it allocates in each round.
pub type Site = (&'static str, u64, u64);

/// Asserts each site's exact figures, on whole stacks.
#[track_caller]
pub fn sites(recording: &Recording, sites: &[Site], rounds: u64) {
    let (calls, bytes) = (recording.folded("alloc-calls"), recording.folded("alloc-bytes"));
    for &(path, site_calls, site_bytes) in sites {
        calls.assert_exactly(path, site_calls * rounds);
        bytes.assert_exactly(path, site_bytes * rounds);
    }
    let view = &recording.json().views["alloc-calls"];
    assert!(!view.estimated && !view.lower_bound && view.lost == 0, "{view:?}");
}

/// `counts.c`, recorded with `--exact`.
#[track_caller]
pub fn c_counts(recording: &Recording, truth: &Truth) {
    const PAIRED: [Site; 6] = [
        ("worker;by_malloc", 1, 100),
        ("worker;by_calloc", 1, 120),
        ("worker;by_strdup", 1, 17),
        ("worker;by_aligned_alloc", 1, 192),
        ("worker;by_memalign", 1, 300),
        ("worker;by_posix_memalign", 1, 700),
    ];
    let rounds = truth["rounds"];
    sites(recording, &[&PAIRED[..], &[("worker;by_realloc", 2, 5050)]].concat(), rounds);
    recording.folded("alloc-calls").assert_exactly("main;by_malloc", 1);
    let frees = recording.folded("free-calls");
    for (path, ..) in PAIRED {
        frees.assert_exactly(path, rounds);
    }
    assert_eq!(frees.under("frees_null").total(), 0, "free(NULL) releases nothing");
}

/// A convoy's lock leads, with the waiting that the program measured, and with its holder.
#[track_caller]
pub fn convoy(recording: &Recording, truth: &Truth, waiter: &str, holder: &str) -> Report {
    let report = recording.json();
    let lock = report.locks.first().expect("no lock was reported");
    assert!(lock.waiters[0].stack.has(waiter), "{lock:#?}");
    assert!(lock.holders[0].stack.has(holder), "{lock:#?}");
    assert_within("wait for the lock", lock.wait_ns, truth["wait_ns"], 0.05);
    // Sampled holders may rest on only five instants a second.
    let least = if report.views["lock-holder"].estimated { 0.65 } else { 0.9 };
    assert_at_least("the holder's share", recording.folded("lock-holder").share(holder), least);
    assert_eq!(recording.folded("lock-wait").under("*idle_worker").total(), 0);
    report
}

/// `locks.c deadlock`.
#[track_caller]
pub fn deadlock(report: &Report) {
    assert_eq!(report.deadlocks.len(), 1, "{:#?}", report.deadlocks);
    let cycle = &report.deadlocks[0].cycle;
    assert_eq!(cycle.len(), 2);
    for (function, lock) in [("cache_then_log", "log_lock"), ("log_then_cache", "cache_lock")] {
        let found = cycle.iter().any(|t| t.stack.has(function) && t.waits_for == lock);
        assert!(found, "{function} does not wait for {lock}: {cycle:#?}");
    }
    assert_eq!(report.findings[0].id, "deadlock");
}

/// The lines of `check` that are not `ok`.
pub fn limits(pid: u32) -> String {
    let text = run(stalltrace().args(["check", "-p", &pid.to_string()]));
    text.lines().filter(|line| !line.starts_with("ok")).collect()
}

/// The JSON, the summary and `check` all say that something essential is not seen, and why.
#[track_caller]
pub fn blind(recording: &Recording, pid: u32, aspect: &str, why: &[&str]) {
    assert_mentions(&recording.json().blind_to(aspect), why);
    assert_mentions(&limits(pid), why);
    let summary = recording.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_mentions(&summary, &[why, &["could not be recorded in full"]].concat());
}

/// For the scenario `at_rest` of `memory.c`: every figure is glibc's own.
#[track_caller]
pub fn heap_at_rest(report: &Report, truth: &Truth) {
    let memory = &report.memory[0];
    assert_eq!(memory.estimated, Some(false));
    let [heap, used] = ["arena", "used"].map(|name| truth[name] + truth["mapped"]);
    assert_eq!([memory.heap_bytes, memory.used_bytes], [Some(heap), Some(used)]);
    assert_eq!(
        [memory.mapped_bytes, memory.free_bytes, memory.fast_chunks, memory.fast_bytes],
        ["mapped", "free", "fast_chunks", "fast_bytes"].map(|name| Some(truth[name]))
    );
}
