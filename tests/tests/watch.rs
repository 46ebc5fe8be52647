//! `stalltrace watch`: what it saves, what it outlives, and what it serves.

use stalltrace_tests::database::{Postgres, Redis};
use stalltrace_tests::watch::{Watch, captures_in, report_of};
use stalltrace_tests::*;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

fn in_background(load: &mut Command) -> Process {
    Process::spawn(load.stdout(Stdio::null()))
}

/// The next line that has this text. A busy machine can add an episode of its own.
fn line_with(watch: &mut Watch, text: &str) -> String {
    std::iter::repeat_with(|| watch.line()).find(|line| line.contains(text)).unwrap()
}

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
    let _load = in_background(&mut db.pgbench("-n -S -c 4 -T 600"));
    let mut watch = Watch::start(dir.path(), &["-p", &db.0.pid().to_string()]);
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
    let report = report_of(&line_with(&mut watch, "lock-contention"));
    assert_eq!(
        (report.verdict.state.as_str(), report.findings[0].id.as_str()),
        ("stalled", "lock-contention")
    );
    assert_mentions(&report.findings[0].text, &["lock table pgbench_accounts"]);
    lock_table();
    assert_mentions(&line_with(&mut watch, "lock-contention"), &["Seen 2 times"]);

    sleep_ms(1500);
    let query = r#"stalltrace_lock_wait_seconds_total{lock=~".*relation.*"}"#;
    let answer = run(&mut command("promtool", ["query", "instant", &url, query]));
    let seconds: f64 =
        answer.split(' ').rev().nth(1).and_then(|word| word.parse().ok()).expect(&answer);
    assert_within("the wait in milliseconds", (seconds * 1e3) as u64, 2 * 4 * 800, 0.2);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn a_frozen_event_loop_is_saved() {
    let (db, dir) = (Redis::start(&[]), scratch());
    run(&mut db.client("debug populate 2000000"));
    let mut gets = command("redis-benchmark", ["-c", "4", "-l", "-t", "get", "-s"]);
    let _load = in_background(gets.arg(db.0.dir().join("s.sock")));
    let mut watch = Watch::ready(dir.path(), db.0.pid());
    run(&mut db.client("keys *nothing*"));
    let finding = &report_of(&watch.line()).findings[0];
    assert_eq!(finding.id, "event-loop-stall");
    assert_mentions(&finding.text, &["KEYS"]);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn a_consolidation_is_saved() {
    let (mut target, dir) = (Target::fixture("heap.c", &["pause_on_request"]), scratch());
    let mut watch = Watch::start(dir.path(), &["-p", &target.pid().to_string()]);
    sleep_ms(3000);
    target.go();
    let finding = &report_of(&watch.line()).findings[0];
    assert_eq!(finding.id, "fastbin-consolidation");
    assert_mentions(&finding.text, &["drop_all", "build_reply"]);
    assert_eq!(watch.stop().len(), 1);
}

#[test]
fn it_outlives_a_restart_and_saves_the_end() {
    let (programs, dir) = (scratch(), scratch());
    let name = format!("phoenix{}", std::process::id());
    fs::copy(Fixture::new("memory.c").build(), programs.path().join(&name)).unwrap();
    let start = || Target::start(&programs.path().join(&name), &["warming", "60"]);
    let group = Cgroup::with_controller("memory");
    group.limit_memory(70);
    let mut first = start();
    group.add(first.pid());
    let mut watch = Watch::start(&dir.path().join("new/dir"), &["-n", &name]);
    first.go();
    let line = line_with(&mut watch, "ended");
    assert_mentions(&line, &["OOM killer"]);
    assert_mentions(&report_of(&line).finding("memory-growth").text, &["warm_pool"]);
    watch.stderr.until("Waiting");
    assert_mentions(&watch.get("/metrics").1, &["stalltrace_target_up 0"]);

    let second = start();
    watch.stderr.until("Tracing");
    sleep_ms(1000);
    assert_eq!(report_of(&watch.save()).processes[0].pid, second.pid());
    watch.stop();
}

#[test]
fn a_launched_command_gives_its_status() {
    let dir = scratch();
    let mut watch = Watch::start(dir.path(), &["--", "sh", "-c", "sleep 1; exit 7"]);
    assert_mentions(&watch.line(), &["the target ended"]);
    assert_eq!(watch.process.wait().code(), Some(7));
}

#[test]
fn a_renewal_keeps_the_window_and_leaks_nothing() {
    let (mut target, dir) = (Target::fixture("rates.c", &["calm", "600"]), scratch());
    target.go();
    let mut watch =
        Watch::start(dir.path(), &["-p", &target.pid().to_string(), "--renew-after", "1s"]);
    let descriptors =
        |watch: &Watch| fs::read_dir(format!("/proc/{}/fd", watch.process.pid())).unwrap().count();
    sleep_ms(3000);
    let before = descriptors(&watch);
    sleep_ms(14_000);
    let report = report_of(&watch.save());
    assert_mentions(&report.warnings.concat(), &["renewed itself"]);
    assert_eq!((report.processes.len(), report.memory.len()), (1, 1));
    assert_at_least("its seconds", report.duration_ns as f64 / 1e9, 16.0);
    // It sleeps for four fifths of the time. Each recording lasts 2 s, and the gap after it about one.
    let asleep_s = report.views["off-cpu"].total as f64 / 1e9;
    assert_at_least("its sleep, in more than three recordings", asleep_s, 3.0 * 2.0 * 0.8);
    assert_at_most("its sleep", asleep_s, 0.85 * report.duration_ns as f64 / 1e9);
    assert_at_most("its descriptors", descriptors(&watch) as f64, before as f64 + 10.0);
    watch.stop();
}

#[test]
fn only_its_own_oldest_files_go_and_a_full_disk_costs_only_captures() {
    let (target, dir) = (Target::fixture("rates.c", &["calm", "600"]), scratch());
    lab::enter();
    let disk = dir.path().join("disk");
    fs::create_dir(&disk).unwrap();
    lab::mount_tmpfs(&disk, "4m");
    let strangers = ["watch-20200101-000000-keep.stall", "notes.html"].map(|name| disk.join(name));
    strangers.iter().for_each(|path| fs::write(path, vec![0; 500_000]).unwrap());
    let mut watch = Watch::start(&disk, &["-p", &target.pid().to_string(), "--max-size", "300k"]);
    let lines: Vec<String> = (0..12).map(|_| watch.save()).collect();
    let sizes = fs::read_dir(&disk).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len());
    assert_at_most("its files", sizes.sum::<u64>() as f64 - 1e6, 300.0 * 1024.0);
    assert!(strangers.iter().all(|path| path.exists()) && captures_in(&disk).len() < 12);
    report_of(&lines[11]);

    fs::write(disk.join("filler"), vec![1; 4 << 20]).unwrap_err();
    assert_mentions(&watch.save(), &["Not saved"]);
    watch.stderr.until("warning: cannot write");
    fs::remove_file(disk.join("filler")).unwrap();
    report_of(&watch.save());
    assert_mentions(&watch.get("/metrics").1, &[r#"captures_total{outcome="lost"} 1"#]);
    watch.stop();
    run(command("umount", [&disk]).arg("-l"));
}

#[test]
fn the_server_gives_metrics_and_profiles_beside_clients_that_misbehave() {
    let (mut target, dir) = (Target::fixture("locks.c", &["mutex_convoy", "60"]), scratch());
    target.go();
    let mut watch = Watch::start(dir.path(), &["-p", &target.pid().to_string()]);
    let address = watch.url.trim_start_matches("http://").to_owned();
    assert!(address.starts_with("127.0.0.1:"));
    let mut slow: Vec<_> = (0..20).map(|_| TcpStream::connect(&address).unwrap()).collect();
    slow.iter_mut().for_each(|client| client.write_all(b"GET /met").unwrap());
    sleep_ms(3000);

    let profile = format!("{}/debug/pprof/lock-wait?seconds=4", watch.url);
    let mut pprof =
        command("go", ["tool", "pprof", "-top", "-unit=ms", "-symbolize=none", &profile]);
    let top = run(pprof.env("PPROF_TMPDIR", dir.path()).env("NO_PROXY", "127.0.0.1"));
    assert_mentions(&top, &["Type: lock_wait", "Duration: 4s", "lookup"]);
    let total = top
        .lines()
        .find(|line| line.starts_with("Showing nodes"))
        .and_then(|line| line.rsplit(' ').nth(1));
    let total_ms: f64 = total.unwrap().trim_end_matches("ms").parse().unwrap();
    let report = report_of(&watch.save());
    let usual_ms = report.views["lock-wait"].total as f64 / report.duration_ns as f64 * 4000.0;
    assert_within("four seconds of waiting", total_ms as u64, usual_ms as u64, 0.2);

    let (status, metrics) = watch.get("/metrics");
    assert_eq!(status, 200);
    assert_mentions(
        &metrics,
        &[r#"stalltrace_lock_wait_seconds_total{lock="cache_lock"}"#, "stalltrace_memory_bytes"],
    );
    fs::write(dir.path().join("metrics"), metrics).unwrap();
    run(command("sh", ["-c", "promtool check metrics <metrics"]).current_dir(&dir));
    let long = format!("/metrics?{}", "x".repeat(20_000));
    for (path, status) in [
        ("/", 404),
        ("/debug/pprof/cpu?seconds=0", 400),
        ("/debug/pprof/cpu?seconds=301", 400),
        (&long, 431),
    ] {
        assert_eq!(watch.get(path).0, status, "{path:.40}");
    }
    watch.stop();
}

#[test]
fn wrong_flags_name_their_remedy() {
    let (dir, taken) = (scratch(), TcpListener::bind("127.0.0.1:0").unwrap());
    let target = Target::fixture("rates.c", &["calm", "1"]);
    let port = taken.local_addr().unwrap().port().to_string();
    for (flags, status, phrase) in [
        (["--keep", "2h"], 2, "from 10s to 30m"),
        (["--max-size", "500"], 2, "500M"),
        (["--listen", "99999"], 2, "HOST:PORT"),
        (["--listen", &port], 1, "another address"),
    ] {
        let mut watch = stalltrace();
        watch.args(["watch", "-p", &target.pid().to_string(), "--dir"]).arg(dir.path()).args(flags);
        assert_fails(&mut watch, status, &[phrase]);
    }
}
