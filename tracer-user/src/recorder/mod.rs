//! Joins the targets, the probes and the governor into a capture.

mod allocator;
mod cadence;
mod calls;
mod collector;
mod draft;
mod follower;
mod ledger;
mod naming;
mod roster;
mod scope;
mod service;
mod session;
mod setup;
mod signals;
mod sleepers;
mod stacks;
mod timeline;
mod waits;

pub use calls::{CallOptions, CallReport};
pub use follower::unprobed_text;
pub use setup::abilities;
pub use signals::{Signals, runtime};

use crate::capture::Capture;
use crate::target::{Held, Launched, Selector};
use anyhow::{Context, Result, anyhow};
use draft::Draft;
use naming::{Detail, Namer};
use service::{Line, Request, Status};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

pub const DEFAULT_BUDGET: f64 = 0.02;

/// Which kinds of event to record.
#[derive(Clone, Copy)]
pub struct Kinds {
    pub alloc: bool,
    pub wait: bool,
    pub cpu: bool,
}

#[derive(Clone)]
pub struct Options {
    pub selector: Selector,
    pub duration: Option<Duration>,
    pub kinds: Kinds,
    /// `None` records every event.
    pub budget: Option<f64>,
    pub lifetimes: bool,
    pub timeline: bool,
    pub follow_children: bool,
    pub allow_risky_kernel: bool,
    pub debug_dirs: Vec<PathBuf>,
    pub calls: Option<CallOptions>,
}

impl Options {
    pub fn new(selector: Selector) -> Options {
        Options {
            selector,
            duration: None,
            kinds: Kinds { alloc: true, wait: true, cpu: true },
            budget: Some(DEFAULT_BUDGET),
            lifetimes: false,
            timeline: false,
            follow_children: true,
            allow_risky_kernel: false,
            debug_dirs: Vec::new(),
            calls: None,
        }
    }
}

/// How the start went.
pub struct Started {
    /// The pids and names of the running targets.
    pub processes: Vec<(u32, String)>,
    /// What cannot be recorded, and why.
    pub warnings: Vec<String>,
}

pub struct Progress {
    pub elapsed: Duration,
    pub stacks: u64,
    /// The estimated slowdown so far, as a share of 1.
    pub overhead: f64,
}

/// A recording, which runs on a thread of its own. Dropping it waits until the probes are gone.
pub struct Recording {
    requests: tokio::sync::mpsc::UnboundedSender<Request>,
    drafts: mpsc::Receiver<Result<Draft>>,
    /// Carries nothing, and closes when the recording is over.
    running: mpsc::Receiver<()>,
    status: Arc<Status>,
    /// For each [`Detail`].
    namers: [Namer; 2],
    command: Option<Launched>,
    thread: Option<JoinHandle<()>>,
}

impl Recording {
    /// Calls `announce` once the probes are live, and before a command is let go.
    pub fn start(options: Options, announce: impl FnOnce(&Started)) -> Result<Recording> {
        let held = match &options.selector {
            Selector::Command(words) => Some(Held::new(words)?),
            _ => None,
        };
        let (requests, inbox) = tokio::sync::mpsc::unbounded_channel();
        let ((report_start, start), (outbox, drafts)) = (mpsc::channel(), mpsc::channel());
        let namers =
            [Detail::Brief, Detail::Full].map(|detail| Namer::new(&options.debug_dirs, detail));
        let status = Arc::new(Status::default());
        let (alive, running) = mpsc::channel();
        let line = Line {
            started: report_start,
            requests: inbox,
            drafts: outbox,
            alive: Some(alive),
            status: status.clone(),
        };
        let command_pid = held.as_ref().map(|held| held.pid);
        let thread = std::thread::spawn(move || line.run(options, command_pid));
        let mut recording = Recording {
            requests,
            drafts,
            running,
            status,
            namers,
            command: None,
            thread: Some(thread),
        };
        announce(&start.recv().context("the recorder stopped before it began")??);
        recording.command = held.map(Held::release).transpose()?;
        Ok(recording)
    }

    /// True once its time is up, its targets have ended, or a signal has come.
    pub fn is_over(&self) -> bool {
        self.wait_until_over(Duration::ZERO)
    }

    pub fn wait_until_over(&self, longest: Duration) -> bool {
        self.running.recv_timeout(longest) == Err(mpsc::RecvTimeoutError::Disconnected)
    }

    pub fn progress(&self) -> Progress {
        let elapsed_ns = self.status.elapsed_ns.load(Relaxed);
        Progress {
            elapsed: Duration::from_nanos(elapsed_ns),
            stacks: self.status.stacks.load(Relaxed),
            overhead: self.status.overhead_ns.load(Relaxed) as f64 / elapsed_ns.max(1) as f64,
        }
    }

    /// Everything so far. Sampled allocations lag until their window's period is over.
    pub fn snapshot(&mut self) -> Result<Capture> {
        self.ask(false, Detail::Full)
    }

    /// A cheaper snapshot, whose frames have only their functions' names.
    pub fn checkpoint(&mut self) -> Result<Capture> {
        self.ask(false, Detail::Brief)
    }

    /// Stops the recording, and gives all of it. The probes are taken down in the background.
    pub fn finish(&mut self) -> Result<Capture> {
        self.ask(true, Detail::Full)
    }

    fn ask(&mut self, last: bool, detail: Detail) -> Result<Capture> {
        let namer = &mut self.namers[detail as usize];
        let stopped = || anyhow!("the recorder has stopped. Please report this as a bug");
        let request = Request { last, known_locations: namer.known_locations() };
        self.requests.send(request).map_err(|_| stopped())?;
        Ok(namer.name(self.drafts.recv().map_err(|_| stopped())??))
    }

    /// The pid of the launched command, if that has not ended.
    pub fn running_command(&mut self) -> Option<u32> {
        self.command.as_mut().and_then(|command| command.status().is_none().then(|| command.pid()))
    }

    /// Waits for the launched command, and gives its exit status. It gets the signal that ended
    /// the recording, and any that come later.
    pub fn wait_for_command(&mut self) -> Result<Option<u8>> {
        let signal = Some(self.status.signal.load(Relaxed)).filter(|signal| *signal != 0);
        self.command.as_mut().map(|command| signals::wait_for(command, signal)).transpose()
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.requests = tokio::sync::mpsc::unbounded_channel().0;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
