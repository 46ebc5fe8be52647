//! The kernel's running account of forks, execs, exits and new code, for the whole host.

use super::procfs::CodeMapping;
use crate::sys::perf::TaskRecords;
use anyhow::{Context, Result};
use byteorder::NativeEndian;
use linux_perf_event_reader::constants::PERF_RECORD_MISC_MMAP_BUILD_ID;
use linux_perf_event_reader::{
    CommOrExecRecord, ForkOrExitRecord, Mmap2FileId, Mmap2Record, RawData, RecordType,
};
use perf_event_open_sys::bindings::perf_event_header;
use std::os::fd::BorrowedFd;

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
    let mut header = RawData::from(records);
    let header = perf_event_header {
        type_: header.read_u32::<NativeEndian>().ok()?,
        misc: header.read_u16::<NativeEndian>().ok()?,
        size: header.read_u16::<NativeEndian>().ok()?,
    };
    let (record, rest) = records.split_at_checked(header.size.into())?;
    Some((parse(header, record.get(size_of_val(&header)..)?), rest))
}

fn parse(header: perf_event_header, record: &[u8]) -> Option<Change> {
    let (body, time) = record.split_last_chunk::<8>()?;
    let body = RawData::from(body);
    let (pid, tid, what) = match RecordType(header.type_) {
        RecordType::LOST => (0, 0, What::Lost),
        RecordType::COMM => {
            let comm = CommOrExecRecord::parse::<NativeEndian>(body, header.misc).ok()?;
            let name = text(comm.name);
            let what =
                if comm.is_execve { What::Executed { name } } else { What::Renamed { name } };
            (comm.pid, comm.tid, what)
        }
        RecordType::FORK => {
            let fork = ForkOrExitRecord::parse::<NativeEndian>(body).ok()?;
            let (parent_pid, parent_tid) = (fork.ppid as u32, fork.ptid as u32);
            (fork.pid, fork.tid, What::Forked { parent_pid, parent_tid })
        }
        RecordType::EXIT => {
            let exit = ForkOrExitRecord::parse::<NativeEndian>(body).ok()?;
            (exit.pid, exit.tid, What::Exited)
        }
        RecordType::MMAP2 => {
            // Our events ask for no build ids, so their records hold an inode whatever this flag
            // says. The parser would trust the flag, and can panic on an inode read as an id.
            let misc = header.misc & !PERF_RECORD_MISC_MMAP_BUILD_ID;
            let map = Mmap2Record::parse::<NativeEndian>(body, misc).ok()?;
            let Mmap2FileId::InodeAndVersion(file) = map.file_id else { return None };
            let mapping = CodeMapping {
                start: map.address,
                end: map.address.checked_add(map.length)?,
                offset: map.page_offset,
                device: (file.major, file.minor),
                inode: file.inode,
                path: text(map.path),
            };
            (map.pid, map.tid, What::Mapped(mapping))
        }
        _ => return None,
    };
    Some(Change { at_ns: u64::from_ne_bytes(*time), pid: pid as u32, tid: tid as u32, what })
}

fn text(bytes: RawData) -> String {
    String::from_utf8_lossy(&bytes.as_slice()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A record at time 99. The numbers are those of `linux/perf_event.h`.
    fn record(kind: u32, misc: u16, words: &[u32], text: &[u8]) -> Vec<u8> {
        let body = [bytemuck::cast_slice(words), text, &99u64.to_ne_bytes()].concat();
        let size = 8 + body.len() as u16;
        [&kind.to_ne_bytes()[..], &misc.to_ne_bytes(), &size.to_ne_bytes(), &body].concat()
    }

    fn mapping(misc: u16) -> Vec<u8> {
        let words = [1, 2, 0x1000, 0, 0x2000, 0, 0x3000, 0, 254, 3, 77, 0, 0, 0, 5, 2];
        record(10, misc, &words, b"/bin/sh\0")
    }

    #[test]
    fn each_kind_of_record_becomes_its_change() {
        let mapped = || {
            let (device, path) = ((254, 3), "/bin/sh".into());
            let (start, end, offset) = (0x1000, 0x3000, 0x3000);
            What::Mapped(CodeMapping { start, end, offset, device, inode: 77, path })
        };
        let name = b"sh\0\0\0\0\0\0";
        let forked = What::Forked { parent_pid: 3, parent_tid: 4 };
        for (record, (pid, tid), what) in [
            (record(2, 0, &[8, 0, 5, 0], b""), (0, 0), What::Lost),
            (record(3, 0, &[1, 2], name), (1, 2), What::Renamed { name: "sh".into() }),
            (record(3, 1 << 13, &[1, 2], name), (1, 2), What::Executed { name: "sh".into() }),
            (record(4, 0, &[1, 3, 2, 4, 98, 0], b""), (1, 2), What::Exited),
            (record(7, 0, &[1, 3, 2, 4, 98, 0], b""), (1, 2), forked),
            (mapping(0), (1, 2), mapped()),
            (mapping(PERF_RECORD_MISC_MMAP_BUILD_ID), (1, 2), mapped()),
        ] {
            let change = Change { at_ns: 99, pid, tid, what };
            assert_eq!(next(&record), Some((Some(change), &[][..])));
        }
    }

    #[test]
    fn an_unknown_record_is_passed_over_and_a_cut_one_ends_the_reading() {
        let whole = mapping(0);
        let records = [record(5, 0, &[0; 6], b""), whole.clone()].concat();
        assert_eq!(next(&records), Some((None, &whole[..])));
        assert!((0..whole.len()).all(|size_bytes| next(&whole[..size_bytes]).is_none()));
    }
}
