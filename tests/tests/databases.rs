//! Debian's own MariaDB, PostgreSQL and Redis under load, recorded with default flags.

use stalltrace_tests::database::{MariaDb, Postgres, Redis, Session};
use stalltrace_tests::*;
use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::Instant;

fn in_background(load: &mut Command) -> Process {
    let load = Process::spawn(load.stdout(Stdio::null()).stderr(Stdio::null()));
    sleep_ms(1000);
    load
}

fn record_under(load: &mut Command, pid: u32, seconds: &str) -> Recording {
    let mut load = in_background(load);
    let recording = Tracer::attach(pid, &["-d", seconds]).finish();
    assert!(load.is_alive(), "the load ended early");
    recording
}

/// One session holds a lock for 2 s while another wants it. Returns how long that one waited.
fn block_for_two_seconds(
    holder: &mut Session,
    take: &str,
    waiter: &mut Session,
    want: &str,
) -> u64 {
    holder.query(&format!("begin; {take}"));
    let start = Instant::now();
    waiter.send(want);
    sleep_ms(2000);
    holder.send("commit");
    waiter.receive();
    let wait_ns = start.elapsed().as_nanos() as u64;
    holder.receive();
    wait_ns
}

#[test]
fn mariadb_under_sysbench_has_whole_stacks() {
    let db = MariaDb::start(&[]);
    let checked = run(stalltrace().args(["check", "-p", &db.0.pid().to_string()]));
    assert_mentions(&checked, &["not seen in MariaDB: who took a lock"]);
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
fn mariadbs_many_short_consolidations_raise_no_alarm() {
    let db = MariaDb::start(&[]);
    let mut load = db.repeat("select count(*) from information_schema.columns");
    // They come in bursts, which the few windows of a short recording can all miss.
    let report = record_under(&mut load, db.0.pid(), "15").json();
    let path = report.slow_path("malloc_consolidate");
    assert!(["traced", "sampled"].contains(&path.status.as_str()) && path.calls > 3000, "{path:?}");
    report.assert_no_finding("fastbin-consolidation");
}

#[test]
fn mariadbs_row_and_metadata_locks_are_lock_waits() {
    let db = MariaDb::start(&[]);
    let (mut holder, mut waiter) = (db.session(), db.session());
    // On the updated table, InnoDB's purge would queue for the metadata lock as well.
    holder.query("create table aside (k int)");
    let tracer = Tracer::attach(db.0.pid(), &[]);
    let update = "update sbtest1 set k = k + 1 where id = 1";
    let row_ns = block_for_two_seconds(&mut holder, update, &mut waiter, update);
    let (read, alter) = ("select k from aside", "alter table aside comment 'altered'");
    let metadata_ns = block_for_two_seconds(&mut holder, read, &mut waiter, alter);
    let report = tracer.stop().json();
    for (kind, wait_ns) in [("innodb-row", row_ns), ("metadata", metadata_ns)] {
        let lock = report.lock_of_kind(kind);
        assert_within(kind, lock.wait_ns, wait_ns, 0.1);
        assert_eq!(lock.holders[0].pid, Some(db.0.pid()));
        assert!(lock.holders[0].stack.has("mysql_execute_command"), "{lock:#?}");
    }
}

#[test]
fn postgres_row_and_table_locks_are_named_with_the_holders_pid() {
    let db = Postgres::start(&[]);
    let mut holder = db.session();
    let holder_pid = holder.query("select pg_backend_pid()")[0].parse().ok();
    let tracer = Tracer::attach(db.0.pid(), &[]);
    // This backend starts after the attach.
    let mut waiter = db.session();
    waiter.query("select 1");
    let update = "update pgbench_branches set bbalance = bbalance + 1";
    let row_ns = block_for_two_seconds(&mut holder, update, &mut waiter, update);
    let table_ns = block_for_two_seconds(&mut holder, "lock pgbench_branches", &mut waiter, update);
    let report = tracer.stop().json();
    for (name, wait_ns) in [("transactionid", row_ns), ("relation", table_ns)] {
        let lock = report.lock(name);
        assert_eq!((lock.kind.as_str(), lock.holders[0].pid), ("postgres-lock", holder_pid));
        assert!(lock.holders[0].stack.has("LockReleaseAll"), "{lock:#?}");
        assert_within(name, lock.wait_ns, wait_ns, 0.1);
        // The deadlock timeout splits it into several sleeps.
        assert_within("as one wait", lock.max_wait_ns, wait_ns, 0.1);
    }
}

#[test]
fn postgres_under_pgbench_agrees_with_pg_stat_activity() {
    let db = Postgres::start(&[]);
    let mut observer = db.session();
    let _load = in_background(&mut db.pgbench("-c 8 -j 2 -T 600"));
    let tracer = Tracer::attach(db.0.pid(), &[]);
    let mut sampled = HashMap::<String, f64>::new();
    for _ in 0..300 {
        let waiting = "select wait_event from pg_stat_activity where wait_event_type like '%Lock'";
        for event in observer.query(waiting) {
            *sampled.entry(event).or_default() += 1.0;
        }
        sleep_ms(20);
    }
    let recording = tracer.stop();
    recording.assert_complete(0.99);

    let (report, samples) = (recording.json(), sampled.values().sum::<f64>());
    let leader = sampled.iter().max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
    assert_eq!(&report.locks[0].name, leader);
    for (name, count) in sampled.iter().filter(|(_, count)| **count > 0.05 * samples) {
        let share = report.lock(name).wait_ns as f64 / report.views["lock-wait"].total as f64;
        assert_at_most(&format!("difference for {name}"), (share - count / samples).abs(), 0.1);
    }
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
