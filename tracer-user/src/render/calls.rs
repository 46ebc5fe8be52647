//! A tree of calls, as indented text.

use super::printable;
use crate::capture::{CallEvent, CallLine, CallTree, Happening};
use crate::render::quantity::{counted, time};
use std::io::{self, Write};

/// Deeper calls are not indented further, and show their depth as a number.
const DEEPEST_INDENT: usize = 40;

pub fn write(tree: &CallTree, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{} (pid {}, thread {})", printable(&tree.thread_name), tree.pid, tree.tid)?;
    if let Some((session, statement)) = tree.session.as_ref().zip(tree.statement.as_ref()) {
        writeln!(out, "{session}: {}", printable(statement))?;
    }
    write_lines(&tree.lines, out)?;
    writeln!(out)
}

pub fn write_lines(lines: &[CallLine], out: &mut dyn Write) -> io::Result<()> {
    for CallLine { at_ns, depth, event } in lines {
        let indent = "  ".repeat(DEEPEST_INDENT.min(*depth));
        let deep = if *depth > DEEPEST_INDENT { format!("[{depth}] ") } else { String::new() };
        writeln!(
            out,
            "{:>12.6}  {indent}{deep}{}",
            *at_ns as f64 / 1e9,
            printable(&describe(event))
        )?;
    }
    Ok(())
}

fn describe(event: &CallEvent) -> String {
    let mark = |inferred: &bool| if *inferred { " (inferred)" } else { "" };
    match event {
        CallEvent::Enter { function, inferred } => format!("-> {function}{}", mark(inferred)),
        CallEvent::Leave { function, duration_ns, inferred, .. } => {
            format!("<- {function}  {}{}", time(*duration_ns as f64), mark(inferred))
        }
        CallEvent::Inside(Happening::Allocator { function, size_bytes }) => match size_bytes {
            Some(size_bytes) => format!("{function}  {}", counted(*size_bytes, "byte")),
            None => function.clone(),
        },
        CallEvent::Inside(Happening::SlowPath { name, duration_ns }) => {
            format!("slow path {name}  {}", time(*duration_ns as f64))
        }
        CallEvent::Inside(Happening::Wait { awaited, duration_ns, .. }) => {
            format!("waits for {awaited}  {}", time(*duration_ns as f64))
        }
        CallEvent::Gap => "... gap: events were lost here".to_owned(),
        CallEvent::Omitted(lines) => format!("... {} left out", counted(*lines, "more line")),
    }
}
