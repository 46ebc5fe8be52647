//! Uprobes that are armed by a link. Unlike a perf event that is bound to a task, a link costs the
//! host's switches nothing, and leaves nothing to take down at the end.

use super::programs::Programs;
use super::uprobes::program_name;
use crate::binary::FileOffset;
use crate::sys::{self, link, link::Attachment};
use anyhow::Result;
use stalltrace_common::control::Probe;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};

/// All that it takes to arm one probe.
pub struct Sites {
    /// Its id, and the probe that it is told of.
    program: (u32, u64),
    path: CString,
    offsets: Vec<u64>,
}

impl Sites {
    /// Reads what [`Links::define`] has given this id in a tracer.
    pub fn of(tracer: u32, id: u32) -> io::Result<Sites> {
        let bytes = std::fs::read(format!("/proc/{tracer}/fd/{id}"))?;
        let words: Vec<u64> = bytemuck::pod_collect_to_vec(&bytes);
        let [program_id, probe, file, offsets @ ..] = &words[..] else {
            return Err(io::ErrorKind::UnexpectedEof.into());
        };
        let path = CString::new(format!("/proc/{tracer}/fd/{file}"))?;
        Ok(Sites { program: (*program_id as u32, *probe), path, offsets: offsets.to_vec() })
    }

    /// In one process, or with 0 in all.
    pub fn arm(&self, pid: u32) -> io::Result<OwnedFd> {
        link::to_uprobes(self.program, &self.path, &self.offsets, pid)
    }
}

/// The programs that nearly every recording needs, and that are slow to verify.
const USUAL: [&str; 2] = ["enter_allocator", "exit_slow_path"];

#[derive(Default)]
pub struct Links {
    /// The probed files, and the descriptions of their sites.
    files: Vec<File>,
}

impl Links {
    pub fn load_usual_programs(programs: &mut Programs) {
        programs.load_beside(&USUAL, Attachment::UprobeLink);
    }

    /// Describes a probe in a file of its own, whose descriptor is its id. So a watchdog that has
    /// been started again needs no telling.
    pub fn define(
        &mut self,
        programs: &mut Programs,
        file: &File,
        offsets: &BTreeSet<FileOffset>,
        (probe, exit): (Probe, bool),
    ) -> Result<u32> {
        let (file, mut description) = (file.try_clone()?, sys::memory_file()?);
        let program = programs.fd(&shared_program(probe, exit), Attachment::UprobeLink)?;
        let program = link::program_id(program)?;
        let head = [program.into(), probe as u64, file.as_raw_fd() as u64];
        let words: Vec<u64> = head.into_iter().chain(offsets.iter().map(|at| at.0)).collect();
        description.write_all(bytemuck::cast_slice(&words))?;
        let id = description.as_raw_fd() as u32;
        self.files.extend([file, description]);
        Ok(id)
    }
}

/// Verifying a program that takes stacks is most of our start-up, so like probes share one.
fn shared_program(probe: Probe, exit: bool) -> String {
    match exit {
        _ if probe.allocates() || probe.releases() || probe.is_size_gate() => {
            "enter_allocator".into()
        }
        false if probe.is_slow_path() => "enter_allocator".into(),
        true if probe.is_slow_path() => "exit_slow_path".into(),
        _ => program_name(probe, exit),
    }
}
