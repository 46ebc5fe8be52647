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
use std::sync::Arc;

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
const USUAL: [&str; 3] = ["enter_allocator", "enter_slow_path", "exit_slow_path"];

type Loaded = BTreeMap<String, OwnedFd>;

pub struct Links {
    /// aya cannot load a program for such a link, so this is a second copy with the same maps, and its types.
    object: Arc<(Object, OwnedFd)>,
    programs: Loaded,
    usual: Option<Box<dyn FnOnce() -> Loaded>>,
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
        let object = Arc::new((object, types));
        Ok(Links { object, programs: Loaded::new(), usual: None, files: Vec::new() })
    }

    /// One that fails here is tried again, and reported, when it is needed.
    pub fn load_usual_programs(&mut self) {
        let object = self.object.clone();
        let loaded = move |name: &str| Some((name.to_owned(), load(&object, name).ok()?));
        self.usual = Some(sys::beside(|| USUAL.into_iter().filter_map(loaded).collect()));
    }

    fn program_id(&mut self, name: &str) -> Result<u32> {
        self.programs.extend(self.usual.take().into_iter().flat_map(|usual| usual()));
        if !self.programs.contains_key(name) {
            self.programs.insert(name.to_owned(), load(&self.object, name)?);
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

fn load((object, types): &(Object, OwnedFd), name: &str) -> Result<OwnedFd> {
    let program = object.programs.get(name).context("no such program")?;
    let code = &object.functions[&program.function_key()];
    link::load_for_uprobes(code, &program.license, types.as_fd())
        .with_context(|| format!("the kernel refused the BPF program {name}"))
}

/// Verifying a program that takes stacks is most of our start-up, so like probes share one.
fn shared_program(probe: Probe, exit: bool) -> String {
    match exit {
        _ if probe.allocates() || probe.releases() || probe.is_size_gate() => {
            "enter_allocator".into()
        }
        false if probe.is_slow_path() => "enter_slow_path".into(),
        true if probe.is_slow_path() => "exit_slow_path".into(),
        _ => program_name(probe, exit),
    }
}
