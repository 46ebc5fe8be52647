//! Requests that are held for a whole recording, and the process that holds them.

use stalltrace_tests::json::Report;
use stalltrace_tests::top::Terminal;
use stalltrace_tests::traces::Text;
use stalltrace_tests::watch::{Watch, report_of};
use stalltrace_tests::*;
use std::fs;
use std::path::Path;

/// Long enough for the tracer to find the back end and follow it.
const SECONDS: &str = "3";

fn start(scenario: &str, directory: Option<&Path>) -> Target {
    let mut program = command(Fixture::new("connections.c").build(), [scenario, SECONDS]);
    Target::spawn(program.args(directory))
}

/// The pids of the report's processes, each with whether it was followed.
fn processes(report: &Report) -> Vec<(u64, bool)> {
    let mut all: Vec<_> =
        report.processes.iter().map(|own| (own.pid.into(), own.followed)).collect();
    all.sort_by_key(|(_, followed)| *followed);
    all
}

fn assert_follows(mut target: Target, directory: Option<&Path>) {
    let (recording, truth) = trace(&mut target, &[]);
    let report = recording.json();
    expect::held_requests(&report, &truth, directory);
    assert_eq!(processes(&report), [(truth["pid"], false), (truth["stock"], true)]);

    let own = recording.report(&["--format", "json", "--pid", &truth["stock"].to_string()]);
    let own: Report = serde_json::from_str(&own).unwrap();
    let clients = own.clients.iter().map(|own| (u64::from(own.pid), own.connections.round()));
    assert_eq!(clients.collect::<Vec<_>>(), [(truth["stock"], 6.0)]);

    let capture = unpack(recording.capture());
    assert!(capture.contains("ask_back_end"), "the capture's text cannot be searched");
    assert!(!capture.contains("PAYLOAD-MARKER"), "a payload is in the capture");
}

#[test]
fn held_over_tcp() {
    assert_follows(start("held", None), None);
}

#[test]
fn held_over_a_unix_socket() {
    let dir = scratch();
    assert_follows(start("held", Some(dir.path())), Some(dir.path()));
}

fn start_in_own_network(scenario: &str) -> Target {
    let mut unshare =
        command("unshare", ["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#]);
    Target::spawn(
        unshare.arg("sh").arg(Fixture::new("connections.c").build()).args([scenario, SECONDS]),
    )
}

#[test]
fn held_in_another_network_namespace() {
    assert_follows(start_in_own_network("held"), None);
}

#[test]
fn connections_that_are_not_accepted_are_the_backlog() {
    let (dir, scenario) = (scratch(), "held_and_queued");
    let targets = [
        ("tcp", start(scenario, None)),
        ("unix", start(scenario, Some(dir.path()))),
        ("namespace", start_in_own_network(scenario)),
    ];
    for (kind, mut target) in targets {
        let report = trace(&mut target, &["--no-follow"]).0.json();
        let backlogs: Vec<_> = report.clients.iter().map(|own| own.backlog.round()).collect();
        assert_eq!(backlogs, [3.0], "{kind}");
    }
}

#[test]
fn a_burst_that_overflows_the_backlog_is_counted() {
    let report = trace(&mut start("burst", None), &[]).0.json();
    assert_eq!(report.findings[0].id, "accept-backlog");
    assert_mentions(&report.findings[0].text, &["dropped 15 attempts", "room for 4"]);
}

#[test]
fn no_follow_names_the_peer_and_keeps_to_the_target() {
    let (recording, truth) = trace(&mut start("held", None), &["--no-follow"]);
    let report = recording.json();
    expect::held_requests(&report, &truth, None);
    assert_eq!(processes(&report), [(truth["pid"], false)]);
}

#[test]
fn top_and_watch_follow_too() {
    let target = start("held", None);
    let (pid, back_end) = (target.pid().to_string(), target.truth()["stock"]);
    let terminal = Terminal::top(&["-p", &pid]);
    terminal.await_line(&["peer-wait", "then"]);
    terminal.press(&["q"]);
    terminal.assert_restored(0);

    let mut watch = Watch::start(&kept::dir(), &["-p", &pid]);
    wait_until("it has followed", || {
        processes(&report_of(&watch.save())).contains(&(back_end, true))
    });
    watch.stop();
}

/// With `--exact` the target's own breakpoints stay in place, and both processes run the same files. Without
/// `--no-children` they would be host-wide, and so in every process.
#[test]
fn a_followed_process_gets_no_uprobe() {
    for flags in [&[][..], &["--exact", "--no-children"]] {
        let target = start("held", None);
        let back_end = target.truth()["stock"] as u32;
        let [own_text, text] = [target.pid(), back_end].map(Text::of);
        let tracer = Tracer::attach(target.pid(), flags);
        for _ in 0..150 {
            assert_eq!(text.changes(back_end), [0; 0], "{flags:?}");
            sleep_ms(20);
        }
        assert!(flags.is_empty() || !own_text.changes(target.pid()).is_empty());
        assert!(processes(&tracer.stop().json()).contains(&(back_end.into(), true)), "{flags:?}");
        // The kernel maps this at the first hit of a probe, and for good.
        let maps = fs::read_to_string(format!("/proc/{back_end}/maps")).unwrap();
        assert!(!maps.contains("[uprobes]"), "{maps}");
    }
}
