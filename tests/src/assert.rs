//! Assertions whose failures show the figures.

use std::process::Command;

/// `reported` is off by at most `tolerance`, a share of `truth`.
#[track_caller]
pub fn assert_within(what: &str, reported: u64, truth: u64, tolerance: f64) {
    let error = reported as f64 / truth as f64 - 1.0;
    let figures = format!("{what}: {reported} against a true {truth} ({:+.1}%)", error * 100.0);
    assert!(error.abs() <= tolerance, "{figures}, over {}%", tolerance * 100.0);
    println!("{figures}");
}

#[track_caller]
pub fn assert_at_least(what: &str, value: f64, floor: f64) {
    assert!(value >= floor, "{what}: {value:.4}, under {floor}");
    println!("{what}: {value:.4}");
}

#[track_caller]
pub fn assert_at_most(what: &str, value: f64, ceiling: f64) {
    assert!(value <= ceiling, "{what}: {value:.4}, over {ceiling}");
    println!("{what}: {value:.4}");
}

/// For a time whose bounds hold however slow the machine is: `inner_ns` was measured inside it,
/// and `outer_ns` around it. The margin is for a figure's last digit, and for the time that a
/// thread takes to leave the CPU.
#[track_caller]
pub fn assert_between(what: &str, reported_ns: u64, inner_ns: u64, outer_ns: u64) {
    let figures = format!("{what}: {reported_ns} ns, against {inner_ns} to {outer_ns}");
    let bounds = inner_ns - inner_ns / 20..=outer_ns + outer_ns / 50;
    assert!(inner_ns > 0 && bounds.contains(&reported_ns), "{figures}");
    println!("{figures}");
}

/// `text` holds each of the `phrases`, in any case. `a|b` stands for either.
#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    let lower = text.to_lowercase();
    for phrase in phrases {
        let found = phrase.to_lowercase().split('|').any(|choice| lower.contains(choice));
        assert!(found, "no `{phrase}` in:\n{text}");
    }
}

/// The command fails with this status and a message with these phrases, before any tracing.
#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, phrases: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}:\n{stderr}");
    assert!(!stderr.contains("panicked"), "{stderr}");
    assert!(!stderr.lines().any(|line| line.starts_with("Tracing")), "it began:\n{stderr}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "", "errors belong on stderr");
    assert_mentions(&stderr, phrases);
}
