//! PostgreSQL. Each backend publishes its current wait, so its locks need no frames.

mod wait_events;

use super::{Meaning, Patterns, Problem, Program, Server};
use crate::binary::Binary;
use crate::capture::LockKind;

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
];

impl Program for Postgres {
    fn name(&self) -> &'static str {
        "PostgreSQL"
    }

    fn recognise(&self, binary: &Binary) -> Option<Server> {
        Some(Server { wait_events: Some(wait_events::find(binary)?), ..Server::default() })
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        FRAMES
    }

    fn remedy(&self, problem: Problem) -> Option<String> {
        let remedy = match problem {
            Problem::Lock(LockKind::PostgresLock, _) => {
                "Find the blocker with pg_blocking_pids(), and commit sooner or spread the updates \
                 over more rows. lock_timeout = '2s' bounds the wait, but fails the waiting statement."
            }
            Problem::Lock(LockKind::PostgresLwlock, name) if name.starts_with("WAL") => {
                "Commit in larger batches, or put the WAL on a faster disk. synchronous_commit = off \
                 ends the wait for the flush, but a crash then loses the last commits."
            }
            Problem::Lock(LockKind::PostgresLwlock, _) => {
                "Look this name up among PostgreSQL's wait events. Fewer active connections (a pool \
                 of about twice the CPUs) eases most of them, but makes clients queue."
            }
            _ => return None,
        };
        Some(remedy.into())
    }
}
