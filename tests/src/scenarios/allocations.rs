//! Allocations, page faults and CPU time that come too fast to be counted one by one.

use super::{Scenario, record, start};
use crate::*;

/// A steady load is estimated closely, inside its interval and inside the budget.
pub static STEADY: Scenario = Scenario {
    name: "windows-steady",
    record: || record("rates.c", &["steady", "10"]),
    check: |recording, truth| {
        let (report, calls) = (recording.json(), recording.folded("alloc-calls"));
        for (site, share) in [("six_tenths", 0.6), ("three_tenths", 0.3), ("one_tenth", 0.1)] {
            assert_at_most(&format!("error of {site}"), (calls.share(site) - share).abs(), 0.05);
        }
        let view = &report.views["alloc-calls"];
        assert_within("calls", view.total, truth["calls"], 0.25);
        let bytes = truth["calls"] / 10 * (6 * 64 + 3 * 200 + 500);
        assert_within("bytes", report.views["alloc-bytes"].total, bytes, 0.25);
        assert!(view.estimated && !view.lower_bound, "{view:?}");
        let json::Interval(low, Some(high)) = view.interval else { panic!("{view:?}") };
        assert!(
            view.interval.holds(truth["calls"]) && high < 2 * low,
            "{low} to {high}, for {truth}"
        );
        assert_eq!(report.overhead.budget, Some(0.02));
        assert_at_most("stated overhead", report.overhead.estimated, 0.02);
        assert_mentions(&recording.stdout, &["six_tenths", "estimate", "±"]);
    },
};

/// A tight loop ranks first with a true figure, the same wherever it shows, and is slowed within the budget.
pub static TIGHT: Scenario = Scenario {
    name: "windows-tight",
    record: || record("rates.c", &["tight", "8"]),
    check: |recording, truth| {
        let report = recording.json();
        let view = &report.views["alloc-calls"];
        assert_eq!(view.sites[0].name, "hot_loop");
        let json::Interval(low, Some(high)) = view.sites[0].interval else { panic!("{view:?}") };
        assert!(!view.lower_bound && high < 3 * low, "{view:?}");
        assert!(view.sites[0].interval.holds(truth["calls"]), "{view:?}, for {truth}");
        assert_eq!(recording.folded("alloc-calls").whole("hot_loop"), view.sites[0].value);
        let row =
            recording.stdout.lines().find(|line| line.contains("hot_loop") && line.contains('≤'));
        let figure = row.and_then(|row| row.split_whitespace().next()).unwrap();
        assert_mentions(&recording.report(&["--view", "alloc-calls", "-f", "svg"]), &[figure]);
        let finding = report.finding("allocation-churn");
        assert_mentions(&finding.text, &["hot_loop"]);
        assert!(!finding.advice.is_empty());
        let lost = truth["probed_ns"] as f64 / truth["elapsed_ns"] as f64;
        assert_at_most("time lost to probes", lost, 0.02);
    },
};

/// CPU samples split the time as the program measured it.
pub static CPU: Scenario = Scenario {
    name: "samples-cpu",
    record: || record("rates.c", &["phases", "5"]),
    check: |recording, truth| {
        let (cpu, in_allocator) = (recording.folded("cpu"), recording.folded("alloc-time"));
        assert_within("compute", cpu.whole("phases;compute"), truth["compute_ns"], 0.25);
        assert_within("shuffle", cpu.whole("phases;shuffle_blocks"), truth["allocate_ns"], 0.25);
        assert_within("allocator", in_allocator.total(), truth["allocate_ns"], 0.25);
        in_allocator.assert_share("shuffle_blocks", 0.99);
        in_allocator.assert_has("shuffle_blocks;malloc;_int_malloc");
        in_allocator.assert_has("shuffle_blocks;free;_int_free*");
    },
};

/// A storm of page faults is estimated inside the budget.
pub static FAULTS: Scenario = Scenario {
    name: "samples-faults",
    record: || record("faults.c", &["storm", "10"]),
    check: |recording, truth| {
        let (report, faults) = (recording.json(), recording.folded("page-faults"));
        assert!(report.views["page-faults"].estimated);
        assert_within("faults", faults.whole("main;storm"), truth["faults"], 0.15);
        assert_at_most("error of a share", (faults.share("five_pages") - 5.0 / 21.0).abs(), 0.08);
        assert_at_most("stated overhead", report.overhead.estimated, 0.02);
    },
};

/// A heap that grows and shrinks has its site and its settings.
pub static TRIM: Scenario = Scenario {
    name: "heap-trim",
    record: || record("heap.c", &["grow_and_shrink", "3"]),
    check: |recording, truth| {
        let report = recording.json();
        assert!(report.slow_path("brk").calls >= truth["calls"]);
        let finding = report.finding("heap-trim");
        assert_mentions(&finding.text, &["handle_batch"]);
        assert_mentions(&finding.advice, &["trim_threshold", "mmap_threshold"]);
        recording.folded("slow-path").assert_share("handle_batch", 0.9);
        let faults = recording.folded("page-faults").whole("handle_batch");
        assert_within("page faults", faults, truth["faults"], 0.25);
    },
};

pub static LEAK: Scenario = Scenario {
    name: "leak",
    record: || record("memory.c", &["leak", "20"]),
    check: names_the_leak,
};

pub static LEAK_ON_JEMALLOC: Scenario = Scenario {
    name: "leak-on-jemalloc",
    record: || {
        trace(&mut start(Fixture::new("memory.c").flags("-ljemalloc"), &["leak", "20"]).0, &[])
    },
    check: names_the_leak,
};

/// It is told from temporaries and from a cache.
fn names_the_leak(recording: &Recording, truth: &Truth) {
    let report = recording.json();
    let finding = &report.findings[0];
    assert_eq!(finding.id, "memory-growth");
    assert_mentions(&finding.text, &["remember_session", "At that rate it reaches"]);
    assert!(
        !finding.text.contains("parse_request") && !finding.text.contains("refresh_cache"),
        "{finding:?}"
    );
    let rate = report.memory[0].growth_bytes_per_s.unwrap() as u64;
    assert_within("its rate", rate, truth["bytes_per_s"], 0.1);
    let stayed = recording.folded("heap-growth").whole("remember_session");
    assert_within("what stayed", stayed, 20 * truth["bytes_per_s"], 0.3);
}

/// Every event of the program that the tests of the page read.
pub static SHOWCASE: Scenario = Scenario {
    name: "showcase",
    record: || trace(&mut start(Fixture::new("showcase.c"), &["phases"]).0, &["--exact"]),
    check: |recording, _| {
        expect::sites(
            recording,
            &[("phases;early", 1000, 48_000), ("phases;late", 3000, 144_000)],
            1,
        );
        let report = recording.json();
        let lock = report.lock("cache_lock");
        assert!(
            lock.waiters[0].stack.has("lookup") && lock.holders[0].stack.has("evict"),
            "{lock:#?}"
        );
        assert_eq!(lock.waits, 10);
    },
};
