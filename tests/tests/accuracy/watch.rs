//! `stalltrace watch` saves each stall once, and counts what it saw.

use stalltrace_tests::database::{Postgres, Redis};
use stalltrace_tests::watch::{Watch, report_of};
use stalltrace_tests::*;
use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

fn prometheus(url: &str, dir: &std::path::Path) -> (Process, String) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let target = url.trim_start_matches("http://");
    let job = format!(
        "{{job_name: watch, scrape_interval: 1s, static_configs: [{{targets: ['{target}']}}]}}"
    );
    fs::write(dir.join("prometheus.yml"), format!("scrape_configs: [{job}]")).unwrap();
    let flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        &format!("--web.listen-address={address}"),
    ];
    (
        Process::spawn(command("prometheus", flags).current_dir(dir).stderr(Stdio::null())),
        format!("http://{address}"),
    )
}

#[test]
fn a_locked_table_is_saved_once_then_counted_and_reaches_prometheus() {
    let (db, dir) = (Postgres::start_with(&[], "-c fsync=off", 4), scratch());
    let _load = Process::in_background(&mut db.pgbench("-n -S -c 4 -T 600"));
    let mut watch = Watch::start(&kept::dir(), &["-p", &db.0.pid().to_string()]);
    let (_prometheus, url) = prometheus(&watch.url, dir.path());
    let mut session = db.session();
    let mut lock_table = || {
        session.query("begin");
        session.send_alone("lock table pgbench_accounts");
        sleep_ms(800);
        session.query("commit");
    };
    sleep_ms(10_000);
    lock_table();
    let report = report_of(&watch.line_with("lock-contention"));
    assert_eq!(
        (report.verdict.state.as_str(), report.findings[0].id.as_str()),
        ("stalled", "lock-contention")
    );
    assert_mentions(&report.findings[0].text, &["lock table pgbench_accounts"]);
    lock_table();
    assert_mentions(&watch.line_with("lock-contention"), &["Seen 2 times"]);

    sleep_ms(1500);
    let query = r#"stalltrace_lock_wait_seconds_total{lock=~".*relation.*"}"#;
    let answer = run(&mut command("promtool", ["query", "instant", &url, query]));
    let seconds: f64 =
        answer.split(' ').rev().nth(1).and_then(|word| word.parse().ok()).expect(&answer);
    assert_within("the wait in milliseconds", (seconds * 1e3) as u64, 2 * 4 * 800, 0.2);
    assert_eq!(watch.stop().len(), 1);
}

/// The length in a line such as `…, for 1.50 s: lock-contention: …`.
fn length_ms(line: &str) -> u64 {
    let words: Vec<_> = line.split_once(", for ").unwrap().1.split([' ', ':']).collect();
    (words[0].parse::<f64>().unwrap() * if words[1] == "s" { 1e3 } else { 1.0 }) as u64
}

