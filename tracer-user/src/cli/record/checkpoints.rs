//! Keeps the capture's file up to date during a recording, in case the tracer is killed.

use super::Files;
use crate::cli::console::say;
use crate::recorder::Recording;
use crate::sys;
use std::time::Duration;

/// How often `Checkpoints::tend` is to be called.
pub const POLL: Duration = Duration::from_millis(500);
/// The first comes after this long, and none comes this near to the end.
const FIRST: Duration = Duration::from_secs(1);
/// A cheap one comes this often, once the recording is as old.
const USUAL_GAP: Duration = Duration::from_secs(10);
const LONGEST_GAP: Duration = Duration::from_secs(300);
/// They are spaced so that they take no more than one part in this many of a CPU.
const DUTY: u32 = 1000;
/// But no gap is longer than this many times the recording so far, to bound the share that is lost.
const MOST_GROWTH: u32 = 10;

pub struct Checkpoints {
    /// These count from the start of the recording.
    due: Duration,
    end: Option<Duration>,
    failure: Option<anyhow::Error>,
}

impl Checkpoints {
    pub fn new(end: Option<Duration>) -> Checkpoints {
        Checkpoints { due: FIRST, end, failure: None }
    }

    pub fn tend(&mut self, recording: &mut Recording, files: &mut Files) {
        let elapsed = recording.progress().elapsed;
        let nearly_over = self.end.is_some_and(|end| end.saturating_sub(elapsed) < FIRST);
        if elapsed < self.due || nearly_over || !files.takes_checkpoints() {
            return;
        }
        let began_ns = sys::process_cpu_ns();
        let written = recording.checkpoint().and_then(|capture| files.checkpoint(&capture));
        self.failure = written.err().or(self.failure.take());
        sys::trim_heap();
        let cost = Duration::from_nanos(sys::process_cpu_ns() - began_ns);
        let gap =
            (cost * DUTY).min(MOST_GROWTH * elapsed).clamp(elapsed.min(USUAL_GAP), LONGEST_GAP);
        self.due = recording.progress().elapsed + gap;
    }

    /// Says so if one failed.
    pub fn warn(self) {
        if let Some(error) = self.failure {
            say(format_args!("warning: a checkpoint failed: {error:#}"));
        }
    }
}
