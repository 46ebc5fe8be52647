//! A command that we start. It is held before its `exec` until the probes are live.

use super::procfs;
use crate::sys::process::{self, Credentials};
use anyhow::{Context, Result, anyhow};
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread::JoinHandle;

/// If this is dropped, the command never runs.
pub struct Held {
    pub pid: u32,
    program: PathBuf,
    gate: UnixStream,
    /// `spawn` returns only after the `exec`.
    spawning: JoinHandle<io::Result<Child>>,
}

impl Held {
    pub fn new(words: &[OsString]) -> Result<Held> {
        let (name, arguments) = words.split_first().context("give a command after --")?;
        let program = find_program(name).with_context(|| {
            format!("cannot run {name:?}: there is no such program. Give the path of an executable")
        })?;
        let mut command = Command::new(&program);
        command.arg0(name).args(arguments);
        let user = sudo_user(&mut command);
        let (mut gate, theirs) = UnixStream::pair()?;
        process::hold_before_exec(&mut command, user, &gate, theirs);
        let spawning = std::thread::spawn(move || command.spawn());
        let mut pid = [0; 4];
        gate.read_exact(&mut pid)
            .with_context(|| format!("cannot start a process for {name:?}"))?;
        Ok(Held { pid: u32::from_ne_bytes(pid), program, gate, spawning })
    }

    pub fn release(mut self) -> Result<Launched> {
        self.gate.write_all(&[1])?;
        let spawned = self.spawning.join().map_err(|_| anyhow!("the command's start failed"))?;
        spawned.map(Launched).with_context(|| {
            let program = self.program.display();
            format!("cannot run {program}. Check that the user who called sudo can run it")
        })
    }
}

pub struct Launched(Child);

impl Launched {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Its exit status as a shell would give it, if it has ended.
    pub fn status(&mut self) -> Option<u8> {
        let status = self.0.try_wait().ok()??;
        Some(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
    }

    pub fn send_signal(&self, signal: i32) {
        process::send_signal(self.pid(), signal);
    }
}

pub(super) fn find_program(name: &OsStr) -> Option<PathBuf> {
    let runs = |path: &PathBuf| {
        path.metadata()
            .is_ok_and(|about| about.is_file() && about.permissions().mode() & 0o111 != 0)
    };
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(runs);
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    std::env::split_paths(&path).map(|directory| directory.join(name)).find(runs)
}

/// The user who called sudo, whose home and name the command gets too. The files are read
/// directly, because a static binary cannot load the system's name services.
fn sudo_user(command: &mut Command) -> Option<Credentials> {
    let (uid, gid) = process::sudo_caller().filter(|(uid, _)| *uid != 0)?;
    let mut groups = vec![gid];
    let users = records("/etc/passwd".as_ref());
    if let Some([name, _, _, _, _, home, ..]) =
        users.iter().find(|user| user.get(2) == Some(&uid.to_string())).map(Vec::as_slice)
    {
        command.env("USER", name).env("LOGNAME", name).env("HOME", home);
        for group in records("/etc/group".as_ref()) {
            if let [_, _, gid, members] = group.as_slice()
                && members.split(',').any(|member| member == name)
            {
                groups.extend(gid.parse::<u32>());
            }
        }
    }
    Some(Credentials { uid, gid, groups })
}

fn records(path: &Path) -> Vec<Vec<String>> {
    let text = procfs::read(path).unwrap_or_default();
    text.lines().map(|line| line.split(':').map(str::to_owned).collect()).collect()
}
