//! Debian's own MariaDB, PostgreSQL and Redis under load, recorded with default flags.

use stalltrace_tests::database::{MariaDb, Postgres, Redis};
use stalltrace_tests::*;
use std::process::{Command, Stdio};

fn record_under(load: &mut Command, pid: u32, seconds: &str) -> Recording {
    let mut load = Process::in_background(load.stderr(Stdio::null()));
    sleep_ms(1000);
    let recording = Tracer::attach(pid, &["-d", seconds]).finish();
    assert!(load.is_alive(), "the load ended early");
    recording
}

#[test]
fn postgres_calls_show_the_blocked_statement() {
    calls::blocked_statement(&[]);
}

#[test]
fn mariadb_under_sysbench_has_whole_stacks() {
    let db = MariaDb::start(&[]);
    let mut load = db.sysbench("oltp_read_only");
    let recording = record_under(load.args(["--threads=8", "--time=0", "run"]), db.0.pid(), "10");
    recording.assert_complete(0.99);
    let calls = recording.folded("alloc-calls");
    calls.assert_share("my_malloc;malloc", 0.5);
    calls.assert_share("dispatch_command", 0.95);

    let summary = &recording.stdout;
    assert!(summary.lines().count() <= 50, "more than one screen:\n{summary}");
    assert!(recording.json().views["alloc-calls"].sites.iter().all(|site| site.name != "malloc"));
    assert_mentions(&format!("{summary}{}", recording.stderr), &["dbgsym|build id"]);
}

#[test]
fn postgres_with_hundreds_of_backends_has_whole_stacks() {
    for clients in ["-c 300 --select-only", "-c 8 --connect"] {
        let db = Postgres::start(&[]);
        let mut load = db.pgbench(&format!("{clients} -j 2 -T 600"));
        let recording = record_under(&mut load, db.0.pid(), "8");
        assert_at_least("backends", recording.json().processes.len() as f64, 300.0);
        recording.assert_complete(0.99);
        for view in ["alloc-calls", "page-faults", "off-cpu"] {
            recording.folded(view).assert_share("PostmasterMain", 0.95);
        }
    }
}

#[test]
fn postgres_lwlocks_are_named() {
    let db = Postgres::start(&[]);
    let mut load = db.pgbench("-c 8 -j 2 -T 600 --builtin simple-update");
    load.env("PGOPTIONS", "-c synchronous_commit=on");
    let report = record_under(&mut load, db.0.pid(), "3").json();
    let lock = report.lock("WALWrite");
    assert_eq!(lock.kind, "postgres-lwlock");
    assert!(lock.holders[0].stack.has("LWLockRelease"), "{lock:#?}");
}

#[test]
fn redis_has_whole_stacks_without_frame_pointers() {
    let db = Redis::start(&[]);
    let recording = record_under(&mut db.benchmark(100_000_000), db.0.pid(), "5");
    assert_mentions(recording.json().processes[0].allocator.as_ref().unwrap(), &["jemalloc"]);
    recording.assert_complete(0.99);
    recording.folded("alloc-calls").assert_share("main;aeMain", 0.99);
}

/// The truth is what each query makes under `--exact`, times the server's own count of queries.
#[test]
fn mariadbs_many_short_consolidations_are_counted_and_raise_no_alarm() {
    let db = MariaDb::start(&[]);
    let _load =
        Process::in_background(&mut db.repeat("select count(*) from information_schema.columns"));
    sleep_ms(1000);
    let record = |flags: &[&str]| {
        let (tracer, before) = (Tracer::attach(db.0.pid(), flags), db.status("Com_select"));
        (tracer.finish().json(), db.status("Com_select") - before)
    };
    let (sampled, queries) = record(&["-d", "15"]);
    sampled.assert_no_finding("fastbin-consolidation");
    let (exact, exact_queries) = record(&["-d", "3", "--exact", "--only", "alloc"]);
    let truth = exact.slow_path("malloc_consolidate").calls * queries / exact_queries;
    let interval = &sampled.slow_path("malloc_consolidate").calls_interval;
    assert!(interval.holds(truth), "{interval:?}, for {truth}");
    // They come in bursts, of which a window sees one or none.
    let ratio = sampled.slow_path("malloc_consolidate").calls as f64 / truth as f64;
    assert_at_most("the factor by which their count is off", ratio.max(1.0 / ratio), 3.0);
}
