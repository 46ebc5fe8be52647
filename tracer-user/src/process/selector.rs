//! From what the user asked for to the processes that it means.

use super::{cgroup, procfs};
use anyhow::{Result, bail, ensure};
use std::ffi::OsString;
use std::path::PathBuf;

/// The kernel cuts a process's name to this many bytes.
const NAME_BYTES: usize = 15;

#[derive(Clone, Debug)]
pub enum Selector {
    Pids(Vec<u32>),
    Name(String),
    Cgroup(PathBuf),
    All,
    Command(Vec<OsString>),
}

impl Selector {
    /// The processes that it means now. It is an error if there are none.
    pub fn resolve(&self) -> Result<Vec<u32>> {
        let found = match self {
            Selector::Pids(pids) => {
                pids.iter().map(|pid| process_of(*pid)).collect::<Result<_>>()?
            }
            Selector::Name(name) => {
                let mut found = procfs::pids();
                found.retain(|pid| is_named(*pid, name) && is_traceable(*pid));
                let cut = match name.len() > NAME_BYTES {
                    true => format!(", which shows their first {NAME_BYTES} bytes"),
                    false => String::new(),
                };
                ensure!(
                    !found.is_empty(),
                    "no such process: none is named {name:?}. List the names with `ps -e`{cut}, or \
                     give a pid with -p"
                );
                found
            }
            Selector::Cgroup(path) => {
                let directory = cgroup::directory(path)?;
                let found = self.members();
                ensure!(
                    !found.is_empty(),
                    "no such process: the cgroup {} is empty. Find a process's cgroup in \
                     /proc/PID/cgroup",
                    directory.display()
                );
                found
            }
            Selector::All => self.members(),
            Selector::Command(_) => Vec::new(),
        };
        if let [first, ..] = found[..]
            && found.iter().all(|pid| procfs::is_32_bit(*pid))
        {
            bail!(
                "{first} is a 32-bit process, and stalltrace reads only 64-bit ones. Trace a 64-bit \
                 build of it, or use perf"
            );
        }
        Ok(found)
    }

    /// Whether processes can join it without being forked by one of its own.
    pub fn is_open(&self) -> bool {
        matches!(self, Selector::Cgroup(_) | Selector::All)
    }

    /// The present members of an open selection.
    pub fn members(&self) -> Vec<u32> {
        let mut pids = self.candidates();
        pids.retain(|pid| is_traceable(*pid));
        pids
    }

    /// Its members, and perhaps others that cannot be traced. Much cheaper to list.
    pub(super) fn candidates(&self) -> Vec<u32> {
        match self {
            Selector::Cgroup(path) => {
                cgroup::directory(path).map(|path| cgroup::members(&path)).unwrap_or_default()
            }
            Selector::All => procfs::pids(),
            _ => Vec::new(),
        }
    }
}

/// The process that a pid, or a thread's id, belongs to.
fn process_of(id: u32) -> Result<u32> {
    let (Some(stat), Some(pid)) = (procfs::stat(id), procfs::status_number(id, "Tgid")) else {
        bail!("no such process: {id}. Find its pid with `pgrep -a NAME`, or trace it with -n NAME");
    };
    ensure!(!stat.is_kernel_thread, "{id} is a kernel thread. Give the pid of a program");
    ensure!(pid != std::process::id(), "{id} is stalltrace itself. Give another pid");
    ensure!(is_traceable(pid), "no such process: {id} has exited. Give the pid of one that runs");
    Ok(pid)
}

/// Not the kernel's, not our own, and not dead. A process lives on after its first thread.
pub(super) fn is_traceable(pid: u32) -> bool {
    let ours = std::process::id();
    procfs::stat(pid).is_some_and(|stat| {
        let alive = !stat.is_zombie || procfs::tids(pid).len() > 1;
        alive
            && !stat.is_kernel_thread
            && pid != ours
            && !(stat.parent == ours && procfs::program(pid) == procfs::program(ours))
    })
}

fn is_named(pid: u32, name: &str) -> bool {
    let short = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let short = short.strip_suffix(b"\n").unwrap_or(&short);
    let program = procfs::program(pid).unwrap_or_default();
    let program = program.to_string_lossy();
    let program = program.trim_end_matches(" (deleted)");
    let may_be_cut = short.len() == NAME_BYTES && name.as_bytes().starts_with(short);
    String::from_utf8_lossy(short) == name
        || (!name.is_empty() && (program == name || program.rsplit('/').next() == Some(name)))
        || (may_be_cut && is_started_as(pid, short, name.as_bytes()))
}

/// The kernel takes a process's name from the link or the script that was run. The command line
/// has that in full, before any argument that looks like it.
fn is_started_as(pid: u32, short: &[u8], name: &[u8]) -> bool {
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let mut files =
        line.split(|byte| *byte == 0).flat_map(|word| word.split(|byte| *byte == b'/').next_back());
    // A server may have put its state after its name.
    let rest = files.find(|file| file.starts_with(short)).and_then(|file| file.strip_prefix(name));
    rest.is_some_and(|rest| matches!(rest, [] | [b' ', ..] | [b':', b' ', ..]))
}
