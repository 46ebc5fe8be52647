//! The pprof and Perfetto files of real recordings, through readers that are not ours.

use serde::Deserialize;
use stalltrace_tests::{
    Recording, Target, assert_fails, assert_mentions, assert_within, command, lab, root, run,
    stalltrace, trace,
};
use std::path::PathBuf;

const READER: &str = "<img src=x>?[2J";

fn record(flags: &[&str]) -> Recording {
    lab::enter();
    trace(&mut Target::fixture("showcase.c", &["phases"]), flags).0
}

fn export(recording: &Recording, file: &str, flags: &[&str]) -> PathBuf {
    let path = recording.dir.path().join(file);
    recording.report(&[&["-o", path.to_str().unwrap()], flags].concat());
    path
}

/// The total in a header such as `Showing nodes accounting for 48B, 100% of 48B total`.
fn pprof_total(top: &str) -> u64 {
    let line = top.lines().find(|line| line.starts_with("Showing nodes")).expect(top);
    let total = line.rsplit(' ').nth(1).unwrap();
    total.trim_end_matches(char::is_alphabetic).parse().expect(line)
}

#[test]
fn go_tool_pprof_reads_the_totals_of_the_json() {
    let recording = record(&["--exact"]);
    let pprof = |file: &PathBuf, flags: &[&str]| {
        run(command("go", ["tool", "pprof"]).args(flags).arg(file))
    };
    let all_views = export(&recording, "all.pb.gz", &[]);
    let stored = export(&recording, "store.pb.gz", &["-f", "pprof-store"]);
    let views = recording.json().views;
    assert!(["alloc-bytes", "lock-wait", "slow-path"].iter().all(|name| views[*name].total > 0));
    for (name, view) in &views {
        let unit = format!("-unit={}", if view.unit == "bytes" { "B" } else { "ns" });
        let top = pprof(&all_views, &["-top", &unit, &format!("-sample_index={name}")]);
        assert_eq!(pprof_total(&top), view.total, "{name} among all views");
        let for_stores = ["-top", &unit, &format!("-sample_index={}", name.replace('-', "_"))];
        assert_eq!(pprof_total(&pprof(&stored, &for_stores)), view.total, "{name} for stores");
        let alone = export(&recording, "one.pprof", &["--view", name]);
        assert_eq!(pprof_total(&pprof(&alone, &["-top", &unit])), view.total, "{name} alone");
    }

    let tags = pprof(&all_views, &["-tags"]);
    let host = run(&mut command("uname", ["-n"]));
    assert_mentions(&tags, &["host:", host.trim(), "process:", "showcase", "thread:", READER]);
    let traces = pprof(&all_views, &["-traces", "-lines"]);
    let traces = traces.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_mentions(&traces, &["3000 malloc", " late ", "showcase.c:", "(inline) contend"]);
}

#[derive(Debug, Deserialize)]
struct Timeline {
    slices: Vec<Slice>,
    arrows: Vec<Arrow>,
}

#[derive(Debug, Deserialize)]
struct Slice {
    thread: String,
    category: String,
    name: String,
    start_ns: u64,
    end_ns: u64,
    stack: Vec<String>,
}

#[derive(Debug, Deserialize, PartialEq)]
struct Arrow {
    waker: String,
    woken: String,
    at_ns: u64,
}

#[test]
fn the_timeline_has_each_wait_with_its_stack_and_its_waker() {
    let recording = record(&["--exact", "--timeline"]);
    let script = root().join("tests/browser/read_timeline.py");
    let file = export(&recording, "capture.pftrace", &[]);
    let read = run(&mut command(root().join("target/venv/bin/python"), [script, file]));
    let timeline: Timeline = serde_json::from_str(&read).unwrap();
    let named = |name: &'static str| timeline.slices.iter().filter(move |slice| slice.name == name);

    assert_eq!(named("cache_lock").count(), 10);
    for wait in named("cache_lock") {
        assert_eq!((wait.thread.as_str(), wait.category.as_str()), (READER, "lock"));
        assert!(wait.stack.iter().any(|frame| frame == "lookup"), "{wait:?}");
        let arrow = Arrow { waker: "showcase".into(), woken: READER.into(), at_ns: wait.end_ns };
        assert!(timeline.arrows.contains(&arrow), "no {arrow:?} in {:?}", timeline.arrows);
    }
    let waited_ns: u64 = named("cache_lock").map(|wait| wait.end_ns - wait.start_ns).sum();
    let reported_ns = recording.json().lock("cache_lock").wait_ns;
    assert_within("the lock's slices", waited_ns, reported_ns, 0.01);
    let paid = |slice: &Slice| slice.stack.iter().any(|frame| frame == "rebuild");
    assert!(named("malloc_consolidate").any(paid), "{timeline:#?}");
}

#[test]
fn a_timeline_that_was_not_recorded_names_its_flag() {
    let recording = record(&["--only", "wait"]);
    let mut report = stalltrace();
    report.arg("report").arg(recording.capture()).args(["--format", "timeline"]);
    assert_fails(&mut report, 1, &["--timeline"]);
}
