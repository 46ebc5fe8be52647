//! Turns the text of a statement into its shape, and numbers the sessions. No text leaves here as
//! it was read.

use super::cache::{Cache, hash};
use super::shapes::{ShapeKey, Shapes};
use super::translate::Translator;
use crate::capture::{Request, Session, SessionId};
use crate::observation::Observation;
use crate::process::memory::Live;
use crate::process::{Process, Serial};
use crate::programs::{Details, Reader, Sessions};
use rustc_hash::FxHashMap;
use stalltrace_common::events;
use stalltrace_common::fingerprint::fingerprint;
use stalltrace_common::records::Thread;
use stalltrace_common::requests::{Located, NO_REQUEST};

const MOST_SESSIONS: usize = 20_000;
const GENERATION: usize = 100_000;

/// A request whose shape may yet gain or lose its id.
type Known = (Option<ShapeKey>, Option<SessionId>);

#[derive(Default)]
pub struct Requests {
    by_id: Cache<Known, GENERATION>,
    by_fingerprint: Cache<Option<ShapeKey>, GENERATION>,
    pub shapes: Shapes,
    /// By the process, or for one that is not traced, a traced one of its server.
    by_number: FxHashMap<(Serial, u32), SessionId>,
    /// Each with the statement that it was last seen to run.
    sessions: Vec<(Session, Option<ShapeKey>)>,
}

impl Requests {
    pub fn get(&mut self, id: u64) -> Request {
        let (shape, session) = self.known(id);
        if let (Some(_), Some(session)) = (shape, session) {
            self.sessions[session.0 as usize].1 = shape;
        }
        Request { statement: shape.and_then(|shape| self.shapes.id(shape)), session }
    }

    fn known(&mut self, id: u64) -> Known {
        (id != NO_REQUEST).then(|| self.by_id.get(id).copied()).flatten().unwrap_or_default()
    }

    pub fn last_statement(&self, session: SessionId) -> Option<ShapeKey> {
        self.sessions[session.0 as usize].1
    }
}

/// A session as it was read from here, with the text of its statement.
pub struct Seen {
    pub located: Located,
    pub text: Vec<u8>,
}

impl Seen {
    pub fn of(sessions: &dyn Sessions, reader: Reader, thread_pointer: u64) -> Option<Seen> {
        let mut memory = reader.memory;
        let located = sessions.layout(reader.bias).locate(thread_pointer, &mut memory)?;
        let text = match located.text {
            0 => Vec::new(),
            at => memory.text(at, located.most_bytes as usize)?,
        };
        Some(Seen { located, text })
    }

    pub fn hash(&self) -> u64 {
        hash((bytemuck::bytes_of(&self.located), &self.text))
    }
}

impl Translator {
    /// The caller must make sure that the thread has slept meanwhile.
    pub fn see(&mut self, process: &Process, thread: &Thread) -> Option<Seen> {
        let (sessions, bias) = self.servers.sessions(process)?;
        sessions.layout(bias).speaks_for(&thread.who).then_some(())?;
        Seen::of(
            &*sessions,
            Reader { memory: Live::of(thread.who.tid), bias },
            thread.thread_pointer,
        )
    }

    /// Gives the request an id, as the kernel would.
    pub fn add_seen(&mut self, process: &Process, tid: u32, seen: Seen) -> u64 {
        let request = self.request(process, tid, &seen.located, &seen.text).unwrap_or_default();
        // The kernel's ids are odd.
        let id = hash(request) << 2 | 2;
        self.requests.by_id.insert(id, request);
        id
    }

    pub fn add_request(
        &mut self,
        process: &Process,
        event: &events::Request,
        text: &[u8],
    ) -> Option<()> {
        let request = self.request(process, event.who.tid, &event.located, text)?;
        self.requests.by_id.insert(event.id, request);
        Some(())
    }

