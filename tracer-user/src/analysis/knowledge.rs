//! What the tables of `programs` say about the stacks of a capture.

use super::Analysis;
use super::roles::bare;
use crate::capture::{Capture, Frame, ProcessId, StackId, ThreadId};
use crate::programs::{Meaning, Row, Tables, is_listed};
use std::sync::OnceLock;

/// For each frame, the rows that match it.
type Rows = Vec<Box<[Row]>>;

pub struct Knowledge {
    /// For each server of the capture, and for none.
    tables: Vec<(Tables, OnceLock<Rows>)>,
    /// For each process, its place among those.
    places: Vec<usize>,
}

impl Knowledge {
    pub fn of(capture: &Capture) -> Knowledge {
        // A capture may name any number of servers, but few have tables.
        let known = |server: &&str| Tables::new(Some(server), capture.without_tables).is_server();
        let servers =
            capture.processes.iter().map(|process| process.server.as_deref().filter(known));
        let mut distinct: Vec<_> = servers.clone().collect();
        distinct.sort_unstable();
        distinct.dedup();
        Knowledge {
            places: servers
                .map(|server| distinct.partition_point(|other| *other < server))
                .collect(),
            tables: distinct
                .iter()
                .map(|server| (Tables::new(*server, capture.without_tables), OnceLock::new()))
                .collect(),
        }
    }
}

fn name_of(frame: &Frame) -> &str {
    frame.known_as.as_deref().unwrap_or_else(|| bare(&frame.name))
}

impl Analysis<'_> {
    pub(super) fn tables(&self, process: ProcessId) -> Tables {
        self.knowledge.tables[self.knowledge.places[process.0 as usize]].0
    }

    /// What the frames of a thread's stack mean, innermost first.
    pub(super) fn meanings(
        &self,
        thread: ThreadId,
        stack: StackId,
    ) -> impl Iterator<Item = Meaning> {
        let capture = self.capture;
        let (tables, rows) =
            &self.knowledge.tables[self.knowledge.places[capture[thread].process.0 as usize]];
        let telling = |row: &Row| {
            !matches!(
                row.meaning,
                Meaning::Wrapper
                    | Meaning::Allocator
                    | Meaning::AllocatorInItsFile
                    | Meaning::Runtime
                    | Meaning::HeapWalk
            )
        };
        let rows = rows.get_or_init(|| {
            capture
                .frames
                .iter()
                .map(|frame| tables.rows(name_of(frame)).filter(telling).collect())
                .collect()
        });
        let frames = &capture[stack].frames;
        frames.iter().enumerate().rev().flat_map(move |(depth, frame)| {
            let is_under = move |outer: &str| {
                frames[..depth].iter().any(|frame| is_listed(&[outer], name_of(&capture[*frame])))
            };
            let own =
                rows[frame.0 as usize].iter().filter(move |row| row.under.is_none_or(is_under));
            own.map(|row| row.meaning)
        })
    }

    pub(super) fn means(&self, thread: ThreadId, stack: StackId, meaning: Meaning) -> bool {
        self.meanings(thread, stack).any(|own| own == meaning)
    }

    /// Whether the tables take a stack for idleness, for work or for a background job. All that a
    /// server does outside its work is in the background.
    pub(super) fn purpose(&self, thread: ThreadId, stack: StackId) -> Option<Meaning> {
        let is_purpose = |meaning: &Meaning| {
            matches!(meaning, Meaning::Idle | Meaning::Work | Meaning::Background)
        };
        let is_whole = self.capture[stack].incomplete.is_none();
        let is_server = self.tables(self.capture[thread].process).is_server();
        self.meanings(thread, stack)
            .find(is_purpose)
            .or((is_server && is_whole).then_some(Meaning::Background))
    }
}
