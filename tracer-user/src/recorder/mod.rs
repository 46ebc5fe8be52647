//! Runs a recording: what `collect` observes goes to `profile`, and captures come out.

mod ends;
mod journal;
mod pauses;
mod service;
mod session;
mod signals;
mod timer;

pub use journal::replay;
pub use signals::{Signals, runtime, wait_for};

use crate::capture::{CallReport, Capture};
use crate::collect::{Detail, Namer, Options, check_descriptors};
use crate::process::{Held, Launched, Selector};
use crate::profile::Settled;
use crate::sys;
use anyhow::{Context, Result, anyhow};
use service::{Request, Service, Status};
use session::{Extent, Reply};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

/// How many trees of calls, and messages, may wait for a slow reader.
const QUEUED_REPORTS: usize = 20_000;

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
    replies: mpsc::Receiver<Result<Reply>>,
    /// Closes when the recording is over.
    pub call_reports: mpsc::Receiver<CallReport>,
    /// What the kernel programs have logged, if the options are verbose.
    pub log: mpsc::Receiver<String>,
    /// Carries nothing, and closes when the recording is over.
    running: mpsc::Receiver<()>,
    status: Arc<Status>,
    /// For each [`Detail`].
    namers: [Namer; 2],
    debug_dirs: Vec<PathBuf>,
    command: Option<Launched>,
    thread: Option<JoinHandle<()>>,
}

impl Recording {
    /// Calls `announce` once the probes are live, and before a command is let go.
    pub fn start(options: Options, announce: impl FnOnce(&Started)) -> Result<Recording> {
        sys::process::raise_limits();
        sys::fix_heap_thresholds();
        check_descriptors()?;
        let held = match &options.selector {
            Selector::Command(words) => Some(Held::new(words)?),
            _ => None,
        };
        let (requests, inbox) = tokio::sync::mpsc::unbounded_channel();
        let ((report_start, start), (outbox, replies)) = (mpsc::channel(), mpsc::channel());
        let namers =
            [Detail::Brief, Detail::Full].map(|detail| Namer::new(&options.debug_dirs, detail));
        let debug_dirs = options.debug_dirs.clone();
        let status = Arc::new(Status::default());
        let (alive, running) = mpsc::channel();
        let queued = |wanted: bool| if wanted { QUEUED_REPORTS } else { 0 };
        let (report_call, call_reports) = mpsc::sync_channel(queued(options.calls.is_some()));
        let (write_log, log) = mpsc::sync_channel(queued(options.verbose));
        let service = Service {
            started: report_start,
            requests: inbox,
            replies: outbox,
            log: write_log,
            alive: Some(alive),
            status: status.clone(),
        };
        let command_pid = held.as_ref().map(|held| held.pid);
        let thread = std::thread::spawn(move || service.run(options, command_pid, report_call));
        let mut recording = Recording {
            requests,
            replies,
            call_reports,
            log,
            running,
            status,
            namers,
            debug_dirs,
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

    /// What a watch keeps, from about `from_ns` on. Times count from the start of the recording.
    pub fn recent(&mut self, from_ns: u64, detail: Detail) -> Result<(Capture, Settled)> {
        let Reply { capture, new_code, settled, .. } = self.send(false, Extent::Since(from_ns))?;
        let symbols = match detail {
            Detail::Brief => self.namers[detail as usize].name_only(new_code),
            // What was read of debug files is not kept.
            Detail::Full => Namer::new(&self.debug_dirs, detail).name_only(new_code),
        };
        let capture = Capture { partial: false, ..capture.symbolize(&symbols) };
        Ok((capture, settled.context("the recording keeps no history")?))
    }

    /// The one that ended the recording.
    pub fn signal(&self) -> Option<i32> {
        Some(self.status.signal.load(Relaxed)).filter(|signal| *signal != 0)
    }

    /// For a caller that outlives the recording.
    pub fn take_command(&mut self) -> Option<Launched> {
        self.command.take()
    }

    /// Whether the tables that only grow have grown large.
    pub fn is_crowded(&self) -> bool {
        self.status.is_crowded.load(Relaxed)
    }

    /// For the next seconds, from the budget's savings.
    pub fn sample_densely(&self) {
        self.status.wants_density.store(true, Relaxed);
    }

    fn send(&mut self, last: bool, extent: Extent) -> Result<Reply> {
        let stopped = || anyhow!("the recorder has stopped. Please report this as a bug");
        self.requests.send(Request { last, extent }).map_err(|_| stopped())?;
        self.replies.recv().map_err(|_| stopped())?
    }

    fn ask(&mut self, last: bool, detail: Detail) -> Result<Capture> {
        let known_locations = self.namers[detail as usize].known_locations();
        let Reply { capture, new_code, journal, ends, .. } =
            self.send(last, Extent::All { known_locations })?;
        let assembled_cpu_ns = sys::process_cpu_ns();
        let namer = &mut self.namers[detail as usize];
        let symbols = namer.name(new_code);
        let mut capture = capture.symbolize(symbols);
        ends.state(&mut capture, assembled_cpu_ns);
        if let Some(Err(error)) = journal.map(|journal| journal.finish(symbols)) {
            capture.warnings.push(format!("the journal is incomplete: {error}"));
        }
        Ok(capture)
    }

    /// Fails if the recorder has. What it had seen until then is in the capture all the same.
    pub fn outcome(&self) -> Result<()> {
        self.status.failure.get().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
    }

    /// The pid of the launched command, if that has not ended.
    pub fn running_command(&mut self) -> Option<u32> {
        self.command.as_mut().and_then(|command| command.status().is_none().then(|| command.pid()))
    }

    /// Waits for the launched command, and gives its exit status. It gets the signal that ended
    /// the recording, and any that come later.
    pub fn wait_for_command(&mut self) -> Result<Option<u8>> {
        let signal = self.signal();
        self.command.as_mut().map(|command| wait_for(command, signal)).transpose()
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
