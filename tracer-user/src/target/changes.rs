//! The kernel's running account of forks, execs, exits and new code, for the whole host.

use super::procfs::CodeMapping;
use crate::sys::perf::TaskRecords;
use anyhow::{Context, Result};
use bytes::Buf;
use std::os::fd::BorrowedFd;

const LOST: u32 = 2;
const COMM: u32 = 3;
const EXIT: u32 = 4;
const FORK: u32 = 7;
const MMAP2: u32 = 10;
const COMM_IS_EXEC: u16 = 1 << 13;
const HEADER_BYTES: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Change {
    pub at_ns: u64,
    pub pid: u32,
    pub tid: u32,
    pub what: What,
}

#[derive(Debug, PartialEq)]
pub enum What {
    Forked {
        parent_pid: u32,
        parent_tid: u32,
    },
    Executed {
        name: String,
    },
    Renamed {
        name: String,
    },
    Mapped(CodeMapping),
    Exited,
    /// Records were dropped, and `/proc` must be read again.
    Lost,
}

pub struct Feed {
    cpus: Vec<TaskRecords>,
    /// Changes that are newer than the last reading's start.
    early: Vec<Change>,
}

impl Feed {
    pub fn open() -> Result<Feed> {
        let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
        let cpus =
            cpus.into_iter().map(TaskRecords::open).collect::<Result<_, _>>().context(
                "cannot open perf events. Run as root; in a container, add --privileged",
            )?;
        Ok(Feed { cpus, early: Vec::new() })
    }

    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.cpus.iter().map(TaskRecords::fd).collect()
    }

    /// The changes up to a time that has passed, in order. Later ones are kept back: their
    /// causes may have come to a CPU's buffer after it was read.
    pub fn until(&mut self, now_ns: u64) -> Vec<Change> {
        let mut changes = std::mem::take(&mut self.early);
        for cpu in &mut self.cpus {
            let records = cpu.take();
            let mut rest = records.as_slice();
            while let Some((change, after)) = next(rest) {
                changes.extend(change);
                rest = after;
            }
        }
        changes.sort_by_key(|change| change.at_ns);
        self.early = changes.split_off(changes.partition_point(|change| change.at_ns <= now_ns));
        changes
    }
}

fn next(records: &[u8]) -> Option<(Option<Change>, &[u8])> {
    let mut header = records.get(..HEADER_BYTES)?;
    let (kind, misc, size) = (header.get_u32_ne(), header.get_u16_ne(), header.get_u16_ne());
    let (record, rest) = records.split_at_checked(size.into())?;
    Some((parse(kind, misc, record.get(HEADER_BYTES..)?), rest))
}

fn parse(kind: u32, misc: u16, record: &[u8]) -> Option<Change> {
    let (mut body, time) = record.split_last_chunk::<8>()?;
    let (pid, mut tid) = (body.try_get_u32_ne().ok()?, body.try_get_u32_ne().ok()?);
    let what = match kind {
        LOST => What::Lost,
        COMM if misc & COMM_IS_EXEC != 0 => What::Executed { name: text(body) },
        COMM => What::Renamed { name: text(body) },
        FORK | EXIT if body.len() >= 8 => {
            let parent_pid = std::mem::replace(&mut tid, body.get_u32_ne());
            let parent_tid = body.get_u32_ne();
            if kind == FORK { What::Forked { parent_pid, parent_tid } } else { What::Exited }
        }
        MMAP2 if body.len() >= 56 => {
            let (start, length, offset) = (body.get_u64_ne(), body.get_u64_ne(), body.get_u64_ne());
            let (device, inode) = ((body.get_u32_ne(), body.get_u32_ne()), body.get_u64_ne());
            // The inode's generation, the protection and the flags.
            body.advance(16);
            let (end, path) = (start.checked_add(length)?, text(body));
            What::Mapped(CodeMapping { start, end, offset, device, inode, path })
        }
        _ => return None,
    };
    Some(Change { at_ns: u64::from_ne_bytes(*time), pid, tid, what })
}

fn text(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
