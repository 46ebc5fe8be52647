//! The captures that releases saved open, whole. `tests/captures/README.md` says how each was made.

use serde_json::Value;
use stalltrace_tests::*;
use std::fs;
use std::path::PathBuf;

fn capture(name: &str) -> PathBuf {
    root().join(format!("tests/captures/{name}.stall"))
}

fn report(name: &str, args: &[&str]) -> String {
    let mut report = stalltrace();
    report.current_dir(root().join("tests/captures")).env("TZ", "UTC");
    run(report.arg("report").arg(format!("{name}.stall")).args(args))
}

/// Keeps each snapshot beside its capture.
#[track_caller]
fn assert_snapshot(name: &str, text: &str) {
    insta::with_settings!({
        snapshot_path => "../../captures",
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
    assert_eq!(fs::read(capture("before")).unwrap()[8..20], *b"STALLCAP\x01\0\0\0");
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

/// An object of today's may have more keys.
fn assert_holds(today: &Value, released: &Value, path: &str) {
    match (today, released) {
        (_, Value::Object(fields)) => fields
            .iter()
            .for_each(|(key, value)| assert_holds(&today[key], value, &format!("{path}.{key}"))),
        (Value::Array(ours), Value::Array(theirs)) if ours.len() == theirs.len() => {
            ours.iter().zip(theirs).for_each(|(a, b)| assert_holds(a, b, &format!("{path}[]")))
        }
        _ => assert_eq!(today, released, "{path}"),
    }
}

#[test]
fn the_captures_of_ce868a9_have_what_that_release_read_in_them() {
    let facts = fs::read_to_string(root().join("tests/captures/ce868a9/facts.json")).unwrap();
    let facts: serde_json::Map<String, Value> = serde_json::from_str(&facts).unwrap();
    let files = fs::read_dir(root().join("tests/captures/ce868a9")).unwrap();
    assert_eq!(files.count(), facts.len() + 1, "a capture has no facts");
    for (name, released) in &facts {
        let name = format!("ce868a9/{name}");
        assert_holds(
            &serde_json::from_str(&report(&name, &["-f", "json"])).unwrap(),
            released,
            &name,
        );
        assert_mentions(&report(&name, &["-f", "html"]), &["</html>"]);
    }
    assert_mentions(
        &report("ce868a9/timeline", &["-f", "timeline"]),
        &["cache_lock", "malloc_consolidate"],
    );
    assert_mentions(&report("ce868a9/calls", &["-f", "timeline"]), &["step_outer", "step_inner"]);
}

#[test]
fn a_statement_or_a_session_narrows_a_view_to_its_own_weight() {
    let name = "ce868a9/mariadb-temporary-table";
    let json: json::Report = serde_json::from_str(&report(name, &["-f", "json"])).unwrap();
    let narrowed = |flag, value: &str| {
        Folded::parse(&report(name, &["-f", "folded", "--view", "cpu", flag, value])).total()
    };
    let (view, heaviest) = (&json.views["cpu"], &json.views["cpu"].statements[0]);
    assert_eq!(narrowed("--statement", "FROM sbtest1  Group By c"), heaviest.value);
    let [first, second] =
        [0, 1].map(|n| narrowed("--session", &json.sessions[n].session.to_string()));
    assert!(first > 0 && second > 0 && first + second <= view.total);
    let mut unknown = stalltrace();
    unknown.arg("report").arg(capture(name)).args(["--statement", "vacuum"]);
    assert_fails(&mut unknown, 1, &["no statement has 'vacuum'"]);
}
