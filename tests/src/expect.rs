//! What is known of the test programs that run under several allocators, kernels and installs.

use crate::json::Report;
use crate::{
    Folded, Recording, Truth, assert_between, assert_mentions, assert_within, run, stalltrace,
};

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

/// A convoy's lock leads, with its holder, and with the waiting that the program measured. That
/// includes the time from each wake-up until the thread had a CPU.
#[track_caller]
pub fn convoy(recording: &Recording, truth: &Truth, waiter: &str, holder: &str) -> Report {
    let report = recording.json();
    let lock = report.locks.first().expect("no lock was reported");
    assert!(lock.waiters[0].stack.has(waiter), "{lock:#?}");
    assert!(lock.holders[0].stack.has(holder), "{lock:#?}");
    let queued = recording.folded("run-queue");
    let queued_ns = queued.filter(|stack| stack.has(waiter) || stack.has(holder)).total();
    assert_between(
        "wait for the lock",
        lock.wait_ns,
        truth["wait_ns"] - queued_ns,
        truth["wait_ns"],
    );
    assert_eq!(recording.folded("lock-wait").under("*idle_worker").total(), 0);
    report
}

/// `locks.c chain`: each holder's own wait is named, and explains its lock.
#[track_caller]
pub fn chain(report: &Report) {
    for (name, holder, blocker) in
        [("cache_lock", "evict_and_log", "log_lock"), ("log_lock", "rotate_log", "sleep")]
    {
        let lock = report.lock(name);
        assert!(lock.holders[0].stack.has(holder), "{lock:#?}");
        let cause = lock.holder_waits.first().expect("the holder's own wait is missing");
        assert_mentions(&cause.on, &[blocker]);
        assert_within(&format!("{blocker} in {name}"), cause.wait_ns, lock.wait_ns, 0.25);
    }
}

/// `switches.c` under the census. The kernel's counters give each thread's time off the CPU, however
/// few of its waits were sampled.
#[track_caller]
pub fn census_totals(recording: &Recording, truth: &Truth) {
    assert!(recording.json().views["off-cpu"].estimated, "the hooks never left");
    let total = |view| {
        Folded::parse(&recording.report(&["-f", "folded", "--view", view, "--thread", "rally"]))
            .total()
    };
    let off_cpu_ns = total("off-cpu") + total("run-queue");
    assert_within("the rally's time off the CPU", off_cpu_ns, truth["rally_off_cpu_ns"], 0.1);
    recording.folded("off-cpu").assert_has("rally;pass_turn");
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

/// Of `heap.c explicit_trim`.
pub fn explicit_trims(recording: &Recording, truth: &Truth) {
    let report = recording.json();
    let trim = report.slow_path("malloc_trim");
    assert_eq!((trim.status.as_str(), trim.calls), ("traced", truth["calls"]));
    assert!(report.slow_path("madvise").calls >= truth["calls"]);
    recording.folded("slow-path").assert_has("give_back;malloc_trim");
}

/// The scenario `held` of `connections.c`, whose sockets are unix ones if it was given a directory.
pub fn held_requests(report: &Report, truth: &Truth, directory: Option<&std::path::Path>) {
    let address = |name| match directory {
        Some(directory) => directory.join(name).display().to_string(),
        None => format!("127.0.0.1:{}", truth[name]),
    };
    assert_eq!(truth["stuck"], 6);
    let pid = truth["pid"] as u32;
    let clients: Vec<_> = (report.clients.iter().filter(|own| own.pid == pid))
        .map(|own| {
            (own.address.clone(), [own.connections, own.in_flight, own.backlog].map(f64::round))
        })
        .collect();
    assert_eq!(clients, [(address("front"), [8.0, 6.0, 0.0])]);
    let peers: Vec<_> = (report.peers.iter().filter(|own| own.pid == pid))
        .map(|own| (own.address.clone(), own.peer_pid, own.owed.round()))
        .collect();
    assert_eq!(peers, [(address("back"), Some(truth["stock"] as u32), 6.0)]);
}
