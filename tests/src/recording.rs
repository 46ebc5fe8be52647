//! What a recording left behind, read through `stalltrace report`.

use crate::json::Report;
use crate::{Folded, assert_at_least, command, root, run, scratch, stalltrace};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

pub struct Recording {
    /// The summary, after whatever a launched command printed.
    pub stdout: String,
    pub stderr: String,
    pub dir: TempDir,
}

impl Recording {
    pub const FILE_NAME: &str = "capture.stall";

    /// Makes the capture of a journal, as its recording did.
    pub fn replay(journal: &Path) -> Self {
        let mut recording = Self { stdout: String::new(), stderr: String::new(), dir: scratch() };
        run(stalltrace().arg("replay").arg(journal).arg("-o").arg(recording.capture()));
        recording.stdout = recording.report(&[]);
        recording
    }

    /// Replays one of `tests/journals`.
    pub fn saved(name: &str) -> Self {
        Self::replay(&root().join(format!("tests/journals/{name}.journal")))
    }

    pub fn capture(&self) -> PathBuf {
        self.dir.path().join(Self::FILE_NAME)
    }

    #[track_caller]
    pub fn report(&self, args: &[&str]) -> String {
        run(stalltrace().env("TZ", "UTC").arg("report").arg(self.capture()).args(args))
    }

    #[track_caller]
    pub fn json(&self) -> Report {
        serde_json::from_str(&self.report(&["--format", "json"])).unwrap()
    }

    #[track_caller]
    pub fn folded(&self, view: &str) -> Folded {
        Folded::parse(&self.report(&["--format", "folded", "--view", view]))
    }

    /// At least this share of the weight of each view has a stack that reaches its root.
    #[track_caller]
    pub fn assert_complete(&self, floor: f64) {
        let views = self.json().views;
        assert!(views.values().any(|view| view.total > 0), "nothing was recorded");
        for (name, view) in views.iter().filter(|(_, view)| view.total > 0) {
            if view.complete_share < floor {
                println!("{}", self.folded(name).incomplete());
            }
            assert_at_least(&format!("complete share of {name}"), view.complete_share, floor);
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("{}{}(kept {})", self.stderr, self.stdout, self.capture().display());
        }
    }
}

/// The JSON inside a capture or a journal.
pub fn unpack(file: PathBuf) -> String {
    run(command("zstd", ["-dc"]).arg(file))
}
