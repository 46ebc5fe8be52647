//! What a recording left behind, read through `stalltrace report`.

use crate::json::Report;
use crate::{Folded, assert_at_least, run, stalltrace};
use std::path::PathBuf;
use tempfile::TempDir;

pub struct Recording {
    /// The summary, after whatever a launched command printed.
    pub stdout: String,
    pub stderr: String,
    pub dir: TempDir,
}

impl Recording {
    pub const FILE_NAME: &str = "capture.stall";

    pub fn capture(&self) -> PathBuf {
        self.dir.path().join(Self::FILE_NAME)
    }

    #[track_caller]
    pub fn report(&self, args: &[&str]) -> String {
        run(stalltrace().arg("report").arg(self.capture()).args(args))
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
        for (name, view) in self.json().views.iter().filter(|(_, view)| view.total > 0) {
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
