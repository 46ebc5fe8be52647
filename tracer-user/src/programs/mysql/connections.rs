//! The `THD` of MySQL and MariaDB: the record of a connection, to which its thread points.

use super::queues;
use crate::binary::Binary;
use crate::binary::code::Root;
use crate::capture::Session;
use crate::programs::sql::{self, Dialect};
use crate::programs::{Details, LiveSession, Queue, Reader, Sessions, Status};
use stalltrace_common::requests::{Located, SessionLayout};

/// An object points this far into its class's table of methods.
const METHODS_AT: u64 = 16;
const IN_TRANSACTION: u32 = 1;

/// Offsets into the record, each from a function that reads it.
pub struct Connections {
    /// From the thread pointer.
    pub pointer: u64,
    /// A pointer and a length, as the database is.
    pub text_at: u64,
    pub database_at: Option<u64>,
    /// The pointer to the account, and that to its name there.
    pub user_at: Option<[u64; 2]>,
    /// The flags that the server sends to its client after each statement.
    pub status_at: Option<u64>,
}

pub(super) struct Checked {
    pub(super) offsets: Connections,
    pub(super) id_at: u64,
    pub(super) methods: u64,
}

/// The fields of its argument that a function touches.
pub fn fields(binary: &Binary, function: &str) -> Vec<u64> {
    let touches = binary.touches(function).into_iter();
    touches.filter_map(|touch| touch.field.from(Root::FirstArgument)).map(|[at]| at).collect()
}

impl Connections {
    /// With the table of methods by which a record is known to be one.
    pub fn checked(self, binary: &Binary) -> Option<impl Sessions + use<>> {
        let id_at = *fields(binary, "thd_get_thread_id").first()?;
        Some(Checked { offsets: self, id_at, methods: binary.symbol_address("_ZTV3THD")?.0 })
    }
}

impl Sessions for Checked {
    fn layout(&self, bias: u64) -> SessionLayout {
        SessionLayout {
            pointer: self.offsets.pointer,
            is_thread_local: 1,
            first_word: self.methods.wrapping_add(bias).wrapping_add(METHODS_AT),
            id_at: self.id_at as u32,
            text_at: self.offsets.text_at as u32,
            length_at: (self.offsets.text_at as u32).wrapping_add(8),
            ..SessionLayout::default()
        }
    }

    fn shape(&self, text: &[u8], _: u64) -> Option<String> {
        sql::shape(text, Dialect::MySql)
    }

    fn details(&self, reader: Reader, located: &Located) -> Details {
        let (memory, field) = (reader.memory, |at| located.session.wrapping_add(at));
        let user = self.offsets.user_at.and_then(|[account, name]| {
            memory.name(memory.pointer(memory.pointer(field(account))?.wrapping_add(name))?)
        });
        let database = self.offsets.database_at.and_then(|at| {
            let name = memory.name(memory.pointer(field(at))?)?;
            (memory.pointer(field(at).wrapping_add(8))? == name.len() as u64).then_some(name)
        });
        // Once it has been freed, anything may lie there.
        let is_alive = memory.pointer(located.session) == Some(self.layout(reader.bias).first_word)
            && memory.int(field(self.id_at)) == Some(located.id);
        if is_alive { Details { user, database, role: None } } else { Details::default() }
    }

    fn status(&self, Reader { memory, .. }: Reader, located: &Located) -> Option<Status> {
        let in_transaction = match self.offsets.status_at {
            Some(at) => memory.int(located.session.wrapping_add(at))? & IN_TRANSACTION != 0,
            None => false,
        };
        let state = match (located.text, in_transaction) {
            (0, true) => Session::IDLE_IN_TRANSACTION,
            (0, false) => Session::IDLE,
            _ => Session::ACTIVE,
        };
        Some(Status { state, in_transaction, ..Status::default() })
    }

    fn queues(&self, sessions: &[LiveSession]) -> Vec<Queue> {
        queues::infer(sessions)
    }
}
