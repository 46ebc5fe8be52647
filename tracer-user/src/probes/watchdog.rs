//! The child process that holds the armed probes.
//!
//! A tracer that is stopped cannot disarm anything. So the events and links that set breakpoints belong to
//! a small child, with a timer that kills it unless the tracer keeps in touch. Its death closes
//! them, and the kernel takes the breakpoints out.

use super::holders::{Holder, Holders};
use crate::process::cgroup;
use crate::sys::perf::Event;
use crate::sys::{
    self,
    process::{KillTimer, copy_from_parent},
};
use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use rustix::process::{Pid, Signal, kill_process};
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// The hidden subcommand that runs [`serve`].
pub const COMMAND: &str = "watchdog";
/// How long the watchdog waits for word from the tracer: while malloc is armed, and while only
/// functions that have proved to be rare are.
pub const SHORT_TIMEOUT_MS: u32 = 70;
pub const LONG_TIMEOUT_MS: u32 = 1000;
/// Arming visits every process that maps the file, and waits for their forks.
const ARMING_MS: u32 = 2000;
const HEARTBEAT: u32 = u32::MAX;

/// A probe, armed in one task's address space, or in all if `task` is 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Armed {
    pub probe: u32,
    pub task: u32,
    /// 1 if it is armed by a link, and then the task is a process.
    pub is_link: u32,
    /// Otherwise the tracer's descriptor of its anchor.
    pub anchor: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    /// How many [`Armed`] follow, or [`HEARTBEAT`].
    count: u32,
    /// 0 is for ever.
    timeout_ms: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reply {
    /// Its CPU time since the last reply.
    pub cpu_ns: u64,
    /// The `errno` of a probe that could not be armed, or 0.
    pub error: i64,
}

pub struct Watchdog {
    child: Child,
    socket: UnixStream,
    /// Its end tells the watchdog that the tracer has died.
    _lifeline: Option<UnixStream>,
    guarded: bool,
}

impl Watchdog {
    /// Unless it is `guarded`, the probes stay armed while the tracer is stopped. `--exact` needs
    /// that, since it may miss no call.
    pub fn start(guarded: bool) -> Result<Watchdog> {
        let ((socket, theirs), (lifeline, their_lifeline)) =
            (UnixStream::pair()?, UnixStream::pair()?);
        let child = Command::new("/proc/self/exe")
            .arg0("stalltrace")
            .arg(COMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(OwnedFd::from(their_lifeline))
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start the process that holds the probes")?;
        let _lifeline = sys::process::hold_until_death(lifeline);
        let mut watchdog = Watchdog { child, socket, _lifeline, guarded };
        watchdog.hold(&[], 0).context("the process that holds the probes did not start")?;
        Ok(watchdog)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn restart(&mut self) -> Result<()> {
        *self = Watchdog::start(self.guarded)?;
        Ok(())
    }

    fn request(&self, count: u32, timeout_ms: u32) -> Vec<u8> {
        bytemuck::bytes_of(&Request { count, timeout_ms: timeout_ms * u32::from(self.guarded) })
            .to_vec()
    }

    /// Arms these and disarms all others. An error means that the watchdog is dead.
    pub(super) fn hold(&mut self, armed: &[Armed], timeout_ms: u32) -> io::Result<Reply> {
        let mut message = self.request(armed.len() as u32, timeout_ms);
        message.extend(bytemuck::cast_slice(armed));
        self.socket.write_all(&message)?;
        receive(&mut self.socket)
    }

    pub(super) fn heartbeat(&mut self, timeout_ms: u32) -> io::Result<()> {
        self.socket.write_all(&self.request(HEARTBEAT, timeout_ms))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // It ends by itself, since killing it could interrupt a disarming. Each step fails only if
        // it is gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = kill_process(Pid::from_child(&self.child), Signal::CONT);
        let _ = self.child.wait();
    }
}

fn receive<T: Pod>(socket: &mut impl Read) -> io::Result<T> {
    let mut value = T::zeroed();
    socket.read_exact(bytemuck::bytes_of_mut(&mut value)).map(|()| value)
}

/// What keeps a probe armed.
enum Hold {
    Event(Event),
    Link(Holder),
}

fn arm(Armed { probe, task, is_link, .. }: Armed, holders: &mut Holders) -> io::Result<Hold> {
    match is_link {
        0 => Event::uprobe(probe, Some(task).filter(|task| *task != 0)).map(Hold::Event),
        _ => holders.arm(probe, task).map(Hold::Link),
    }
}

/// The watchdog's own life. It ends when the tracer's end of the socket closes.
pub fn serve() -> io::Result<()> {
    sys::process::leave_session();
    // It must die of its timer when the tracer is frozen. In a container it may have no way out.
    let _ = cgroup::leave_freezer();
    sys::process::make_thread_urgent();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut lifeline, requests) =
        (UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?), socket.try_clone()?);
    std::thread::spawn(move || {
        sys::process::make_thread_urgent();
        let _ = lifeline.read_exact(&mut [0]);
        requests.shutdown(Shutdown::Read)
    });
    let timer = KillTimer::new()?;
    let (mut held, mut holders) = (BTreeMap::new(), Holders::default());
    // The last close of an anchor holds up every disarming for grace periods. With these copies, that
    // comes after the disarming even if the tracer is killed.
    let mut anchors = BTreeMap::new();
    let result = obey(&socket, &timer, &mut held, &mut holders, &mut anchors);
    timer.set(0);
    holders.close(links_among(held.into_values()));
    result
}

