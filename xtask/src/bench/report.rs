//! How the time and memory of a report grow with the number of distinct stacks.

use super::stats::mean;
use super::table;
use anyhow::{Result, ensure};
use stalltrace_tests::{Recording, Target, stalltrace, trace};
use std::process::{Command, Stdio};
use std::time::Instant;

const FORMATS: [&str; 7] = ["text", "json", "html", "svg", "folded", "pprof", "tree"];
const REPEATS: usize = 3;
/// Half of these come before each large run, so that both sizes meet the same drift of the machine.
const SMALL_RUNS: usize = 8;

/// The large input is ten real captures, merged, which have no stack in common.
pub fn run(stacks: u32) -> Result<String> {
    let record = |part| {
        let mut target =
            Target::fixture("stacks.c", &["many", &format!("{stacks}+{}", part * stacks)]);
        let (recording, _) = trace(&mut target, &["--exact", "--only", "alloc"]);
        assert_eq!(recording.folded("alloc-calls").0.len(), stacks as usize);
        recording
    };
    let recordings: Vec<Recording> = (0..10).map(record).collect();

    let mut rows = Vec::new();
    for format in FORMATS {
        let mut runs = [Vec::new(), Vec::new()];
        for _ in 0..REPEATS {
            for turn in 0..SMALL_RUNS {
                if turn == SMALL_RUNS / 2 {
                    runs[1].push(measure(&mut report(&recordings, format))?);
                }
                runs[0].push(measure(&mut report(&recordings[..1], format))?);
            }
        }
        let [(small_s, small_mb), (large_s, large_mb)] = runs.map(|runs| {
            let (times_s, sizes_mb): (Vec<f64>, Vec<f64>) = runs.into_iter().unzip();
            mean(times_s).zip(mean(sizes_mb)).expect("there were runs")
        });
        rows.push(vec![
            format.to_owned(),
            format!("{small_s:.2} s, {small_mb:.0} MB"),
            format!("{large_s:.2} s, {large_mb:.0} MB"),
            format!("{:.1}", large_s / small_s),
            format!("{:.1}", large_mb / small_mb),
        ]);
    }
    let [small, large] = [stacks, 10 * stacks].map(|count| format!("{count} stacks"));
    Ok(table::markdown(&["format", &small, &large, "time ratio", "memory ratio"], rows))
}

/// GNU time measures the peak. A child of ours would start with our own peak as its floor.
fn report(recordings: &[Recording], format: &str) -> Command {
    let mut report = Command::new("/usr/bin/time");
    report.arg("--format=%M").arg(stalltrace().get_program());
    report.arg("report").args(recordings.iter().map(Recording::capture));
    report.args(["--view", "alloc-calls", "--format", format]).stdout(Stdio::null());
    report
}

/// Returns seconds and peak megabytes.
fn measure(report: &mut Command) -> Result<(f64, f64)> {
    let start = Instant::now();
    let output = report.output()?;
    let (time_s, stderr) = (start.elapsed().as_secs_f64(), String::from_utf8(output.stderr)?);
    ensure!(output.status.success(), "{report:?}: {stderr}");
    let peak_kib: f64 = stderr.lines().last().unwrap_or_default().parse()?;
    Ok((time_s, peak_kib * 1024.0 / 1e6))
}
