use std::io::{self, Write};

use serde_json::Value;

use super::*;
use crate::analysis::diff::{Diff, Per};
use crate::analysis::{View, crop};
use crate::capture::builder::{Builder, SECOND, troubled};
use crate::capture::{self, Capture, Cause, Deadlock, DeadlockedThread, LockKind};

fn text_of(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

/// Every format that a terminal may show, for every view.
fn all_text(capture: &Capture, views: &[View]) -> String {
    let (analysis, plain) = (Analysis::new(capture), troubled());
    let plain = Analysis::new(&plain);
    text_of(|out| {
        summary(capture, None, out)?;
        json::write(capture, out)?;
        views.iter().try_for_each(|&view| {
            text::view(capture, view, out)?;
            folded::write(capture, view, out)?;
            tree::write(capture, view, out)?;
            let changes = Diff::new(&plain, &analysis, view, Per::Second);
            diff::text(&changes, out)?;
            diff::json(&changes, out)
        })
    })
}

#[test]
fn the_summary_and_the_tree_read_well() {
    let capture = troubled();
    insta::assert_snapshot!(
        "summary",
        text_of(|out| summary(&capture, Some("db.stall".as_ref()), out))
    );
    insta::assert_snapshot!("locks", text_of(|out| text::view(&capture, View::LockWait, out)));
    insta::assert_snapshot!("tree", text_of(|out| tree::write(&capture, View::OffCpu, out)));
}

#[test]
fn folded_lines_merge_by_name_and_carry_their_marks() {
    let mut b = Builder::default();
    b.cpu("main;db!f;g_[i];read_[k]", 30);
    b.cpu("main;f;g_[i];read_[k]", 12);
    b.cpu("[incomplete: too deep];h", 5);
    b.capture.frames.last_mut().unwrap().name = "a;b\n".into();
    let expected = "db;main;f;g_[i];read_[k] 42\ndb;[incomplete: too deep];a:b? 5\n";
    assert_eq!(text_of(|out| folded::write(&b.capture, View::Cpu, out)), expected);
}

#[test]
fn recursion_counts_once_in_the_tree() {
    let mut b = Builder::default();
    b.cpu("main;f;f;f", SECOND);
    b.cpu("main", SECOND);
    let tree = text_of(|out| tree::write(&b.capture, View::Cpu, out));
    assert!(
        tree.lines().any(|line| line.starts_with("    50.00%   50.00%") && line.ends_with(" f")),
        "{tree}"
    );
}

/// Every finding at once, among long and hostile names.
fn worst_case() -> Capture {
    let mut b = Builder::default();
    for pid in 0..30 {
        let thread = b.process(pid, "db");
        let lock = b.lock(Some(&pid.to_string()), LockKind::Mutex, SECOND);
        let stack = b.wait(&format!("main;f{pid};pthread_mutex_lock"), lock, 5, 9 * SECOND).stack;
        b.add(
            |t| &mut t.run_queue,
            "main",
            [Cause::None, Cause::Throttled][pid as usize % 2],
            5,
            SECOND,
        );
        b.capture.warnings.push(format!("warning {pid}"));
        if let (Cause::Lock(waits_for), 0..20) = (lock, pid) {
            b.capture
                .deadlocks
                .push(Deadlock { cycle: vec![DeadlockedThread { thread, stack, waits_for }; 9] });
        }
    }
    let mut capture = capture::merge(vec![troubled(), b.capture]).unwrap();
    let spoil = |name: &mut String| name.push_str(&"\x1b[2J\u{9b}\u{202e}\r\n数据 ".repeat(20));
    capture
        .frames
        .iter_mut()
        .filter(|f| !f.name.contains("alloc"))
        .for_each(|f| spoil(&mut f.name));
    capture.threads.iter_mut().for_each(|thread| spoil(&mut thread.name));
    capture.modules.iter_mut().for_each(|module| spoil(&mut module.name));
    capture.locks.iter_mut().flat_map(|lock| &mut lock.name).for_each(spoil);
    capture.stacks.iter_mut().flat_map(|stack| &mut stack.incomplete).for_each(spoil);
    capture.warnings.iter_mut().for_each(spoil);
    for process in &mut capture.processes {
        [&mut process.name, &mut process.host]
            .into_iter()
            .chain(&mut process.allocator)
            .for_each(spoil);
    }
    capture
}

#[test]
fn the_worst_summary_still_fits_a_screen() {
    let text = text_of(|out| summary(&worst_case(), None, out));
    assert!(text.lines().count() <= 37, "{text}");
    assert!(text.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= 100), "{text}");
    assert!(
        text.contains("1. deadlock") && text.contains("more, which --format json lists"),
        "{text}"
    );
}

#[test]
fn no_name_reaches_the_terminal_as_an_escape() {
    let capture = worst_case();
    assert!(!all_text(&capture, &View::ALL).contains(|c| c != '\n' && is_obeyed(c)));
    let report: Value = serde_json::from_str(&text_of(|out| json::write(&capture, out))).unwrap();
    assert_eq!(report["processes"][0]["name"], capture.processes[0].name);
}

fn numbers<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    match value {
        Value::Number(_) => found.push(value),
        Value::Array(items) => items.iter_mut().for_each(|item| numbers(item, found)),
        Value::Object(fields) => fields.values_mut().for_each(|field| numbers(field, found)),
        _ => {}
    }
}

#[test]
fn whatever_can_be_read_can_be_reported() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..400 {
        let (mut tree, mut places) = (serde_json::to_value(troubled()).unwrap(), Vec::new());
        let mut random = fastrand::Rng::with_seed(seed);
        numbers(&mut tree, &mut places);
        for _ in 0..random.usize(1..8) {
            let edges = [0, 0, 1, 2, 64, u32::MAX.into(), 1 << 59, u64::MAX];
            let at = random.usize(..places.len());
            *places[at] = edges[random.usize(..edges.len())].into();
        }
        let Ok(mutant) = serde_json::from_value::<Capture>(tree) else { continue };
        capture::write(&mutant, &mut file.reopen().unwrap()).unwrap();
        let Ok(mut capture) = capture::read(file.path()) else {
            refused += 1;
            continue;
        };
        if random.bool() {
            capture = capture::merge(vec![troubled(), capture]).unwrap();
            crop(&mut capture, SECOND..u64::MAX);
        }
        assert!(all_text(&capture, &[View::ALL[random.usize(..14)]]).contains("\"schema\": 1"));
        accepted += 1;
    }
    assert!(accepted >= 50 && refused >= 20, "{accepted} accepted, {refused} refused");
}

#[test]
fn a_note_names_the_package_with_the_missing_names() {
    let mut b = Builder::default();
    b.allocate("libc.so.6+0x271;main;db+0x4a0;malloc", 100, 8);
    b.capture.modules[1].debug_package = Some("db-dbgsym".into());
    let hints = notes(&Analysis::new(&b.capture));
    assert!(
        hints.len() == 1 && hints[0].contains("install db-dbgsym (build id b1d1)"),
        "{hints:?}"
    );
}
