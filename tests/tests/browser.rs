//! The HTML and SVG reports of real recordings, in Chromium and Firefox. `tests/browser` has the assertions.

use stalltrace_tests::{
    EVERY_ALLOCATION, Fixture, Recording, Target, command, root, run, scratch, stalltrace, trace,
};
use std::path::{Path, PathBuf};

fn run_in_browser(test_file: &str, files: &Path) {
    let test_file = root().join("tests/browser").join(test_file);
    print!("{}", run(command("node", ["--test-reporter=spec"]).arg(test_file).current_dir(files)));
}

#[test]
fn the_report_works_offline_and_keeps_names_as_text() {
    let recording = Recording::saved("showcase");
    let dir = recording.dir.path();
    for file in ["capture.html", "capture.svg", "capture.json"] {
        recording.report(&["-o", dir.join(file).to_str().unwrap()]);
    }
    run_in_browser("report.test.js", dir);
}

#[test]
fn a_diff_shows_growth_in_red_and_no_change_in_grey() {
    // With debug information, the helper that all three sites inline would be the only site.
    let record = |parses: u32| {
        let program = Fixture::new("regress.c").flags(&format!("-g0 -DPARSES={parses}")).build();
        trace(&mut Target::start(&program, &["1000"]), EVERY_ALLOCATION).0
    };
    let (base, again, tripled) = (record(2), record(2), record(6));
    for (file, from, to) in [
        ("grew.html", &base, &tripled),
        ("grew.svg", &base, &tripled),
        ("shrank.html", &tripled, &base),
        ("same.html", &base, &again),
    ] {
        let captures = [from.capture(), to.capture()];
        let flags = ["--per", "total", "-o", file];
        run(stalltrace().arg("diff").args(captures).args(flags).current_dir(&base.dir));
    }
    run_in_browser("diff.test.js", base.dir.path());
}

#[test]
fn the_report_marks_lower_bounds_and_shows_a_deadlock() {
    let files = scratch();
    for (file, journal) in [("unarmed.html", "blind-unarmed"), ("deadlock.html", "deadlock")] {
        Recording::saved(journal).report(&["-o", files.path().join(file).to_str().unwrap()]);
    }
    run_in_browser("marks.test.js", files.path());
}

/// Writes `NAME.html` and `NAME.json`.
fn write_reports(files: &Path, name: &str, captures: &[PathBuf], flags: &[&str]) {
    for ending in ["html", "json"] {
        let mut report = stalltrace();
        report.env("TZ", "UTC").arg("report").args(captures).args(flags);
        run(report.arg("-o").arg(files.join(format!("{name}.{ending}"))));
    }
}

#[test]
fn the_reports_of_incidents_and_of_released_captures_agree_with_their_json() {
    let dir = scratch();
    let files = dir.path();
    let released = |name: &str| root().join(format!("tests/captures/{name}.stall"));
    for name in [
        "postgres-idle-in-transaction",
        "postgres-brief-lock",
        "postgres-gzip",
        "redis-keys",
        "peer-event-loop",
        "deadlock",
        "demo",
        "leak",
        "heap-trim",
    ] {
        let capture = files.join(format!("{name}.stall"));
        std::fs::copy(Recording::saved(name).capture(), &capture).unwrap();
        write_reports(files, name, &[capture], &[]);
    }
    for name in ["before", "after", "chain", "consolidation", "mariadb", "postgres"] {
        write_reports(files, name, &[released(name)], &[]);
    }
    write_reports(
        files,
        "merged",
        &[released("mariadb"), files.join("postgres-idle-in-transaction.stall")],
        &[],
    );
    write_reports(files, "cut", &[files.join("demo.stall")], &["--from", "2s"]);
    for file in ["diff.html", "diff.svg"] {
        run(stalltrace()
            .arg("diff")
            .args([released("before"), released("after")])
            .args(["--view", "alloc-calls", "-o"])
            .arg(files.join(file)));
    }
    for test_file in ["incidents.test.js", "handling.test.js", "firefox.test.js"] {
        run_in_browser(test_file, files);
    }
}