/// Closes the others.
fn links_among(holds: impl Iterator<Item = Hold>) -> Vec<Holder> {
    let link = |hold| match hold {
        Hold::Event(event) => {
            drop(event);
            None
        }
        Hold::Link(holder) => Some(holder),
    };
    holds.filter_map(link).collect()
}

fn obey(
    mut socket: &UnixStream,
    timer: &KillTimer,
    held: &mut BTreeMap<Armed, Hold>,
    holders: &mut Holders,
    anchors: &mut BTreeMap<i32, io::Result<OwnedFd>>,
) -> io::Result<()> {
    let (mut requests, mut cpu_ns) = (io::BufReader::new(socket), 0);
    // Its own calls of the allocator would hit the anchors' breakpoints, so buffers are reused.
    let mut wanted: Vec<Armed> = Vec::new();
    while let Ok(Request { count, timeout_ms }) = receive(&mut requests) {
        let guarded = u32::from(timeout_ms != 0);
        if count != HEARTBEAT {
            wanted.resize(count as usize, Armed::zeroed());
            requests.read_exact(bytemuck::cast_slice_mut(&mut wanted))?;
            let mut error = 0;
            for armed in &wanted {
                if held.contains_key(armed) {
                    continue;
                }
                if armed.is_link == 0 {
                    anchors.entry(armed.anchor).or_insert_with(|| copy_from_parent(armed.anchor));
                }
                timer.set(guarded * ARMING_MS);
                match arm(*armed, holders) {
                    Ok(hold) => held.extend([(*armed, hold)]),
                    Err(failure) if failure.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(failure) => error = failure.raw_os_error().unwrap_or(libc::EIO).into(),
                }
            }
            // To be killed now would leave breakpoints behind.
            timer.set(0);
            let unwanted = held.extract_if(.., |armed, _| !wanted.contains(armed));
            holders.disarm(links_among(unwanted.map(|(_, hold)| hold)));
            let before_ns = std::mem::replace(&mut cpu_ns, sys::process_cpu_ns());
            let reply = Reply { cpu_ns: cpu_ns - before_ns, error };
            socket.write_all(bytemuck::bytes_of(&reply))?;
        }
        timer.set(if held.is_empty() { 0 } else { timeout_ms });
    }
    Ok(())
}
