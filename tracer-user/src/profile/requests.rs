//! The statements and sessions that weights are labelled with.

use super::threads::set;
use crate::capture::{Capture, List, Request, Session, SessionId, StatementId, Tables, ThreadId};
use crate::observation::OTHER_STATEMENTS;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Requests {
    pub statements: Vec<String>,
    pub sessions: Vec<Session>,
}

impl Requests {
    pub fn displace(&mut self, id: StatementId) {
        if let Some(shape) = self.statements.get_mut(id.0 as usize) {
            *shape = OTHER_STATEMENTS.into();
        }
    }

    pub fn set_session(&mut self, id: SessionId, session: Session) {
        set(&mut self.sessions, id.0, session);
    }

    /// The session's title and the statement.
    pub fn describe(&self, request: Request) -> (Option<String>, Option<String>) {
        (
            request.session.map(|id| self.sessions[id.0 as usize].title()),
            request.statement.map(|id| self.statements[id.0 as usize].clone()),
        )
    }
}

/// Makes one statement of all that were displaced.
pub fn merge_other_statements(capture: &mut Capture) {
    if capture.statements.iter().filter(|shape| *shape == OTHER_STATEMENTS).count() > 1 {
        let key =
            |capture: &Capture, id| (capture.statements[id] != OTHER_STATEMENTS).then_some(id);
        capture.shorten(List::Statements, |capture| &mut capture.statements, key);
    }
}

/// A weight whose sample came from another thread has no session. It gets its own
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
