//! The signals that end a recording.

use crate::process::Launched;
use crate::sys;
use anyhow::Result;
use std::task::Poll;
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    pub fn listen() -> Result<Signals> {
        let listen = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        // `nohup` asks us to outlive the terminal. An ignored SIGINT says no such thing: a script
        // starts each background job so, and may still end it with that signal.
        let hangup = Some(libc::SIGHUP).filter(|number| !sys::process::is_ignored(*number));
        [libc::SIGINT, libc::SIGTERM]
            .into_iter()
            .chain(hangup)
            .map(listen)
            .collect::<Result<_>>()
            .map(Signals)
    }

    pub async fn next(&mut self) -> i32 {
        std::future::poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let came = signals.find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            came.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Waits for a command, and passes signals on to it, `pending` first.
pub fn wait_for(command: &mut Launched, mut pending: Option<i32>) -> Result<u8> {
    runtime()?.block_on(async {
        let mut signals = Signals::listen()?;
        loop {
            if let Some(status) = command.status() {
                return Ok(status);
            }
            pending.into_iter().for_each(|signal| command.send_signal(signal));
            pending = tokio::time::timeout(Duration::from_millis(20), signals.next()).await.ok();
        }
    })
}
