//! Why memory grows, and what a heap holds, against the programs' own figures.

use stalltrace_tests::database::{MariaDb, Redis};
use stalltrace_tests::json::Report;
use stalltrace_tests::*;

#[test]
fn a_heap_under_churn_is_estimated() {
    for suite in ["bullseye", "trixie"] {
        let (recording, truth) = trace(
            &mut Target::spawn(Fixture::new("memory.c").on_glibc_of(suite).arg("churning")),
            &[],
        );
        let report = recording.json();
        let memory = &report.memory[0];
        assert_eq!(memory.estimated, Some(true));
        assert_within("free", memory.free_bytes.unwrap(), truth["free"], 0.05);
        assert_within("used", memory.used_bytes.unwrap(), truth["used"] + truth["mapped"], 0.05);
    }
}

/// Records a program until it has rested.
fn record_rest(target: &mut Target) -> Report {
    let tracer = Tracer::attach(target.pid(), &[]);
    target.go();
    target.stdout.until("rested");
    tracer.stop().json()
}

#[test]
fn a_trim_returns_what_was_said_and_ends_the_finding() {
    // The second leaves its chunks in the fastbins, too many to count.
    for shape in ["400:1000", "400:100"] {
        let mut target = Target::fixture("memory.c", &["fragmented", shape]);
        let report = record_rest(&mut target);
        assert_eq!(report.findings[0].id, "heap-fragmentation");
        assert_mentions(&report.findings[0].advice, &["malloc_trim(0)"]);
        report.assert_no_finding("memory-growth");
        let said = report.memory[0].trimmable_bytes.unwrap();
        assert_within("what a trim returns", said, target.work()["returned"], 0.15);

        let after = Tracer::attach(target.pid(), &["-d", "1"]).finish().json();
        assert_at_most(
            "what is left to trim",
            after.memory[0].trimmable_bytes.unwrap() as f64,
            10e6,
        );
        assert!(after.findings.iter().all(|finding| !finding.advice.contains("malloc_trim")));
    }
}

#[test]
fn a_backlog_is_found_before_its_pause() {
    let mut target = Target::fixture("memory.c", &["backlog", "7919"]);
    let report = record_rest(&mut target);
    assert_within("the backlog", report.memory[0].fast_chunks.unwrap(), 1_000_000, 0.05);
    assert_mentions(
        &report.finding("fastbin-consolidation").text,
        &["A pause is to come", "10 ms to 300 ms"],
    );
    assert!((10..300).contains(&(target.work()["pause_ns"] / 1_000_000)), "{:?}", target.truth());
}

fn record_leak(scenario: &str, flags: &str, seconds: &str) -> (Recording, Truth) {
    trace(
        &mut Target::start(&Fixture::new("memory.c").flags(flags).build(), &[scenario, seconds]),
        &[],
    )
}

fn assert_growth_says(scenario: &str, flags: &str, phrase: &str) {
    let report = record_leak(scenario, flags, "8").0.json();
    let finding = report.finding("memory-growth");
    assert_mentions(&finding.text, &[phrase]);
    assert!(
        !finding.text.contains("parse_request") && !finding.text.contains("refresh_cache"),
        "{finding:?}"
    );
}

#[test]
fn a_leak_of_zeros_is_named() {
    assert_growth_says("leak_zeros", "", "remember_session");
}

#[test]
fn a_leak_of_blocks_that_look_like_the_others_is_named() {
    assert_growth_says("leak_alike", "-ljemalloc", "remember_session");
}

#[test]
fn a_leak_that_is_still_written_to_is_named() {
    assert_growth_says("leak_written", "", "remember_session");
}

#[test]
fn a_leak_of_a_few_large_blocks_is_charged_to_the_caller_that_keeps_them() {
    let report = record_leak("leak_large", "", "10").0.json();
    assert_mentions(&report.finding("memory-growth").text, &["100% are from keep_snapshot"]);
}

#[test]
fn a_queue_that_falls_behind_is_no_leak() {
    let report = record_leak("lagging", "", "15").0.json();
    let finding = report.finding("memory-growth");
    assert_mentions(&finding.text, &["read_record", "freed later and later"]);
    assert_mentions(&finding.advice, &["Bound the queue"]);
}

#[test]
fn a_cache_of_steady_size_is_no_growth() {
    let report = record_leak("no_leak", "", "6").0.json();
    report.assert_no_finding("memory-growth");
    assert_eq!(report.views["heap-growth"].total, 0);
}

#[test]
fn growth_outside_the_heap_has_its_first_touch_and_its_time_to_the_limit() {
    let group = Cgroup::with_controller("memory");
    group.limit_memory(500);
    let mut target = Target::fixture("memory.c", &["warming", "5"]);
    group.add(target.pid());
    let report = trace(&mut target, &[]).0.json();
    assert_mentions(
        &report.finding("memory-growth").text,
        &["warm_pool", "limit of 500 MiB", "seconds"],
    );
    let memory = &report.memory[0];
    assert_within("its room", memory.room_bytes.unwrap() + memory.rss_end_bytes, 500 << 20, 0.05);
}

#[test]
fn statements_that_are_never_deallocated() {
    let db = MariaDb::start_with(&[], "--max-prepared-stmt-count=1000000");
    let tracer = Tracer::attach(db.0.pid(), &["-d", "20"]);
    let mut session = db.session();
    for batch in 0..1000 {
        for number in batch * 20..(batch + 1) * 20 {
            session.send_alone(&format!(
                "prepare s{number} from 'select c from sbtest1 where id = ? and k > 5'"
            ));
        }
        session.query("select count(*) from sbtest1 where id < 100");
        sleep_ms(17);
    }
    let report = tracer.finish().json();
    assert_eq!(report.findings[0].id, "memory-growth");
    assert_mentions(&report.findings[0].text, &["Prepared_statement"]);
}

#[test]
fn a_list_that_only_grows() {
    let db = Redis::start(&[]);
    let load = |options: &str| {
        let mut load = command("redis-benchmark", options.split(' '));
        Process::in_background(load.arg("-s").arg(db.0.dir().join("s.sock")))
    };
    let _loads = [load("-c 2 -l -t get"), load("-c 2 -n 100000000 -t rpush -d 200")];
    let report = Tracer::attach(db.0.pid(), &["-d", "12"]).finish().json();
    assert_eq!(report.findings[0].id, "memory-growth");
    assert_mentions(&report.findings[0].text, &["`RPUSH`"]);
    assert_at_least("its growth", report.memory[0].net_growth_bytes.unwrap() as f64, 10e6);
}
