//! The line that shows a recording going on.

use crate::recorder::Progress;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

/// Drawn by a thread of its own, so that a terminal which is paused holds up nothing else.
pub struct ProgressLine(Option<(SyncSender<String>, std::thread::JoinHandle<()>)>);

impl ProgressLine {
    pub fn new(wanted: bool) -> ProgressLine {
        ProgressLine((wanted && io::stderr().is_terminal()).then(|| {
            let (lines, to_draw) = sync_channel::<String>(1);
            let draw = move || {
                for line in to_draw.into_iter().chain([String::new()]) {
                    let _ = write!(io::stderr(), "\r{line}\x1b[K");
                }
            };
            (lines, std::thread::spawn(draw))
        }))
    }

    pub fn show(&self, progress: &Progress, duration: Option<Duration>) {
        let Some((lines, _)) = &self.0 else { return };
        let of = duration.map(|all| format!(" of {:.0} s", all.as_secs_f64())).unwrap_or_default();
        let (seconds, percent) = (progress.elapsed.as_secs(), 100.0 * progress.overhead);
        let _ = lines.try_send(format!(
            "{seconds} s{of}, {} stacks, overhead {percent:.1}%",
            progress.stacks
        ));
    }

    /// Wipes the line.
    pub fn close(self) {
        if let Some((lines, thread)) = self.0 {
            drop(lines);
            let _ = thread.join();
        }
    }
}
