//! PostgreSQL. Each backend publishes its current wait, so its locks need no frames.

mod locks;
mod relations;
mod sessions;
#[cfg(test)]
mod tests;
mod wait_events;

use super::{Meaning, Patterns, Problem, Program, Server};
use crate::binary::Binary;
use crate::capture::LockKind;
use std::sync::Arc;

pub struct Postgres;

#[rustfmt::skip]
const FRAMES: &[(Meaning, Patterns)] = &[
    (Meaning::Wrapper, &[
        "LWLock*", "PGSemaphore*", "ProcSleep", "ProcWakeup", "ProcLockWakeup", "ProcWaitForSignal",
        "WaitLatch*", "WaitEventSetWait*", "SetLatch", "WaitOnLock", "LockAcquire*", "LockRelease*",
        "CleanUpLock", "ProcReleaseLocks", "XactLockTableWait", "LockTuple", "UnlockTuple",
        "LockBuffer", "UnlockReleaseBuffer", "LockRelation*", "UnlockRelation*",
        "ResourceOwnerRelease*", "ConditionVariable*", "s_lock", "perform_spin_delay",
    ]),
    (Meaning::Work, &["PostgresMain", "ParallelWorkerMain"]),
    (Meaning::Idle, &["secure_read", "pq_getbyte", "exec_replication_command"]),
    (Meaning::BehindFlush, &["XLogFlush"]),
    (Meaning::Temporary, &["BufFile*", "LogicalTape*", "OpenTemporaryFile"]),
];

impl Program for Postgres {
    fn name(&self) -> &'static str {
        "PostgreSQL"
    }

    fn recognise(&self, binary: &Binary) -> Option<Server> {
        binary.symbol_address("PostgresMain")?;
        let (wait_events, backends) = (wait_events::find(binary), sessions::Backends::find(binary));
        let mut blind_to = vec!["who took an LWLock before the attach"];
        let hidden_locks = wait_events.is_none().then_some("its wait events");
        if backends.as_ref().is_none_or(|backends| backends.locks.is_none()) {
            blind_to.push("who blocks whom");
        }
        let sessions = backends.map(|backends| Arc::new(backends) as _);
        Some(Server { wait_events, sessions, blind_to, hidden_locks, ..Server::default() })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn lock_title(&self, kind: LockKind, name: &str) -> Option<&'static str> {
        Some(match (kind, name) {
            (LockKind::PostgresLock, "transactionid" | "tuple") => "row locks",
            (LockKind::PostgresLock, "relation") => "a table lock",
            _ => return None,
        })
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Lock(LockKind::PostgresLock, "transactionid" | "tuple") => {
                "Find the blocker with pg_blocking_pids(), and commit its transaction sooner, or end \
                 it with pg_terminate_backend(), which rolls it back. \
                 idle_in_transaction_session_timeout and lock_timeout bound such waits, but fail \
                 transactions."
            }
            Problem::Lock(LockKind::PostgresLock, "relation") => {
                "Find the head of the queue with pg_blocking_pids(): a LOCK TABLE, or an ALTER TABLE \
                 behind a long query. pg_cancel_backend() on either frees the rest, and fails that \
                 statement. Run such DDL under lock_timeout = '2s'."
            }
            Problem::Lock(LockKind::PostgresLock, _) => {
                "Find the blocker with pg_blocking_pids(). lock_timeout = '2s' bounds the wait, but \
                 fails the waiting statement."
            }
            Problem::Lock(LockKind::PostgresLwlock, name) if name.starts_with("WAL") => FLUSH,
            Problem::Lock(..) => {
                "Look this name up among PostgreSQL's wait events. Fewer active connections (a pool \
                 of about twice the CPUs) eases most of them, but makes clients queue."
            }
            Problem::Blocker { id, is_idle, link } => return Some(end_blocker(id, is_idle, link)),
            Problem::Flush => FLUSH,
            Problem::Reads => {
                "Raise shared_buffers (a restart) or the host's memory, or index the queries that \
                 read most blocks, which pg_stat_statements lists."
            }
            Problem::Writes => {
                "Backends write pages out themselves. Raise shared_buffers or bgwriter_lru_maxpages, \
                 which costs memory or background writes."
            }
            Problem::Temporary => {
                "Raise work_mem for these queries; every sort or hash of every session may then take \
                 that much memory. log_temp_files = 0 logs the queries and their sizes."
            }
            Problem::HotThread { pid, session, .. } => {
                let pid = session.unwrap_or(pid);
                return Some(format!(
                    "EXPLAIN its query, which pg_stat_activity has in full for pid {pid}: a sequential \
                     scan wants an index. pg_cancel_backend({pid}) stops it, and fails that query."
                ));
            }
            Problem::Growth => {
                "From version 14, pg_log_backend_memory_contexts(PID) logs what holds it. \
                 pg_terminate_backend(PID) frees it, and ends that connection."
            }
            Problem::MemoryLimit => {
                "Or lower shared_buffers and work_mem, which leaves more for the page cache."
            }
            Problem::Crowding => {
                "A connection pool of about twice the CPUs makes clients queue outside instead."
            }
            Problem::Wait => {
                "pg_stat_activity has the wait event and the query of each waiting backend."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
}

fn end_blocker(pid: u32, is_idle: bool, link: Option<u32>) -> String {
    let (end, bound) = match is_idle {
        true => (
            format!(
                "Have its client commit, or run SELECT pg_terminate_backend({pid}), which rolls its transaction back."
            ),
            "idle_in_transaction_session_timeout",
        ),
        false => (
            format!(
                "Let it finish, or run SELECT pg_cancel_backend({pid}), which fails its statement and its transaction."
            ),
            "lock_timeout",
        ),
    };
    match link {
        Some(link) => format!(
            "{end} SELECT pg_cancel_backend({link}) frees the rest too, and fails only the statement in between. \
             Run such DDL under lock_timeout = '2s'."
        ),
        None => format!("{end} {bound} bounds such waits, but fails transactions."),
    }
}

const FLUSH: &str = "Commit in larger batches, or put the WAL on a faster disk. synchronous_commit = \
                     off ends the wait for the flush, but a crash then loses the last commits.";
