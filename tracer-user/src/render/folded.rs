//! One line for each stack, as flame graph tools read them.

use std::borrow::Cow;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use super::interner::Interner;
use super::printable;
use crate::analysis::{Analysis, View};
use crate::capture::{Capture, Frame};

pub fn write(capture: &Capture, view: View, out: &mut dyn Write) -> io::Result<()> {
    // Frames at different addresses of one function have one label, and their stacks one line.
    let mut labels = Interner::default();
    let frames: Vec<u32> = capture.frames.iter().map(|frame| labels.id(label(frame))).collect();
    let processes: Vec<u32> = capture.processes.iter().map(|p| labels.id(field(&p.name))).collect();
    let mut lines = FxHashMap::<Vec<u32>, (u64, usize)>::default();
    for (rank, weighted) in Analysis::new(capture).stacks(view).into_iter().enumerate() {
        let stack = &capture[weighted.stack];
        let mut line = Vec::with_capacity(stack.frames.len() + 2);
        line.push(processes[weighted.process.0 as usize]);
        if let Some(reason) = &stack.incomplete {
            line.push(labels.id(format!("[incomplete: {}]", field(reason))));
        }
        line.extend(stack.frames.iter().map(|frame| frames[frame.0 as usize]));
        lines.entry(line).or_insert((0, rank)).0 += weighted.value;
    }
    let mut lines: Vec<_> = lines.into_iter().collect();
    lines.sort_unstable_by_key(|&(_, (value, rank))| (std::cmp::Reverse(value), rank));
    let mut text = String::new();
    for (line, (value, _)) in lines {
        text.clear();
        for id in line {
            text.push_str(&labels.values[id as usize]);
            text.push(';');
        }
        text.pop();
        writeln!(out, "{text} {value}")?;
    }
    Ok(())
}

/// A frame's name with its suffix, `_[i]` if inlined and `_[k]` in the kernel.
fn label(frame: &Frame) -> String {
    let suffix = match frame {
        Frame { kernel: true, .. } => "_[k]",
        Frame { inlined: true, .. } => "_[i]",
        _ => "",
    };
    field(&frame.name) + suffix
}

fn field(name: &str) -> String {
    let name = if name.is_empty() { Cow::from("?") } else { printable(name) };
    name.replace(';', ":")
}
