//! Probe definitions in tracefs. A definition alone does nothing to any process.

use crate::binary::FileOffset;
use crate::sys::{self, perf::Event};
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

const GROUP_PREFIX: &str = "stalltrace_";
/// Each tracer that starts can spoil one.
const MOST_ATTEMPTS: usize = 5;

pub struct Tracefs {
    mount: OwnedFd,
    definitions: File,
    group: String,
    defined: Vec<String>,
}

impl Tracefs {
    /// Mounts it where nobody else sees it.
    pub fn open() -> Result<Tracefs> {
        let mount = sys::mount_detached(c"tracefs")
            .or_else(|error| {
                File::open("/sys/kernel/tracing/events/..").map(OwnedFd::from).or(Err(error))
            })
            .context("cannot mount tracefs")?;
        // Opened to append: truncating it would delete everybody's probes.
        let definitions = OpenOptions::new()
            .append(true)
            .open(sys::path_of(&mount).join("uprobe_events"))
            .context("the kernel has no uprobe events (CONFIG_UPROBE_EVENTS)")?;
        let group = format!("{GROUP_PREFIX}{}_{:04x}", std::process::id(), fastrand::u16(..));
        let mut tracefs = Tracefs { mount, definitions, group, defined: Vec::new() };
        tracefs.sweep();
        Ok(tracefs)
    }

    fn path(&self, relative: &str) -> PathBuf {
        sys::path_of(&self.mount).join(relative)
    }

    /// The name of our own or another tracer's event, once for each of its probes.
    fn listed(&self) -> Vec<String> {
        let listed = fs::read(self.path("uprobe_events")).unwrap_or_default();
        let listed = String::from_utf8_lossy(&listed);
        let names = listed.lines().filter_map(|line| line.strip_prefix("p:")?.split(' ').next());
        names.filter(|name| name.starts_with(GROUP_PREFIX)).map(str::to_owned).collect()
    }

    /// Removes what killed tracers left. The kernel refuses to remove a living one's, which has
    /// an event open on each, so this needs no check of pids that may be another namespace's.
    fn sweep(&mut self) {
        for name in BTreeSet::from_iter(self.listed()) {
            self.remove(&name);
        }
    }

    fn remove(&mut self, name: &str) {
        // It is in use, or somebody else has just removed it.
        let _ = self.definitions.write_all(format!("-:{name}\n").as_bytes());
    }

    /// Defines one event with a probe at each offset. Gives its id, and its anchor on `task`.
    pub fn define(
        &mut self,
        file: &File,
        offsets: &BTreeSet<FileOffset>,
        task: u32,
    ) -> io::Result<(u32, Event)> {
        let first = self.attempt(file, offsets, task);
        (1..MOST_ATTEMPTS)
            .fold(first, |last, _| last.or_else(|_| self.attempt(file, offsets, task)))
    }

    /// Until it has its anchor, another tracer's sweep can remove it. Our next line would then define
    /// it anew, without the earlier probes, and its id may go to another event. So it is read back.
    fn attempt(
        &mut self,
        file: &File,
        offsets: &BTreeSet<FileOffset>,
        task: u32,
    ) -> io::Result<(u32, Event)> {
        let name = format!("{}/p{}", self.group, self.defined.len());
        self.defined.push(name.clone());
        for offset in offsets {
            let line = format!("p:{name} {}:{:#x}\n", sys::path_of(file).display(), offset.0);
            self.definitions.write_all(line.as_bytes())?;
        }
        let id = fs::read_to_string(self.path(&format!("events/{name}/id")))?;
        let id = id.trim().parse().map_err(io::Error::other)?;
        let anchor = Event::uprobe(id, Some(task))?;
        let probes = self.listed().iter().filter(|listed| **listed == name).count();
        if probes != offsets.len() {
            return Err(io::Error::other("another tracer removed its definition"));
        }
        Ok((id, anchor))
    }
}

impl Drop for Tracefs {
    fn drop(&mut self) {
        for name in std::mem::take(&mut self.defined) {
            self.remove(&name);
        }
    }
}
