//! MariaDB. Its locks sleep on conditions, so they are known by the functions that sleep.

mod remedies;
mod row_locks;

use super::mysql::HOLDERS;
use super::mysql::connections::Connections;
use super::mysql::remedies::{LAST, SHARED};
use super::{Meaning, Patterns, Program, Remedy, Server};
use crate::binary::code::{Callee, Root};
use crate::binary::{Binary, ElfAddress};
use crate::capture::LockKind;
use std::sync::Arc;

pub struct MariaDb;

/// Stands for the function that [`row_locks`] finds, whatever its symbol.
const ROW_LOCK_WAIT: &str = "InnoDB lock wait";

const ARIA_WRITE: &str = "Aria write";

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    (Meaning::Lock(LockKind::Metadata, "metadata lock"), &["MDL_wait::timed_wait"]),
    (Meaning::Lock(LockKind::InnodbRow, "InnoDB row lock"), &[ROW_LOCK_WAIT]),
    // InnoDB's latches are all that sleeps on a bare futex, and a stripped server names none of them.
    (Meaning::Lock(LockKind::Rwlock, "InnoDB latch"), &["syscall"]),
    (Meaning::Work, &["dispatch_command"]),
    (Meaning::Idle, &["mysql_binlog_send", "MYSQL_BIN_LOG::wait_for_update*"]),
    // A commit does not wait for the log itself: its answer to the client does.
    (Meaning::BehindFlush, &[
        "net_real_write;pthread_cond_wait", "log_write_up_to", "MYSQL_BIN_LOG::write_transaction_to*",
    ]),
    (Meaning::Temporary, &[
        "create_internal_tmp_table_from_heap", "handler::ha_*_tmp_row;Aria write",
        "handler::ha_*_tmp_row;ha_maria::*", "merge_buffers", "merge_many_buff",
    ]),
    (Meaning::Wrapper, &[
        "MDL_wait::*", "MDL_lock::*", "MDL_context::acquire_lock*", "MDL_context::release_*",
        "MDL_context::upgrade_shared_lock", "inline_mysql_mutex_*", "inline_mysql_cond_*",
        "inline_mysql_rwlock_*", "psi_mutex_*", "psi_cond_*", "psi_rwlock_*", "srw_mutex_impl<*",
        "srw_lock_impl<*", "ssux_lock_impl<*", "sux_lock<*", "lock_wait", "lock_wait_end",
        "lock_grant",
    ]),
];

impl Program for MariaDb {
    fn name(&self) -> &'static str {
        "MariaDB"
    }

    fn recognise(&self, binary: &Binary) -> Option<Server> {
        // MySQL has no such function.
        binary.symbol_address("thd_query_string")?;
        let row_lock_waits = row_locks::find(binary)?;
        let blind_to = vec![HOLDERS];
        let hidden_locks = row_lock_waits.is_empty().then_some("the code of InnoDB's row locks");
        let functions = row_lock_waits.into_iter().map(|start| (start, ROW_LOCK_WAIT));
        let functions = functions.chain(aria_writers(binary).map(|start| (start, ARIA_WRITE)));
        let sessions =
            connections(binary).and_then(|found| Some(Arc::new(found.checked(binary)?) as _));
        Some(Server {
            functions: functions.collect(),
            sessions,
            blind_to,
            settings: remedies::settings(binary),
            plugins: &[remedies::LOCK_INFO],
            hidden_locks,
            ..Server::default()
        })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn lock_title(&self, kind: LockKind, name: &str) -> Option<&'static str> {
        super::mysql::MySql.lock_title(kind, name)
    }

    fn remedies(&self) -> &'static [&'static [Remedy]] {
        &[SHARED, remedies::OWN, LAST]
    }
}

fn connections(binary: &Binary) -> Option<Connections> {
    /// A rollback clears the two flags of a transaction.
    const ENDS_TRANSACTION: u32 = !0x2001;
    let field = |function| Some(binary.returned(function)?.from::<1>(Root::FirstArgument)?[0]);
    let [pointer, _] = binary.returned("_current_thd")?.from(Root::ThreadPointer)?;
    let user = binary.touches("thd_user_name").into_iter();
    let rollback = binary.touches("_Z14trans_rollbackP3THD");
    let status = rollback.iter().find(|touch| touch.masks_with == Some(ENDS_TRANSACTION));
    Some(Connections {
        pointer,
        text_at: field("thd_query_string")?,
        database_at: field("thd_current_db"),
        user_at: user.filter_map(|touch| touch.field.from(Root::FirstArgument)).next(),
        status_at: status.and_then(|touch| touch.field.from(Root::FirstArgument)).map(|[at]| at),
    })
}

/// Aria holds the temporary tables that go to disk. Its exported methods jump to functions that a
/// stripped server does not name, and so leave no frame.
fn aria_writers(binary: &Binary) -> impl Iterator<Item = ElfAddress> {
    let methods = ["_ZN8ha_maria9write_rowEPKh", "_ZN8ha_maria10update_rowEPKhS1_"];
    let bodies = methods.into_iter().filter_map(|name| binary.body(binary.symbol_address(name)?.0));
    let callees = bodies.flat_map(|body| binary.callees(&body).collect::<Vec<_>>());
    callees.filter_map(|callee| {
        if let Callee::Local(start) = callee { Some(ElfAddress(start)) } else { None }
    })
}
