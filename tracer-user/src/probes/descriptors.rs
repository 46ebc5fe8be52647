//! Runs the programs that read a process's descriptors, and a blocked thread's arguments.

use super::{Maps, Programs};
use crate::sys::{self, link::Attachment};
use anyhow::{Context, Result};
use stalltrace_common::descriptors::Descriptor;
use std::os::fd::{AsFd, OwnedFd};

pub struct DescriptorReader {
    descriptors: OwnedFd,
    arguments: OwnedFd,
}

fn ids(pid: u32, tid: u32) -> u64 {
    u64::from(pid) << 32 | u64::from(tid)
}

impl DescriptorReader {
    pub fn load(programs: &mut Programs) -> Result<DescriptorReader> {
        let descriptors = programs.owned("read_descriptors", Attachment::RawTracepoint)?;
        let arguments = programs.owned("read_arguments", Attachment::RawTracepoint)?;
        sys::bpf::run(arguments.as_fd(), &[0])
            .context("the kernel does not run a program on request")?;
        Ok(DescriptorReader { descriptors, arguments })
    }

    /// Visits a process's sockets, pipes and locked files, in order, through one of its threads.
    pub fn read(&self, maps: &Maps, pid: u32, tid: u32, mut visit: impl FnMut(&Descriptor)) {
        let mut block = 0;
        while let Ok(result) = sys::bpf::run(self.descriptors.as_fd(), &[ids(pid, tid), block]) {
            for slot in 0..result as usize & 0xff {
                visit(&maps.descriptors.read(slot * size_of::<Descriptor>()));
            }
            block = u64::from(result >> 8);
            if block == 0 {
                break;
            }
        }
    }

    /// The first three of the system call that a thread is in.
    pub fn arguments(&self, maps: &Maps, pid: u32, tid: u32) -> Option<[u64; 3]> {
        sys::bpf::run(self.arguments.as_fd(), &[ids(pid, tid)]).ok().filter(|done| *done == 1)?;
        Some(maps.thread(tid)?.arguments)
    }
}
