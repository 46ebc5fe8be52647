//! Pauses for the benchmark, which compares short slices of time with and without one tracer.
//!
//! Each byte from the socket that the variable names begins or ends a pause, and is answered when
//! that is done. The capture of such a recording is good only for its costs and its stacks.

use super::session::Session;
use crate::sys;
use anyhow::{Context, Result};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use tokio::io::unix::AsyncFd;

const VARIABLE: &str = "STALLTRACE_PAUSE_SOCKET";

pub struct Pauses(UnixStream);

impl Pauses {
    pub fn if_asked_for() -> Result<Option<Pauses>> {
        let socket = std::env::var_os(VARIABLE).map(UnixStream::connect).transpose();
        Ok(socket.with_context(|| format!("cannot connect to ${VARIABLE}"))?.map(Pauses))
    }

    pub fn watch(&self) -> Result<AsyncFd<OwnedFd>> {
        Ok(sys::watch_readable(self.0.as_fd())?)
    }

    /// Blocks for the pause that has been asked for, and gives its length.
    pub fn sit_out(&self, session: &mut Session) -> Result<u64> {
        let (mut socket, mut byte) = (&self.0, [0]);
        // The byte that ended the last pause has left the socket marked as readable.
        socket.set_nonblocking(true)?;
        let asked = socket.read_exact(&mut byte);
        socket.set_nonblocking(false)?;
        if asked.is_err() {
            return Ok(0);
        }
        let wait = || socket.write_all(&[0]).and_then(|()| socket.read_exact(&mut byte));
        let paused_ns = session.collector.pause(&mut session.output, wait)?;
        socket.write_all(&[0])?;
        Ok(paused_ns)
    }
}
