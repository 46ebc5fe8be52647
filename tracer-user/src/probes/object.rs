//! The committed BPF object: its maps, and its programs as they are needed.
//!
//! aya's own loader cannot load a program for a link to uprobes. It also parses all of the kernel's
//! types twice, which takes as long as to verify a third of our programs.

use crate::sys::bpf::{self, MapDefinition};
use crate::sys::link::{self, Attachment};
use anyhow::{Context, Result, anyhow};
use aya_obj::btf::BtfFeatures;
use aya_obj::generated::{BPF_F_MMAPABLE, bpf_map_type};
use stalltrace_common::control::KernelLayout;
use stalltrace_common::shared::Shared;
use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = include_bytes!("../../bpf/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = include_bytes!("../../bpf/aarch64.o");

/// The opcode of a load that takes two words, each with half of the constant in its upper half.
const WIDE_LOAD: u8 = 0x18;
/// In place of the source register: the halves are a map's descriptor and an offset into its value.
const MAP_VALUE: u64 = 2 << 12;

/// What Linux 5.10 takes: functions, exported ones too, and sections of data.
const TYPES: BtfFeatures = BtfFeatures::new(true, true, true, false, false, false, false, false);
const LOG_BYTES: usize = 16 << 20;
pub const SHARED: &str = "SHARED";

pub struct Object {
    /// Linking a program changes it.
    parsed: Mutex<Parsed>,
    types: OwnedFd,
    maps: HashMap<String, OwnedFd>,
}

struct Parsed {
    /// It lists no programs, so that each can be linked alone.
    object: aya_obj::Object,
    unlinked: HashMap<String, aya_obj::Program>,
    linked: HashMap<String, aya_obj::Program>,
    sections: HashSet<usize>,
}

impl Object {
    /// Creates the maps. `adjust` may change their sizes and flags.
    pub fn new(layout: &KernelLayout, adjust: impl Fn(&mut MapDefinition)) -> Result<Object> {
        let shared = bpf::create_map(&MapDefinition {
            name: SHARED,
            kind: bpf_map_type::BPF_MAP_TYPE_ARRAY as u32,
            key_bytes: 4,
            value_bytes: size_of::<Shared>() as u32,
            entries: 1,
            flags: BPF_F_MMAPABLE,
        })?;
        let words = patched(layout, shared.as_fd());
        let mut object = aya_obj::Object::parse(bytemuck::cast_slice(&words))?;
        let types = object.fixup_and_sanitize_btf(&TYPES)?.context("the object has no types")?;
        let types = link::load_types(&types.to_bytes())?;
        let mut maps = HashMap::from([(SHARED.to_owned(), shared)]);
        let definitions = std::mem::take(&mut object.maps);
        for (name, map) in &definitions {
            let mut definition = MapDefinition {
                name,
                kind: map.map_type(),
                key_bytes: map.key_size(),
                value_bytes: map.value_size(),
                entries: map.max_entries(),
                flags: map.map_flags(),
            };
            adjust(&mut definition);
            let created = match map.data() {
                [] => bpf::create_map(&definition),
                constants => bpf::create_constants(name, constants),
            };
            maps.insert(name.clone(), created?);
        }
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        let created = definitions.iter().map(|(name, map)| (&**name, maps[name].as_raw_fd(), map));
        object.relocate_maps(created, &sections)?;
        let unlinked = std::mem::take(&mut object.programs);
        let parsed = Mutex::new(Parsed { object, unlinked, linked: HashMap::new(), sections });
        Ok(Object { parsed, types, maps })
    }

    pub fn map(&self, name: &str) -> Result<BorrowedFd<'_>> {
        let map = self.maps.get(name).map(OwnedFd::as_fd);
        map.with_context(|| format!("the kernel programs lack the map {name}"))
    }

    /// Has the kernel verify a program. Several threads may do so at once.
    pub fn load(&self, name: &str, attachment: Attachment) -> Result<OwnedFd> {
        let (program, code) =
            self.parsed.lock().unwrap_or_else(PoisonError::into_inner).link(name)?;
        let wants_log = std::env::var_os("STALLTRACE_VERIFIER_LOG").is_some();
        let mut log = vec![0; if wants_log { LOG_BYTES } else { 0 }];
        let about = (program.license.as_c_str(), self.types.as_fd());
        link::load((name, &code), attachment, about, &mut log).map_err(|error| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            anyhow!(
                "the kernel refused the BPF program {name}: {}. Run again with \
                 STALLTRACE_VERIFIER_LOG=1, and report the output with the kernel's version",
                format!("{error} {log}").trim()
            )
        })
    }
}

impl Parsed {
    /// A program's code, with that of all the functions that it calls.
    fn link(&mut self, name: &str) -> Result<(aya_obj::Program, aya_obj::Function)> {
        self.object.programs.extend(self.unlinked.remove_entry(name));
        let linked = self.object.relocate_calls(&self.sections);
        self.linked.extend(self.object.programs.drain());
        linked?;
        let program =
            self.linked.get(name).with_context(|| format!("the kernel programs lack {name}"))?;
        Ok((program.clone(), self.object.functions[&program.function_key()].clone()))
    }
}

fn patched(layout: &KernelLayout, shared: BorrowedFd) -> Vec<u64> {
    let mut words: Vec<u64> = bytemuck::pod_collect_to_vec(OBJECT);
    let fields: &[u64] = bytemuck::cast_slice(std::slice::from_ref(layout));
    for at in 1..words.len() {
        let (operation, offset) = (u64::from(words[at - 1] as u32), words[at - 1] >> 32);
        if operation as u8 != WIDE_LOAD {
            continue;
        }
        if words[at] == u64::from(KernelLayout::MARK) << 32 {
            (words[at - 1], words[at]) = (fields[offset as usize / 8] << 32 | operation, 0);
        } else if words[at] == u64::from(Shared::MARK) << 32 {
            words[at - 1] = (shared.as_raw_fd() as u64) << 32 | operation | MAP_VALUE;
            words[at] = offset << 32;
        }
    }
    words
}
