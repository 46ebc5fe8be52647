//! The recorder's thread: the loop that drives a session, and its channels to the caller.

use super::Started;
use super::pauses::Pauses;
use super::session::{Extent, Reply, Session};
use super::signals::{self, Signals};
use super::timer::Timer;
use crate::capture::CallReport;
use crate::collect::{Options, Sink};
use crate::observation::Observation;
use crate::sys;
use anyhow::Result;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Sender, SyncSender};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc::UnboundedReceiver;

/// Asks for a capture.
pub struct Request {
    pub last: bool,
    pub extent: Extent,
}

#[derive(Default)]
pub struct Status {
    /// The one that ended the recording, or 0.
    pub signal: AtomicI32,
    pub elapsed_ns: AtomicU64,
    pub overhead_ns: AtomicU64,
    pub stacks: AtomicU64,
    pub is_crowded: AtomicBool,
    /// Set by the caller, for the next tick.
    pub wants_density: AtomicBool,
    /// Why the recording ended before it was meant to.
    pub failure: OnceLock<String>,
}

/// A send fails only once the caller has gone, which also ends the loop.
pub struct Service {
    pub started: Sender<Result<Started>>,
    pub requests: UnboundedReceiver<Request>,
    pub replies: Sender<Result<Reply>>,
    pub log: SyncSender<String>,
    /// Dropped when the recording is over.
    pub alive: Option<Sender<()>>,
    pub status: Arc<Status>,
}

impl Service {
    pub fn run(
        mut self,
        options: Options,
        command_pid: Option<u32>,
        call_reports: SyncSender<CallReport>,
    ) {
        let outcome = signals::runtime()
            .and_then(|runtime| runtime.block_on(self.record(options, command_pid, call_reports)));
        if let Err(error) = outcome {
            let _ = self.started.send(Err(error));
        }
    }

    async fn record(
        &mut self,
        options: Options,
        command_pid: Option<u32>,
        call_reports: SyncSender<CallReport>,
    ) -> Result<()> {
        let duration = options.duration;
        let mut session = Session::start(options, command_pid, call_reports)?;
        let mut signals = Signals::listen()?;
        let processes = session.collector.processes();
        let warnings = session.output.profile.warnings();
        let _ = self.started.send(Ok(Started { processes, warnings }));

        let served = self.serve(&mut session, &mut signals, duration).await;
        let mut request = served.unwrap_or_else(|error| {
            let failure = format!("the recording ended early: {error:#}");
            session.output.take(Observation::Warning(failure.clone()));
            let _ = self.status.failure.set(failure);
            None
        });
        session.stop();
        self.pass_on_log(&mut session);
        self.alive = None;
        loop {
            if request.is_none() {
                request = self.requests.recv().await;
            }
            let Some(Request { last, extent }) = request.take() else { return Ok(()) };
            let _ = self.replies.send(session.capture(extent, last));
            if last {
                return Ok(());
            }
        }
    }

    /// Messages that nobody asked for, or that a slow reader has no room for, are dropped.
    fn pass_on_log(&self, session: &mut Session) {
        session.collector.take_log().into_iter().for_each(|message| _ = self.log.try_send(message));
    }

    /// Runs until the recording is to end. Gives the request that ended it, if one did.
    async fn serve(
        &mut self,
        session: &mut Session,
        signals: &mut Signals,
        duration: Option<Duration>,
    ) -> Result<Option<Request>> {
        let mut news = Vec::new();
        let ring = session.collector.events_fds().map(sys::watch_readable);
        let ring = ring.into_iter().collect::<Result<Vec<_>, _>>()?;
        let duration_ns = duration.and_then(|duration| duration.as_nanos().try_into().ok());
        let deadline_ns =
            session.collector.start_ns().saturating_add(duration_ns.unwrap_or(u64::MAX));
        let pauses = Pauses::if_asked_for()?;
        let pause_asked: Vec<_> = pauses.iter().map(Pauses::watch).collect::<Result<_>>()?;
        let (timer, mut tick_ns) = (Timer::new()?, 0);
        loop {
            let now_ns = sys::now_ns();
            if now_ns >= deadline_ns || session.collector.is_deserted() {
                return Ok(None);
            }
            if now_ns >= tick_ns {
                tick_ns = session.tick(now_ns)?;
                self.pass_on_log(session);
                let (status, collector) = (&self.status, &session.collector);
                status.elapsed_ns.store(collector.since_start(now_ns), Relaxed);
                status.overhead_ns.store(collector.overhead_ns(), Relaxed);
                status.stacks.store(session.output.profile.stack_count() as u64, Relaxed);
                status.is_crowded.store(session.output.profile.is_crowded(), Relaxed);
                if status.wants_density.swap(false, Relaxed) {
                    collector.sample_densely();
                }
            }
            // A descriptor that is watched wakes the thread, even if nothing awaits it.
            if !session.collector.cadence.heeds_news(now_ns) {
                news.clear();
            } else if news.is_empty() {
                let fds = session.collector.news_fds().into_iter();
                news = fds.map(sys::watch_readable).collect::<Result<_, _>>()?;
            }
            timer.set(tick_ns.min(deadline_ns))?;
            tokio::select! {
                () = any_readable(std::slice::from_ref(&timer.0)) => {}
                () = any_readable(&ring) => {}
                () = any_readable(&news) => session.collector.cadence.note_news(),
                () = any_readable(&pause_asked) => if let Some(pauses) = &pauses {
                    tick_ns += pauses.sit_out(session)?;
                },
                signal = signals.next() => {
                    self.status.signal.store(signal, Relaxed);
                    return Ok(None);
                }
                request = self.requests.recv() => match request {
                    Some(Request { last: false, extent }) => {
                        let _ = self.replies.send(session.capture(extent, false));
                    }
                    last => return Ok(last),
                },
            }
            session.wake();
        }
    }
}

async fn any_readable(fds: &[AsyncFd<OwnedFd>]) {
    std::future::poll_fn(|context| {
        let mut any = Poll::Pending;
        for fd in fds {
            if let Poll::Ready(Ok(mut ready)) = fd.poll_read_ready(context) {
                ready.clear_ready();
                any = Poll::Ready(());
            }
        }
        any
    })
    .await;
}