#[test]
fn frequent_stalls_are_each_counted_with_their_lengths_and_the_first_is_saved() {
    let mut target = Target::fixture("outages.c", &["1500"]);
    let mut watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
    for _ in 0..5 {
        sleep_ms(4000);
        target.go();
    }
    let lines: Vec<_> = (0..5).map(|_| watch.line()).collect();
    lines.iter().for_each(|line| assert_within("its length", length_ms(line), 1500, 0.1));
    assert_mentions(&lines[4], &["Seen 5 times"]);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn a_long_stall_is_saved_while_it_lasts_and_again_with_its_end() {
    let mut target = Target::fixture("outages.c", &["25000"]);
    let mut watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
    target.go();
    assert_mentions(&watch.line(), &["so far", "Saved as"]);
    let last = watch.line();
    assert_within("its length", length_ms(&last), 25_000, 0.02);
    assert_mentions(&report_of(&last).findings[0].text, &["In the 25."]);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn a_healthy_server_gives_no_episode_idle_or_flat_out() {
    let db = Postgres::start_with(&[], "-c fsync=off", 4);
    let watch = Watch::ready(&kept::dir(), db.0.pid());
    let _load = Process::in_background(&mut db.pgbench("-n -S -c 8 -T 600"));
    sleep_ms(25_000);
    assert_eq!(watch.stop().len(), 0);
}

#[test]
fn a_frozen_event_loop_is_saved() {
    let db = Redis::start(&[]);
    run(&mut db.client("debug populate 2000000"));
    let mut gets = command("redis-benchmark", ["-c", "4", "-l", "-t", "get", "-s"]);
    let _load = Process::in_background(gets.arg(db.0.dir().join("s.sock")));
    let mut watch = Watch::ready(&kept::dir(), db.0.pid());
    run(&mut db.client("keys *nothing*"));
    let finding = &report_of(&watch.line()).findings[0];
    assert_eq!(finding.id, "event-loop-stall");
    assert_mentions(&finding.text, &["KEYS"]);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn a_consolidation_is_saved() {
    let mut target = Target::fixture("heap.c", &["pause_on_request"]);
    let mut watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
    sleep_ms(3000);
    target.go();
    let finding = &report_of(&watch.line()).findings[0];
    assert_eq!(finding.id, "fastbin-consolidation");
    assert_mentions(&finding.text, &["drop_all", "build_reply"]);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn a_renewal_keeps_the_window_and_leaks_nothing() {
    let mut target = Target::fixture("rates.c", &["calm", "600"]);
    target.go();
    let mut watch =
        Watch::start(&kept::dir(), &["-p", &target.pid().to_string(), "--renew-after", "1s"]);
    // Two recordings run for much of the time.
    let most_descriptors = |watch: &Watch| {
        let count = |_| {
            sleep_ms(100);
            fs::read_dir(format!("/proc/{}/fd", watch.process.pid())).unwrap().count()
        };
        (0..140).map(count).max().unwrap() as f64
    };
    let (before, after) = (most_descriptors(&watch), most_descriptors(&watch));
    let report = report_of(&watch.save());
    assert_mentions(&report.warnings.concat(), &["renewed itself"]);
    assert_eq!((report.processes.len(), report.memory.len()), (1, 1));
    assert_at_least("its seconds", report.duration_ns as f64 / 1e9, 27.0);
    let asleep_ns = report.views["off-cpu"].total;
    assert_within(
        "its sleep, four fifths of the time",
        asleep_ns,
        report.duration_ns * 4 / 5,
        0.06,
    );
    assert_at_most("its descriptors", after, before + 10.0);
    watch.stop();
}

/// Each recording has a watchdog, which is started before its probes are live and ends after them.
#[test]
fn a_stall_across_either_end_of_a_renewal_is_saved() {
    for watchdogs_after in [2, 1] {
        let mut target = Target::fixture("outages.c", &["500"]);
        let pid = target.pid().to_string();
        let dir = kept::dir().join(&pid);
        let mut watch = Watch::start(&dir, &["-p", &pid, "--renew-after", "10s"]);
        let watchdogs = |watch: &Watch| children_of(watch.process.pid()).len();
        wait_until("a second recording starts", || watchdogs(&watch) == 2);
        // The first ends at the next check, 5 s on.
        sleep_ms(if watchdogs_after == 1 { 4850 } else { 0 });
        assert_eq!(watchdogs(&watch), 2);
        target.go();
        sleep_ms(700);
        assert_eq!(watchdogs(&watch), watchdogs_after);
        let line = watch.line();
        assert_within("its length", length_ms(&line), 500, 0.15);
        assert_eq!(report_of(&line).findings[0].id, "lock-contention");
        assert_eq!(watch.stop().len(), 1);
    }
}

#[test]
fn a_profile_has_the_waiting_of_its_seconds() {
    let mut target = Target::fixture("locks.c", &["mutex_convoy", "60"]);
    target.go();
    let mut watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
    sleep_ms(3000);
    let top = watch.pprof_top("lock-wait?seconds=4");
    assert_mentions(&top, &["Duration: 4s"]);
    let total = top
        .lines()
        .find(|line| line.starts_with("Showing nodes"))
        .and_then(|line| line.rsplit(' ').nth(1));
    let total_ms: f64 = total.unwrap().trim_end_matches("ms").parse().unwrap();
    let report = report_of(&watch.save());
    let usual_ms = report.views["lock-wait"].total as f64 / report.duration_ns as f64 * 4000.0;
    assert_within("four seconds of waiting", total_ms as u64, usual_ms as u64, 0.2);
    watch.stop();
}
