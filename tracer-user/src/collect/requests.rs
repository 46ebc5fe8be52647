//! Turns the text of a statement into its shape, and numbers the shapes and the sessions. No text
//! leaves here as it was read.

use super::translate::Translator;
use crate::capture::{Request, Session, SessionId, StatementId};
use crate::observation::Observation;
use crate::programs::{Details, Reader, Sessions};
use crate::target::memory::Live;
use crate::target::{Process, Serial};
use rustc_hash::FxHashMap;
use stalltrace_common::events;
use stalltrace_common::fingerprint::fingerprint;
use stalltrace_common::records::Thread;
use stalltrace_common::requests::{Located, NO_REQUEST};
use std::hash::{BuildHasher, Hash};

const MOST_SHAPES: usize = 5000;
const LATER_SHAPES: &str = "[other statements]";
const MOST_SESSIONS: usize = 20_000;
const GENERATION: usize = 100_000;

/// Forgets what has not been asked for while a generation of newer entries came.
struct Recent<V>([FxHashMap<u64, V>; 2]);

impl<V> Default for Recent<V> {
    fn default() -> Self {
        Recent(Default::default())
    }
}

impl<V: Copy> Recent<V> {
    fn get(&mut self, key: u64) -> Option<V> {
        self.0[0].get(&key).copied().or_else(|| {
            let value = self.0[1].remove(&key)?;
            self.insert(key, value);
            Some(value)
        })
    }

    fn insert(&mut self, key: u64, value: V) {
        if self.0[0].len() >= GENERATION {
            self.0[1] = std::mem::take(&mut self.0[0]);
        }
        self.0[0].insert(key, value);
    }
}

fn hash(value: impl Hash) -> u64 {
    std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new().hash_one(value)
}

#[derive(Default)]
pub struct Requests {
    by_id: Recent<Request>,
    by_fingerprint: Recent<Option<StatementId>>,
    by_shape: FxHashMap<String, StatementId>,
    shapes: Vec<String>,
    /// By the process, or for one that is not traced, a traced one of its server.
    by_number: FxHashMap<(Serial, u32), SessionId>,
    /// Each with the statement that it was last seen to run.
    sessions: Vec<(Session, Option<StatementId>)>,
}

impl Requests {
    pub fn get(&mut self, id: u64) -> Request {
        let request = (id != NO_REQUEST).then(|| self.by_id.get(id)).flatten().unwrap_or_default();
        if let Request { session: Some(session), statement: Some(_) } = request {
            self.sessions[session.0 as usize].1 = request.statement;
        }
        request
    }

    pub fn last_statement(&self, session: SessionId) -> Option<StatementId> {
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
    ) -> Option<Request> {
        let (sessions, bias) = self.servers.sessions(process)?;
        self.threads.thread(process, (tid, u64::MAX), &mut self.servers, &mut self.out);
        let reader = Reader { memory: Live::of(tid), bias };
        Some(Request {
            statement: self.statement(&*sessions, text, located.command.wrapping_sub(bias)),
            session: self.session(&*sessions, process, reader, located),
        })
    }

    pub fn statement(
        &mut self,
        of: &dyn Sessions,
        text: &[u8],
        command: u64,
    ) -> Option<StatementId> {
        let layout = of.layout(0);
        let key =
            hash((fingerprint(text), layout.pointer, (layout.command_at != 0).then_some(command)));
        if let Some(known) = self.requests.by_fingerprint.get(key) {
            return known;
        }
        let id = of.shape(text, command).map(|shape| self.number_shape(shape));
        self.requests.by_fingerprint.insert(key, id);
        id
    }

    fn number_shape(&mut self, mut shape: String) -> StatementId {
        let count = self.requests.by_shape.len();
        if count >= MOST_SHAPES && !self.requests.by_shape.contains_key(&shape) {
            self.warn(format!(
                "the limit of {MOST_SHAPES} statements was reached: later ones are merged as \
                 {LATER_SHAPES}"
            ));
            shape = LATER_SHAPES.into();
        }
        *self.requests.by_shape.entry(shape).or_insert_with_key(|shape| {
            self.out.push(Observation::Statement(shape.clone()));
            self.requests.shapes.push(shape.clone());
            StatementId(count as u32)
        })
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

    pub fn shape(&self, id: StatementId) -> &str {
        &self.requests.shapes[id.0 as usize]
    }
}
