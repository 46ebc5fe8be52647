//! A cgroup of the test's own. Declare it before its members, so that they end first.

use crate::{Truth, binary, command, run};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Cgroup {
    pub path: PathBuf,
}

impl Cgroup {
    /// A group in the version 2 hierarchy.
    pub fn new() -> Self {
        Self::inside(&mount_point(&["-t", "cgroup2"]))
    }

    /// A group that may use a CPU for this part of each 100 ms.
    pub fn with_cpu_quota(quota_ms: u32) -> Self {
        let group = Self::with_controller("cpu");
        fs::write(group.file("cpu.max", "cpu.cfs_quota_us"), (quota_ms * 1000).to_string())
            .unwrap();
        group
    }

    /// A group in whichever hierarchy has this controller.
    pub fn with_controller(controller: &str) -> Self {
        let unified = mount_point(&["-t", "cgroup2"]);
        let controllers = fs::read_to_string(unified.join("cgroup.controllers")).unwrap();
        if controllers.split_whitespace().any(|name| name == controller) {
            fs::write(unified.join("cgroup.subtree_control"), format!("+{controller}")).unwrap();
            Self::inside(&unified)
        } else {
            Self::inside(&mount_point(&["-t", "cgroup", "-O", controller]))
        }
    }

    pub fn limit_memory(&self, mebibytes: u64) {
        let limit = self.file("memory.max", "memory.limit_in_bytes");
        fs::write(limit, (mebibytes << 20).to_string()).unwrap();
    }

    /// A group that can be frozen, of version 1 if the host has that. Not even SIGKILL acts there.
    pub fn with_freezer() -> Self {
        let old = Path::new("/sys/fs/cgroup/freezer");
        if old.join("tasks").exists() { Self::inside(old) } else { Self::new() }
    }

    pub fn freeze(&self, frozen: bool) {
        let file = self.file("cgroup.freeze", "freezer.state");
        let states =
            if file.ends_with("cgroup.freeze") { ["0", "1"] } else { ["THAWED", "FROZEN"] };
        fs::write(file, states[usize::from(frozen)]).unwrap();
    }

    /// `stalltrace`, as a member from its start.
    pub fn stalltrace(&self) -> Command {
        let mut member = command("sh", ["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]);
        member.args([&self.path, binary()]);
        member
    }

    /// How many pages of files the group has had to read again after they were reclaimed.
    pub fn refaults(&self) -> u64 {
        Truth::parse(&fs::read_to_string(self.path.join("memory.stat")).unwrap())["workingset_refault_file"]
    }

    /// A control file, by its names in the two versions.
    fn file(&self, version_2: &str, version_1: &str) -> PathBuf {
        let is_unified = self.path.join("cgroup.controllers").exists();
        self.path.join(if is_unified { version_2 } else { version_1 })
    }

    fn inside(parent: &Path) -> Self {
        let path = parent.join(format!("stalltrace-test-{}", std::process::id()));
        fs::create_dir(&path).unwrap();
        Self { path }
    }

    pub fn add(&self, pid: u32) {
        fs::write(self.path.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

impl Default for Cgroup {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}

fn mount_point(filter: &[&str]) -> PathBuf {
    run(command("findmnt", ["--first-only", "-no", "TARGET"]).args(filter)).trim().into()
}
