//! The statements and sessions that weights are labelled with.

use crate::capture::{Request, Session, SessionId, Tables, ThreadId};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Requests {
    pub statements: Vec<String>,
    pub sessions: Vec<Session>,
}

impl Requests {
    pub fn set_session(&mut self, id: SessionId, session: Session) {
        match self.sessions.get_mut(id.0 as usize) {
            Some(known) => *known = session,
            None => self.sessions.push(session),
        }
    }

    /// The session's title and the statement.
    pub fn describe(&self, request: Request) -> (Option<String>, Option<String>) {
        (
            request.session.map(|id| self.sessions[id.0 as usize].title()),
            request.statement.map(|id| self.statements[id.0 as usize].clone()),
        )
    }
}

/// A weight that borrowed its statement from another thread has no session. It gets its own
/// thread's, if that served only one.
pub fn restore_sessions(tables: &mut Tables) {
    let mut only = FxHashMap::<ThreadId, Option<SessionId>>::default();
    for sample in tables.recorded().flat_map(|table| &table.samples) {
        if let Some(session) = sample.request.session {
            only.entry(sample.thread).or_insert(Some(session)).take_if(|known| *known != session);
        }
    }
    for sample in tables.slots_mut().flatten().flat_map(|table| &mut table.samples) {
        if let Request { statement: Some(_), session: session @ None } = &mut sample.request {
            *session = only.get(&sample.thread).copied().flatten();
        }
    }
}
