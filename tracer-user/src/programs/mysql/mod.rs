//! MySQL, which exports even InnoDB's functions. MariaDB shares most of its settings.

pub(super) mod connections;
mod queues;
#[cfg(test)]
mod tests;

use super::{Meaning, Patterns, Problem, Program, Server};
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
        Some(Server { blind_to: vec![HOLDERS], hidden_locks, sessions, ..Server::default() })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn lock_title(&self, kind: LockKind, name: &str) -> Option<&'static str> {
        Some(match (kind, name) {
            (LockKind::InnodbRow, _) => "InnoDB row locks",
            (LockKind::Metadata, _) => "a table's metadata lock",
            (_, "InnoDB latch") => "InnoDB latches",
            _ => return None,
        })
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        match problem {
            Problem::Temporary => Some(
                "Raise tmp_table_size, with temptable_max_ram as the bound for all sessions \
                 (sort_buffer_size for a sort), or index the GROUP BY. Every session may then take \
                 that much memory."
                    .into(),
            ),
            _ => shared_remedy(problem),
        }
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

fn end_blocker(id: u32, is_idle: bool, link: Option<u32>) -> String {
    let end = match is_idle {
        true => format!(
            "Check it in information_schema.INNODB_TRX. Have its client commit, or run KILL {id}, which rolls its transaction back."
        ),
        false => format!("Let it finish, or run KILL QUERY {id}, which fails its statement."),
    };
    match link {
        Some(link) => format!(
            "{end} KILL QUERY {link} frees the rest too, and fails only the statement in between. Run DDL under \
             lock_wait_timeout = 2."
        ),
        None => format!(
            "{end} innodb_lock_wait_timeout and lock_wait_timeout bound such waits, but fail statements."
        ),
    }
}

pub(super) fn shared_remedy(problem: Problem) -> Option<String> {
    let remedy = match problem {
        Problem::Lock(LockKind::InnodbRow, _) => {
            "Find the oldest transaction in information_schema.INNODB_TRX, and commit it or KILL its \
             connection, which rolls it back. innodb_lock_wait_timeout = 2 bounds the wait, but \
             fails the statement."
        }
        Problem::Lock(LockKind::Metadata, _) => {
            "SHOW PROCESSLIST has a DDL statement such as ALTER TABLE, and the older query or open \
             transaction that it waits for. KILL either to free the rest, which fails it. Run DDL \
             under lock_wait_timeout = 2."
        }
        Problem::Lock(_, "InnoDB latch") => {
            "Too many sessions change the same index pages. Run fewer of them at once (a pool of about \
             twice the CPUs), which makes clients queue, or drop indexes, or partition the table."
        }
        Problem::Lock(..) | Problem::Crowding => {
            "Run fewer statements at once, through a pool of about twice the CPUs. Clients then queue \
             outside instead."
        }
        Problem::Flush => {
            "Commit in larger batches, or put the logs on a faster disk. \
             innodb_flush_log_at_trx_commit = 2, and sync_binlog = 0 if the binary log is on, end the \
             wait, but a crash of the host or a loss of power then loses the last second of commits."
        }
        Problem::Reads => {
            "Raise innodb_buffer_pool_size, which takes effect at once and costs that memory, or index \
             the queries that the slow log shows to examine most rows."
        }
        Problem::Writes => {
            "Raise innodb_buffer_pool_size and innodb_io_capacity, so that sessions need not write \
             pages out themselves. That costs memory and background writes."
        }
        Problem::Blocker { id, is_idle, link } => return Some(end_blocker(id, is_idle, link)),
        Problem::HotThread { session: Some(id), .. } => {
            return Some(format!(
                "EXPLAIN its statement, which SHOW FULL PROCESSLIST has under the id {id}: a full scan \
                 wants an index. KILL QUERY {id} stops it, and fails that statement."
            ));
        }
        Problem::HotThread { tid, .. } => {
            return Some(format!(
                "Find its statement in SHOW PROCESSLIST (thread {tid} is TID or THREAD_OS_ID in the \
                 schema tables), and EXPLAIN it: a full scan wants an index. KILL QUERY stops it, and \
                 fails that statement."
            ));
        }
        Problem::Growth => {
            "If it is a session's, such as prepared statements that are never deallocated (SHOW GLOBAL STATUS \
             LIKE 'Prepared_stmt_count'), KILL of that connection frees it and rolls its transaction back."
        }
        Problem::MemoryLimit => "Or lower innodb_buffer_pool_size, which means more reads.",
        Problem::Wait => {
            "SHOW PROCESSLIST has the state and the statement of each waiting session."
        }
        _ => return None,
    };
    Some(remedy.into())
}
