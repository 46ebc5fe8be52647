//! The HTML and SVG reports of real recordings, in Chromium. `tests/browser` has the assertions.

use stalltrace_tests::{
    Fixture, Recording, Target, Tracer, command, root, run, scratch, stalltrace, trace,
};
use std::path::Path;

fn run_in_chromium(test_file: &str, files: &Path) {
    let test_file = root().join("tests/browser").join(test_file);
    print!("{}", run(command("node", ["--test-reporter=spec"]).arg(test_file).current_dir(files)));
}

#[test]
fn the_report_works_offline_and_keeps_names_as_text() {
    let (recording, _) = trace(&mut Target::fixture("showcase.c", &["phases"]), &["--exact"]);
    let dir = recording.dir.path();
    for file in ["capture.svg", "capture.json"] {
        recording.report(&["-o", dir.join(file).to_str().unwrap()]);
    }
    run_in_chromium("report.test.js", dir);
}

#[test]
fn a_diff_shows_growth_in_red_and_no_change_in_grey() {
    let record = |parses: u32| -> Recording {
        // With debug information, the helper that all three sites inline would be the only site.
        let program = Fixture::new("regress.c").flags(&format!("-g0 -DPARSES={parses}")).build();
        trace(&mut Target::start(&program, &["1000"]), &["--exact", "--only", "alloc"]).0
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
    run_in_chromium("diff.test.js", base.dir.path());
}

#[test]
fn the_report_marks_lower_bounds_and_shows_a_deadlock() {
    let files = scratch();
    let (tight, _) = trace(&mut Target::fixture("rates.c", &["tight", "3"]), &[]);
    let stuck = Target::fixture("locks.c", &["deadlock"]);
    let deadlock = Tracer::attach(stuck.pid(), &["-d", "1"]).finish();
    for (file, recording) in [("tight.html", tight), ("deadlock.html", deadlock)] {
        recording.report(&["-o", files.path().join(file).to_str().unwrap()]);
    }
    run_in_chromium("marks.test.js", files.path());
}
