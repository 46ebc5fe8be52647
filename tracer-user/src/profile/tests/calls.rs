//! Waits in the trees of `stalltrace calls`.

use super::*;
use crate::capture::{CallEvent, CallReport, Happening};

#[test]
fn each_wait_is_shown_once_whether_or_not_its_wake_up_was_seen() {
    let function = TracedFunction {
        start: Place { module: 0, address: 1 },
        name: "serve".into(),
        entry: 1,
        returns: Vec::new(),
        tail_jumps: Vec::new(),
    };
    let calls = TracedCalls { slower_than_ns: 0, report_steps: false, functions: vec![function] };
    let mut script = Script::of(2, None, Start { calls: Some(calls), ..Start::default() });
    let inside = script.on_mutex(WORKER, "main;serve", 0x1000);
    let outside = script.on_mutex(WORKER, "idle;rest", 0x2000);
    script.woken(&inside, (0, 100), OTHER, "main;release");
    script.wait(&inside, 200, 203);
    script.woken(&outside, (300, 400), OTHER, "main;release");
    // This one comes after the call has been closed, and must not open another.
    script.wait(&inside, 210, 280);
    script.woken(&outside, (500, 600), OTHER, "main;release");

    let reports = script.profile.take_call_reports();
    let [CallReport::Tree(tree)] = &reports[..] else { panic!("{} reports", reports.len()) };
    let waits_ms = tree.lines.iter().filter_map(|line| match line.event {
        CallEvent::Inside(Happening::Wait { duration_ns, .. }) => Some(duration_ns / MS),
        _ => None,
    });
    assert_eq!(waits_ms.collect::<Vec<_>>(), [100, 3]);
}