    fn request(
        &mut self,
        process: &Process,
        tid: u32,
        located: &Located,
        text: &[u8],
    ) -> Option<Known> {
        let (sessions, bias) = self.servers.sessions(process)?;
        self.threads.thread(process, (tid, u64::MAX), &mut self.servers, &mut self.out);
        let reader = Reader { memory: Live::of(tid), bias };
        Some((
            self.statement(&*sessions, text, located.command.wrapping_sub(bias)),
            self.session(&*sessions, process, reader, located),
        ))
    }

    pub fn statement(&mut self, of: &dyn Sessions, text: &[u8], command: u64) -> Option<ShapeKey> {
        let layout = of.layout(0);
        let key =
            hash((fingerprint(text), layout.pointer, (layout.command_at != 0).then_some(command)));
        let Requests { by_fingerprint, shapes, .. } = &mut self.requests;
        if let Some(&mut known) = by_fingerprint.get(key)
            && known.is_none_or(|shape| shapes.text(shape).is_some())
        {
            return known;
        }
        let shape = of.shape(text, command).map(|shape| shapes.add(shape, &mut self.out));
        by_fingerprint.insert(key, shape);
        shape
    }

    /// Counts time for a request's statement. This comes before the request is looked up, so that
    /// a single long wait has its statement.
    pub fn weigh(&mut self, request: u64, time_ns: u64) {
        if let (Some(shape), _) = self.requests.known(request) {
            self.requests.shapes.weigh(shape, time_ns, &mut self.out);
        }
    }

    /// The same for a wait that has not ended, which each snapshot reports anew.
    pub fn weigh_open_wait(&mut self, request: u64, time_ns: u64) {
        if let (Some(shape), _) = self.requests.known(request) {
            self.requests.shapes.favour(shape, time_ns, &mut self.out);
        }
    }

    /// A server's own threads have the id 0, and are no session.
    pub fn session(
        &mut self,
        of: &dyn Sessions,
        process: &Process,
        reader: Reader,
        located: &Located,
    ) -> Option<SessionId> {
        let (key, is_process) = ((process.serial, located.id), of.are_processes());
        let known = self.requests.by_number.get(&key).copied();
        let count = self.requests.sessions.len();
        if known.is_none() && (located.id == 0 || count >= MOST_SESSIONS) {
            if located.id != 0 {
                self.warn(format!(
                    "the limit of {MOST_SESSIONS} sessions was reached: later ones are not named"
                ));
            }
            return None;
        }
        // One that was first seen as it logged in had no user yet.
        let is_complete = |id: &SessionId| {
            self.requests.sessions[id.0 as usize].0.user.is_some() || located.text == 0
        };
        if known.as_ref().is_some_and(is_complete) {
            return known;
        }
        let Details { user, database, role } = of.details(reader, located);
        if let Some(role) = role.filter(|_| reader.memory.tid == process.pid) {
            self.threads.set_role(process, role, &mut self.servers, &mut self.out);
        }
        if known.is_some() && user.is_none() {
            return known;
        }
        let session = Session {
            id: located.id,
            process: self.process(process),
            pid: if is_process { reader.memory.tid } else { process.pid },
            is_process,
            user,
            database,
            role: role.map(Into::into),
            state: (located.text != 0).then(|| Session::ACTIVE.into()),
        };
        let id = *self.requests.by_number.entry(key).or_insert(SessionId(count as u32));
        self.out.push(Observation::Session(id, session.clone()));
        match known {
            Some(id) => self.requests.sessions[id.0 as usize].0 = session,
            None => self.requests.sessions.push((session, None)),
        }
        Some(id)
    }

    pub fn set_state(&mut self, id: SessionId, state: &str) {
        let (session, _) = &mut self.requests.sessions[id.0 as usize];
        if session.state.as_deref() != Some(state) {
            session.state = Some(state.into());
            self.out.push(Observation::Session(id, session.clone()));
        }
    }
}
