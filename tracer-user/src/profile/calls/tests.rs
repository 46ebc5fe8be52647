//! Replays of recorded steps. `STALLTRACE_CALL_STEPS` records more.

use super::tree::{Builder, CallPath, Step, What};
use crate::capture::{CallEvent, CallLine, ThreadId};
use crate::render::calls::write_lines;

/// `tests/programs/calls.cpp endings`, which has one thread.
fn recorded() -> Vec<Step> {
    let step = |line| serde_json::from_str::<(ThreadId, Step)>(line).unwrap().1;
    include_str!("recorded/endings.jsonl").lines().map(step).collect()
}

fn replay(steps: Vec<Step>) -> Vec<CallLine> {
    let mut builder = Builder::default();
    let mut trees: Vec<_> = steps.into_iter().flat_map(|step| builder.push(step)).collect();
    trees.extend(builder.finish());
    trees.concat()
}

fn text(lines: &[CallLine]) -> String {
    let mut out = Vec::new();
    write_lines(lines, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// The recording with `lost` steps from `first` on replaced by a gap.
fn with_gap(first: usize, lost: usize) -> Vec<Step> {
    let mut steps = recorded();
    let gap = Step { at_ns: steps[first + lost].at_ns, path: None, what: What::Gap };
    steps.splice(first..first + lost, [gap]);
    steps
}

#[test]
fn every_ending() {
    insta::assert_snapshot!(text(&replay(recorded())));
}

#[test]
fn a_lost_entry_shows_as_a_gap() {
    let enters_inner =
        |step: &Step| matches!(&step.what, What::Enter(f, _) if f.function == "step_inner");
    let lines = replay(with_gap(recorded().iter().position(enters_inner).unwrap(), 2));
    insta::assert_snapshot!(text(&lines[..10]));
}

#[test]
fn whatever_is_lost_no_wrong_duration_passes_for_measured() {
    let measured = |lines: Vec<CallLine>| {
        lines.into_iter().filter_map(|line| match line.event {
            CallEvent::Leave { function, duration_ns, inferred: false, .. } => {
                Some((function, duration_ns))
            }
            _ => None,
        })
    };
    let truth: Vec<_> = measured(replay(recorded())).collect();
    assert!(truth.len() >= 8);
    for lost in 1..6 {
        for first in 0..recorded().len() - lost {
            let lines = replay(with_gap(first, lost));
            assert!(lines.iter().any(|line| line.event == CallEvent::Gap));
            measured(lines)
                .for_each(|call| assert!(truth.contains(&call), "{first} {lost} {call:?}"));
        }
    }
}

#[test]
fn a_sample_whose_stack_is_cut_ends_no_call() {
    let truth = replay(recorded());
    for at in 1..recorded().len() {
        let mut steps = recorded();
        if matches!(steps[at - 1].what, What::Enter(..)) {
            let path = Some(CallPath { sites: vec![9999], callers: Vec::new(), cut: true });
            steps.insert(at, Step { at_ns: steps[at - 1].at_ns, path, what: What::Seen });
            assert_eq!(text(&replay(steps)), text(&truth));
        }
    }
}

#[test]
fn a_call_that_began_before_the_kernel_knew_its_code_is_measured() {
    let mut steps = recorded();
    for step in &mut steps {
        if let What::Enter(_, sp) = &mut step.what {
            *sp = 0;
        }
    }
    assert_eq!(text(&replay(steps)), text(&replay(recorded())));
}
