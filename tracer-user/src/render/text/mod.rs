//! Reports for a terminal.

mod clients;
mod finding;
mod layout;
mod requests;
mod rows;
mod summary;
mod view;

pub use layout::{WIDTH, clip, fit};
pub use requests::tree as blocker_tree;
pub use summary::summary;
pub use view::view;

use rustc_hash::FxHashSet;

use crate::analysis::{Analysis, Total, Unit};
use crate::capture::{Capture, Standing};
use crate::render::quantity::{self, counted, percent};

/// What was recorded: `mariadbd (pid 812), 10.0 s`.
pub fn subject(capture: &Capture) -> String {
    let recorded = capture.processes.iter().filter(|own| own.standing != Standing::Outsider);
    let pids: FxHashSet<_> = recorded.map(|p| (&p.host, p.pid)).collect();
    let hosts: FxHashSet<_> = pids.iter().map(|&(host, _)| host).collect();
    // Older captures mark no process as the top, so the lowest pid stands in.
    // After an exec the last image is the one that did the work.
    let of_first_host = capture.processes.iter().filter(|p| p.host == capture.processes[0].host);
    let mut text = match of_first_host.rev().min_by_key(|process| (!process.is_top, process.pid)) {
        Some(process) => format!("{} (pid {})", process.name, process.pid),
        None => "no process".into(),
    };
    if pids.len() > 1 {
        text += &format!(" and {}", counted(pids.len() as u64 - 1, "other process"));
    }
    if hosts.len() > 1 {
        text += &format!(" on {} hosts", hosts.len());
    }
    format!("{text}, {}", quantity::time(capture.duration_ns as f64))
}

/// A view's name and total, and how far to trust it.
pub fn describe_view(analysis: &Analysis, profile: &Total) -> String {
    let (view, trust) = (profile.view, profile.trust());
    if let Some(reason) = &profile.empty_because {
        return format!("{view} is empty: {}", super::printable(reason));
    }
    let unit = view.unit();
    let mut text = format!("{view}: {}", trust.say(unit.format(profile.total as f64)));
    if matches!(unit, Unit::Calls | Unit::Faults) {
        text += &format!(" {}", unit.name());
    }
    text += &profile.interval.remark(unit);
    text += &format!(" in {}", quantity::time(analysis.capture.duration_ns as f64));
    text += &format!(", {} with complete stacks", percent(profile.complete_share));
    if profile.lost > 0 {
        text += &format!(", {} lost", counted(profile.lost, "stack"));
    }
    text
}
