//! A whole recording with default flags.

use stalltrace_tests::*;
use std::process::Command;

#[test]
fn the_demo_shows_its_three_faults() {
    lab::enter();
    let server = Process::spawn(&mut Command::new(Fixture::new("../../scripts/demo.c").build()));
    let report = Tracer::attach(server.pid(), &["-d", "10"]).finish().json();
    for (id, culprit) in [
        ("allocation-churn", "parse_request|load_sessions"),
        ("fastbin-consolidation", "expire_sessions"),
        ("lock-contention", "flush_cache"),
    ] {
        assert_mentions(&report.finding(id).text, &[culprit]);
    }
}

#[test]
fn it_ends_on_time() {
    let target = Target::fixture("rates.c", &["calm", "600"]);
    let report = Tracer::attach(target.pid(), &["-d", "500ms"]).finish().json();
    assert_within("duration", report.duration_ns, 500_000_000, 0.2);
}
