//! MariaDB. Its locks sleep on conditions, so they are known by the functions that sleep.

mod row_locks;

use super::{Meaning, Patterns, Problem, Program, Server};
use crate::binary::Binary;
use crate::capture::LockKind;

pub struct MariaDb;

/// Stands for the function that [`row_locks`] finds, whatever its symbol.
const ROW_LOCK_WAIT: &str = "InnoDB lock wait";

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    (Meaning::Lock(LockKind::Metadata, "metadata lock"), &["MDL_wait::timed_wait"]),
    (Meaning::Lock(LockKind::InnodbRow, "InnoDB row lock"), &[ROW_LOCK_WAIT]),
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
        let functions = row_locks::find(binary)?.into_iter().map(|start| (start, ROW_LOCK_WAIT));
        Some(Server { functions: functions.collect(), ..Server::default() })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Lock(LockKind::InnodbRow, _) => {
                "Find the blocker in information_schema.INNODB_TRX, and commit sooner or index the \
                 rows that it scans. innodb_lock_wait_timeout = 2 bounds the wait, but fails the statement."
            }
            Problem::Lock(LockKind::Metadata, _) => {
                "End the open transaction or the DDL statement that SHOW PROCESSLIST has on the table. \
                 lock_wait_timeout = 2 bounds the wait, but fails the statement."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
}
