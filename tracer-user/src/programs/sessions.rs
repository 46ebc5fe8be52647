//! What a server's memory tells of its clients.

use crate::capture::{Ending, LockKind};
use crate::process::memory::Live;
use stalltrace_common::requests::{Located, SessionLayout};

/// One build's way of keeping them.
pub trait Sessions: Send + Sync {
    /// For a file that is loaded at this bias.
    fn layout(&self, bias: u64) -> SessionLayout;

    /// What may be stored of a statement. `command` is the ELF address of the record that held it.
    fn shape(&self, text: &[u8], command: u64) -> Option<String>;

    /// The session may have ended since it was located.
    fn details(&self, _reader: Reader, _located: &Located) -> Details {
        Details::default()
    }

    /// `None` for a server in which sessions do not wait for each other.
    fn status(&self, _reader: Reader, _located: &Located) -> Option<Status> {
        None
    }

    /// For each of the sessions, what it waits behind.
    fn queues(&self, sessions: &[LiveSession]) -> Vec<Queue> {
        vec![Queue::default(); sessions.len()]
    }

    /// Whether its queues are read from its lock table, and not inferred.
    fn knows_holders(&self) -> bool {
        false
    }

    /// Whether each session has a process of its own, all forked from one.
    fn are_processes(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub memory: Live<'a>,
    pub bias: u64,
}

impl Reader<'_> {
    /// The pointer in the variable at an ELF address.
    pub fn variable(self, address: u64) -> Option<u64> {
        self.memory.pointer(self.bias.wrapping_add(address))
    }
}

#[derive(Default)]
pub struct Details {
    pub user: Option<String>,
    pub database: Option<String>,
    /// The job of a process that serves no client.
    pub role: Option<&'static str>,
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    pub state: &'static str,
    pub in_transaction: bool,
    pub transaction_age_ns: Option<u64>,
    /// The address of an idle session's last statement, where the server keeps that.
    pub last_text: Option<u64>,
    pub ending: Option<Ending>,
}

/// A session, and the thread that it is on.
pub struct LiveSession<'a> {
    pub reader: Reader<'a>,
    pub status: Status,
    /// The shape of the one that it runs.
    pub statement: Option<String>,
    pub awaits: Option<LockKind>,
    /// It is in the same statement as at the last read, or in the same sleep.
    pub is_steady: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    /// By their places among the sessions.
    pub behind: Vec<usize>,
    /// Something that is no traced session, such as a prepared transaction, is in front of it too.
    pub is_partial: bool,
    /// The table that it waits for.
    pub object: Option<String>,
}
