//! Saved recordings, replayed into snapshots. `tests/captures/README.md` says how each was made.

use stalltrace_tests::incidents::{Diagnosis, INCIDENTS};
use stalltrace_tests::*;
use std::path::PathBuf;

fn capture(name: &str) -> PathBuf {
    root().join(format!("tests/captures/{name}.stall"))
}

fn report(name: &str, args: &[&str]) -> String {
    run(stalltrace().env("TZ", "UTC").arg("report").arg(capture(name)).args(args))
}

/// Makes a capture of a journal, as the recording did, and reports on it.
fn replay(name: &str, args: &[&str]) -> String {
    let (dir, journal) = (scratch(), root().join(format!("tests/journals/{name}.journal")));
    let capture = dir.path().join("replayed.stall");
    run(stalltrace().arg("replay").arg(journal).arg("-o").arg(&capture));
    run(stalltrace().env("TZ", "UTC").arg("report").arg(capture).args(args))
}

/// Keeps each snapshot beside its capture.
#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({
        snapshot_path => "../captures",
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, { insta::assert_snapshot!(name, text) });
}

#[test]
fn summaries() {
    for name in ["chain", "consolidation", "mariadb", "postgres"] {
        assert_snapshot(name, &report(name, &[]));
    }
}

#[test]
fn tables_of_one_view() {
    assert_snapshot("chain-locks", &report("chain", &["--view", "lock-wait"]));
    assert_snapshot("consolidation-paths", &report("consolidation", &["--view", "slow-path"]));
    assert_snapshot("after-tree", &report("after", &["--format", "tree"]));
}

#[test]
fn a_diff() {
    let mut diff = stalltrace();
    diff.args(["diff", "--per", "total"]).args([capture("before"), capture("after")]);
    assert_snapshot("diff", &run(&mut diff));
}

#[test]
fn a_file_of_format_1_still_gives_its_counts() {
    assert_eq!(std::fs::read(capture("before")).unwrap()[8..20], *b"STALLCAP\x01\0\0\0");
    let json: json::Report =
        serde_json::from_str(&report("before", &["--format", "json"])).unwrap();
    assert_eq!(json.views["alloc-calls"].total, 12_000);
    assert_eq!(json.views["alloc-bytes"].total, 12_000 * 64);
}

#[test]
fn every_view_of_a_database_has_one_total_in_folded_and_json() {
    for name in ["mariadb", "postgres"] {
        let json: json::Report =
            serde_json::from_str(&report(name, &["--format", "json"])).unwrap();
        assert!(json.views.len() >= 12);
        for (view, figures) in &json.views {
            let folded = Folded::parse(&report(name, &["--format", "folded", "--view", view]));
            assert_eq!(folded.total(), figures.total, "{name} {view}");
        }
    }
}

#[test]
fn journals_replay_to_their_summaries() {
    for name in ["demo", "deadlock", "mariadb-healthy-flat-out", "postgres-slow-transaction"] {
        insta::with_settings!({
            snapshot_path => "../journals",
            prepend_module_to_snapshot => false,
            omit_expression => true,
        }, { insta::assert_snapshot!(name, replay(name, &[])) });
    }
}

#[test]
fn the_journal_of_every_incident_gets_its_diagnosis() {
    let faults = INCIDENTS.iter().flat_map(|incident| {
        let diagnosis = Diagnosis::parse(&replay(incident.name, &["--format", "json"]));
        incident
            .expectation
            .grade(&diagnosis)
            .into_iter()
            .map(|fault| format!("{}: {fault}", incident.name))
    });
    assert_eq!(faults.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_slice_of_the_demo_has_the_holder_of_its_own_waits() {
    for quarter in 0..16 {
        let [from, to] = [quarter, quarter + 1].map(|quarter| format!("{}ms", 250 * quarter));
        let text = replay("demo", &["--from", &from, "--to", &to, "--format", "json"]);
        let report: json::Report = serde_json::from_str(&text).unwrap();
        let [waited_ns, held_ns] =
            ["lock-wait", "lock-holder"].map(|view| report.views[view].total);
        assert!(
            waited_ns > 0 && held_ns.abs_diff(waited_ns) < 100,
            "{from}: {held_ns} of {waited_ns}"
        );
        assert!(report.lock("cache_lock").holders[0].stack.has("flush_cache"), "{from}");
        assert!(!text.contains("before cache_lookup"), "{from}");
    }
}
