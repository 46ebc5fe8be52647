//! MySQL, which exports even InnoDB's functions. MariaDB shares most of its settings.

pub(super) mod connections;
mod queues;
pub(super) mod remedies;
#[cfg(test)]
mod tests;

use super::{Meaning, Patterns, Program, Remedy, Server};
use crate::binary::Binary;
use crate::binary::code::Root;
use crate::capture::LockKind;
use connections::{Connections, fields};
use std::sync::Arc;

pub struct MySql;

pub(super) const HOLDERS: &str =
    "who took a lock before the attach, for which candidates are named";

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    (Meaning::Lock(LockKind::Metadata, "metadata lock"), &["MDL_wait::timed_wait"]),
    (Meaning::Lock(LockKind::InnodbRow, "InnoDB row lock"), &["lock_wait_suspend_thread"]),
    (Meaning::Lock(LockKind::Rwlock, "InnoDB latch"), &["sync_array_wait_event"]),
    (Meaning::Work, &["dispatch_command"]),
    (Meaning::Idle, &["Binlog_sender::*"]),
    (Meaning::BehindFlush, &["*tage_manager::enroll_for", "log_write_up_to"]),
    // InnoDB holds the temporary tables that go to disk, and reads only those without versions.
    (Meaning::Temporary, &[
        "create_ondisk_from_heap", "ha_innobase::intrinsic_table_write_row", "row_search_no_mvcc",
        "merge_buffers",
    ]),
    (Meaning::Wrapper, &[
        "MDL_wait::*", "MDL_lock::*", "MDL_context::acquire_lock*", "MDL_context::release_*",
        "MDL_context::upgrade_shared_lock", "os_event::*", "os_event_*", "sync_array_wait_event",
        "rw_lock_*", "TTASEventMutex<*", "mutex_enter_inline<*",
    ]),
];

impl Program for MySql {
    fn name(&self) -> &'static str {
        "MySQL"
    }

    fn recognise(&self, binary: &Binary) -> Option<Server> {
        binary.symbol_address("_Z16thd_query_unsafeP3THD")?;
        let row_lock_wait = binary.symbol_address("_Z24lock_wait_suspend_threadP9que_thr_t");
        let hidden_locks = row_lock_wait.is_none().then_some("the names of InnoDB's functions");
        let sessions =
            connections(binary).and_then(|found| Some(Arc::new(found.checked(binary)?) as _));
        Some(Server {
            blind_to: vec![HOLDERS],
            hidden_locks,
            sessions,
            settings: remedies::settings(binary),
            ..Server::default()
        })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn lock_title(&self, kind: LockKind, name: &str) -> Option<&'static str> {
        Some(match (kind, name) {
            (LockKind::InnodbRow, _) => "InnoDB row locks",
            (LockKind::Metadata, _) => "a metadata lock",
            (_, "InnoDB latch") => "InnoDB latches",
            _ => return None,
        })
    }

    fn remedies(&self) -> &'static [&'static [Remedy]] {
        &[remedies::SHARED, remedies::OWN, remedies::LAST]
    }
}

fn connections(binary: &Binary) -> Option<Connections> {
    let first = |function| fields(binary, function).first().copied();
    let account = first("_Z24thd_get_security_contextP3THDPP16Security_context");
    let name = fields(binary, "_ZNK16Security_context4userEv").into_iter().min();
    let setter = binary.touches("_ZN3THD6set_dbERK17MYSQL_LEX_CSTRING").into_iter();
    let written =
        setter.filter(|touch| touch.writes).filter_map(|t| t.field.from(Root::FirstArgument));
    Some(Connections {
        pointer: binary.elf.thread_local("current_thd")?,
        text_at: fields(binary, "_Z16thd_query_unsafeP3THD").into_iter().min()?,
        database_at: written.map(|[at]| at).min(),
        user_at: account.zip(name).map(Into::into),
        status_at: first("_Z36thd_in_active_multi_stmt_transactionPK3THD"),
    })
}
