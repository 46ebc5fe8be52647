//! A cgroup of the test's own. Declare it before its members, so that they end first.

use crate::{command, run};
use std::fs;
use std::path::{Path, PathBuf};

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
        let unified = mount_point(&["-t", "cgroup2"]);
        let controllers = fs::read_to_string(unified.join("cgroup.controllers")).unwrap();
        let (parent, setting) = if controllers.split_whitespace().any(|name| name == "cpu") {
            fs::write(unified.join("cgroup.subtree_control"), "+cpu").unwrap();
            (unified, "cpu.max")
        } else {
            (mount_point(&["-t", "cgroup", "-O", "cpu"]), "cpu.cfs_quota_us")
        };
        let group = Self::inside(&parent);
        fs::write(group.path.join(setting), (quota_ms * 1000).to_string()).unwrap();
        group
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
