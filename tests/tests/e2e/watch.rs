//! `stalltrace watch`: what it saves, what it outlives, and what it serves.

use stalltrace_tests::watch::{Watch, captures_in, report_of};
use stalltrace_tests::*;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};

#[test]
fn it_outlives_a_restart_and_saves_the_end() {
    let programs = scratch();
    let name = format!("phoenix{}", std::process::id());
    fs::copy(Fixture::new("memory.c").build(), programs.path().join(&name)).unwrap();
    let start = || Target::start(&programs.path().join(&name), &["warming", "60"]);
    let group = Cgroup::with_controller("memory");
    group.limit_memory(70);
    let mut first = start();
    group.add(first.pid());
    let mut watch = Watch::start(&kept::dir().join("new/dir"), &["-n", &name]);
    first.go();
    let line = watch.line_with("ended");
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

/// The shortest window, so that looks are never far apart.
const KEEP: [&str; 2] = ["--keep", "10s"];

/// Has all threads of `outages.c` stall once, and gives the watch's line.
fn stall(target: &mut Target, watch: &mut Watch) -> String {
    target.go();
    let line = watch.line_with("lock-contention");
    assert_mentions(&line, &["config_lock"]);
    line
}

#[test]
fn each_stall_is_counted_from_the_start_and_a_removed_directory_is_made_again() {
    let (mut target, dir) = (Target::fixture("outages.c", &["1500"]), kept::dir().join("dir"));
    let pid = target.pid().to_string();
    let mut watch = Watch::start(&dir, &[&KEEP[..], &["-p", &pid]].concat());
    let counter = |count| format!("episodes_total{{finding=\"lock-contention\"}} {count}\n");
    assert_mentions(&watch.get("/metrics").1, &[&counter(0), r#"{finding="deadlock"} 0"#]);

    let report = report_of(&stall(&mut target, &mut watch));
    assert_mentions(&report.finding("lock-contention").text, &["config_lock"]);
    assert_mentions(&stall(&mut target, &mut watch), &["Seen 2 times"]);
    fs::remove_dir_all(&dir).unwrap();
    report_of(&stall(&mut target, &mut watch));
    assert_mentions(&watch.get("/metrics").1, &[&counter(3)]);
    watch.stop();
}

#[test]
fn a_stall_that_is_under_way_at_the_start_is_saved_at_the_end() {
    let mut target = Target::fixture("outages.c", &["600000"]);
    target.go();
    target.stdout.until("stalled");
    let mut watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
    wait_until("it has seen the stall", || watch.get("/metrics").1.contains("config_lock"));
    watch.process.signal(libc::SIGTERM);
    let line = watch.line_with("lock-contention");
    assert_mentions(&line, &["so far"]);
    assert_eq!(report_of(&line).verdict.state, "stalled");
    assert!(watch.process.wait().success());
}

#[test]
fn one_of_two_processes_of_a_name_crashes_and_is_traced_again() {
    let programs = scratch();
    let name = format!("twin{}", std::process::id());
    fs::copy(Fixture::new("outages.c").build(), programs.path().join(&name)).unwrap();
    let start = || Target::start(&programs.path().join(&name), &["1500"]);
    let (_survivor, mut first) = (start(), start());
    let mut watch = Watch::start(&kept::dir(), &[&KEEP[..], &["-n", &name]].concat());
    let has = |report: json::Report, pid| report.processes.iter().any(|own| own.pid == pid);

    first.process.signal(libc::SIGKILL);
    first.process.wait();
    let mut second = start();
    let line = watch.line_with(&format!("{name} (pid {}) ended", first.pid()));
    assert!(has(report_of(&line), first.pid()));
    wait_until("the new one is traced", || has(report_of(&watch.save()), second.pid()));
    assert!(has(report_of(&stall(&mut second, &mut watch)), second.pid()));
    watch.stop();
}

/// Any other mode that stops the watch has systemd kill what is left as soon as the watch has died.
#[test]
fn the_unit_of_the_manual_leaves_the_watchdog_to_end_by_itself() {
    let manual = fs::read_to_string(root().join("docs/watch.md")).unwrap();
    let modes: Vec<_> = manual.lines().filter_map(|line| line.strip_prefix("KillMode=")).collect();
    assert_eq!(modes, ["process"]);

    let target = Target::fixture("outages.c", &["1"]);
    for number in [libc::SIGTERM, libc::SIGKILL] {
        let mut watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
        let children = children_of(watch.process.pid());
        assert!(!children.is_empty());
        watch.process.signal(number);
        watch.process.wait();
        // A zombie has no program.
        let runs = |pid: &u32| fs::read_link(format!("/proc/{pid}/exe")).is_ok();
        wait_until("the watchdog has ended", || !children.iter().any(runs));
    }
}

#[test]
fn a_launched_command_gives_its_status() {
    let mut watch = Watch::start(&kept::dir(), &["--", "sh", "-c", "sleep 1; exit 7"]);
    watch.line_with("the target ended");
    assert_eq!(watch.process.wait().code(), Some(7));
}

#[test]
fn a_renewal_keeps_the_window_and_says_so() {
    let (mut target, dir) = (Target::fixture("rates.c", &["calm", "600"]), kept::dir());
    target.go();
    let mut watch = Watch::start(&dir, &["-p", &target.pid().to_string(), "--renew-after", "1s"]);
    wait_until("it has renewed itself", || {
        sleep_ms(500);
        let report = report_of(&watch.save());
        assert_eq!((report.processes.len(), report.memory.len()), (1, 1));
        report.warnings.concat().contains("renewed itself")
    });
    watch.stop();
}

#[test]
fn only_its_own_oldest_files_go_and_a_full_disk_costs_only_captures() {
    let (target, dir) = (Target::fixture("rates.c", &["calm", "600"]), scratch());
    lab::enter();
    let disk = dir.path().join("disk");
    fs::create_dir(&disk).unwrap();
    lab::mount_tmpfs(&disk, "4m");
    let strangers =
        ["watch-20200101-000000.stall", "watch-20200101-000000.html"].map(|name| disk.join(name));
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
    let watch = Watch::start(&kept::dir(), &["-p", &target.pid().to_string()]);
    let address = watch.url.trim_start_matches("http://").to_owned();
    assert!(address.starts_with("127.0.0.1:"));
    let mut slow: Vec<_> = (0..20).map(|_| TcpStream::connect(&address).unwrap()).collect();
    slow.iter_mut().for_each(|client| client.write_all(b"GET /met").unwrap());

    let top = watch.pprof_top("lock-wait?seconds=2");
    assert_mentions(&top, &["Type: lock_wait", "lookup"]);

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
