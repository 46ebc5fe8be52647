//! Recordings that missed something, and must say so.

use super::{Scenario, start};
use crate::calls::Calls;
use crate::*;

/// The program has an allocator of its own.
pub static OWN_MALLOC: Scenario = Scenario {
    name: "blind-own-malloc",
    record: || {
        let fixture = Fixture::new("unusual.c").flags(r#"-DOWN_MALLOC="default""#);
        trace(&mut start(fixture, &["plain"]).0, &[])
    },
    check: |recording, _| {
        let report = recording.json();
        assert_mentions(&report.blind_to("allocations"), &["served by unusual"]);
        assert_eq!(report.verdict.state, "unknown");
    },
};

/// The tracer is stopped for a second of the program's work.
pub static INTERRUPTED: Scenario = Scenario {
    name: "blind-interrupted",
    record: || {
        let (mut target, _dir) = start(Fixture::new("rates.c"), &["calm", "3"]);
        let tracer = Tracer::attach(target.pid(), &[]);
        target.go();
        for signal in [libc::SIGSTOP, libc::SIGCONT] {
            sleep_ms(1000);
            tracer.process.signal(signal);
        }
        target.stdout.until("done");
        (tracer.stop(), target.truth())
    },
    check: |recording, truth| {
        let report = recording.json();
        assert_mentions(&report.warnings.concat(), &["was stopped or starved"]);
        let view = &report.views["alloc-calls"];
        assert!(view.total < truth["calls"] && view.estimated, "{view:?}, for {truth}");
    },
};

/// No probe can be armed after the start, so what was counted is a lower bound.
pub static UNARMED: Scenario = Scenario {
    name: "blind-unarmed",
    record: || {
        let (mut target, _dir) = start(Fixture::new("rates.c"), &["tight", "1"]);
        let tracer = Tracer::attach(target.pid(), &[]);
        let watchdog = children_of(tracer.process.pid())[0].to_string();
        run(&mut command("prlimit", ["--nofile=1:", "--pid", &watchdog]));
        let truth = target.work();
        (tracer.stop(), truth)
    },
    check: |recording, truth| {
        let report = recording.json();
        assert_mentions(&report.blind_to("allocations"), &["could not be armed"]);
        let view = &report.views["alloc-calls"];
        assert!(view.lower_bound && view.total <= truth["calls"], "{view:?}, for {truth}");
    },
};

/// `stalltrace calls` gives up a function that breaks the budget.
pub static DISARMED: Scenario = Scenario {
    name: "blind-disarmed",
    record: || {
        let (mut target, _dir) = start(Fixture::new("calls.cpp"), &["hot"]);
        let recording = Recording { stdout: String::new(), stderr: String::new(), dir: scratch() };
        let capture = recording.capture().display().to_string();
        let flags = ["--function", "step_*", "--slower-than", "10ms", "-o", &capture];
        let calls = Calls::attach(target.pid(), &flags);
        let truth = target.work();
        calls.stop();
        (recording, truth)
    },
    check: |recording, _| {
        assert_mentions(&recording.json().warnings.concat(), &["step_hot broke the budget"]);
        assert_mentions(&recording.report(&["-f", "timeline"]), &["step_target"]);
    },
};
