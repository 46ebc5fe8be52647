//! The latest part of what a watch keeps, as a capture that holds only what it uses.

use super::assemble::Unsymbolized;
use super::state::Profile;
use crate::capture::{List, StackId};
use crate::observation::Code;

/// Past any of these, the tables that outlast the epochs are near their bounds, or take much memory.
const MOST_STACKS: usize = 40_000;
const MOST_PROCESSES: usize = 8000;
const MOST_THREADS: usize = 24_000;
const MOST_STATEMENTS: usize = 4500;
const MOST_SESSIONS: usize = 16_000;
/// No period of the allocator's windows is longer.
const LONGEST_PERIOD_NS: u64 = 16_000_000_000;

pub struct Recent {
    /// Its times count from the start of the recording, and its locations are those of `code`.
    pub capture: Unsymbolized,
    pub code: Vec<Code>,
    pub settled: Settled,
}

/// The times between which a capture's weights are complete.
#[derive(Clone, Copy)]
pub struct Settled {
    pub from_ns: u64,
    pub until_ns: u64,
    /// A window stands for its whole period, so allocations lag.
    pub allocations_until_ns: u64,
}

impl Profile {
    /// From about `from_ns` up to the last snapshot.
    pub fn recent(&mut self, from_ns: u64) -> Recent {
        self.close_epoch();
        let (began_ns, epoch) = self.epochs.since(from_ns);
        let open_runs = self.runs.open(&mut self.stacks);
        let mut capture = self.assemble(&epoch, began_ns, open_runs);
        capture.memory.retain(|memory| !memory.readings.is_empty());
        capture.shorten(List::Threads, |c| &mut c.threads, |_, id| id);
        capture.shorten(List::Sessions, |c| &mut c.sessions, |_, id| id);
        capture.shorten(List::Statements, |c| &mut c.statements, |_, id| id);
        capture.shorten(List::Labels, |c| &mut c.labels, |_, id| id);
        capture.shorten(List::Processes, |c| &mut c.processes, |_, id| id);
        let stacks = capture.renumber(List::Stacks, |_, id| id).into_iter();
        capture.stacks = stacks.map(|id| self.stacks.unsymbolized(StackId(id as u32))).collect();
        let locations = capture.renumber(List::Frames, |_, id| id).into_iter();

        let until_ns = if self.stopped { capture.duration_ns } else { self.drained_ns.0 };
        let windowed_ns = self.allocator.windows.settled_ns().map(|at_ns| self.since_start(at_ns));
        let windowed_ns =
            windowed_ns.filter(|at_ns| !self.stopped && at_ns + LONGEST_PERIOD_NS > until_ns);
        Recent {
            code: locations.map(|id| self.stacks.code(id)).collect(),
            capture: Unsymbolized(capture),
            settled: Settled {
                from_ns: began_ns,
                until_ns,
                allocations_until_ns: windowed_ns.unwrap_or(until_ns).min(until_ns),
            },
        }
    }

    /// Stacks, threads and statements are never forgotten, so a watch then starts a new recording.
    pub fn is_crowded(&self) -> bool {
        self.stacks.count() >= MOST_STACKS
            || self.threads.processes.len() >= MOST_PROCESSES
            || self.threads.threads.len() >= MOST_THREADS
            || self.requests.statements.len() >= MOST_STATEMENTS
            || self.requests.sessions.len() >= MOST_SESSIONS
            || self.waits.has_merged_locks()
    }
}
