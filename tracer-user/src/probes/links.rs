//! Uprobes that are armed by a link. Unlike a perf event that is bound to a task, a link costs the
//! host's switches nothing, and leaves nothing to take down at the end.

use super::programs::Programs;
use super::uprobes::program_name;
use crate::binary::FileOffset;
use crate::sys::{self, link};
use anyhow::{Context, Result};
use aya_obj::Object;
use aya_obj::btf::BtfFeatures;
use stalltrace_common::control::Probe;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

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

pub struct Links {
    /// aya cannot load a program for such a link, so this is a second copy with the same maps.
    object: Object,
    types: OwnedFd,
    programs: BTreeMap<String, OwnedFd>,
    /// The probed files, and the descriptions of their sites.
    files: Vec<File>,
}

impl Links {
    pub fn new(programs: &Programs) -> Result<Links> {
        let (words, descriptors) = &programs.object;
        let mut object = Object::parse(bytemuck::cast_slice(words))?;
        let features: &BtfFeatures = aya::features().btf().context("the kernel takes no types")?;
        let types = object.fixup_and_sanitize_btf(features)?.context("the object has no types")?;
        let types = link::load_types(&types.to_bytes())?;
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        let maps = std::mem::take(&mut object.maps);
        let maps = descriptors
            .iter()
            .filter_map(|(name, fd)| Some((name.as_str(), fd.as_raw_fd(), maps.get(name)?)));
        object.relocate_maps(maps, &sections)?;
        let is_used = |name: &String| {
            Probe::ALL.iter().any(|probe| {
                [false, true].iter().any(|exit| shared_program(*probe, *exit) == *name)
            })
        };
        object.programs.retain(|name, _| is_used(name));
        object.relocate_calls(&sections)?;
        Ok(Links { object, types, programs: BTreeMap::new(), files: Vec::new() })
    }

    fn program_id(&mut self, name: &str) -> Result<u32> {
        if !self.programs.contains_key(name) {
            let program = self.object.programs.get(name).context("no such program")?;
            let code = &self.object.functions[&program.function_key()];
            let loaded = link::load_for_uprobes(code, &program.license, self.types.as_fd())
                .with_context(|| format!("the kernel refused the BPF program {name}"))?;
            self.programs.insert(name.to_owned(), loaded);
        }
        Ok(link::program_id(self.programs[name].as_fd())?)
    }

    /// Describes a probe in a file of its own, whose descriptor is its id. So a watchdog that has
    /// been started again needs no telling.
    pub fn define(
        &mut self,
        file: &File,
        offsets: &BTreeSet<FileOffset>,
        (probe, exit): (Probe, bool),
    ) -> Result<u32> {
        let (file, mut description) = (file.try_clone()?, sys::memory_file()?);
        let program = self.program_id(&shared_program(probe, exit))?;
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
        _ if probe.allocates() || probe.releases() => "enter_allocator".into(),
        false if probe.is_slow_path() => "enter_slow_path".into(),
        true if probe.is_slow_path() => "exit_slow_path".into(),
        _ => program_name(probe, exit),
    }
}
