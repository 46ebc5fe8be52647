//! Gives the kernel walker each module's unwind rows, and each process's layout of code.

use super::maps::Maps;
use crate::process::{Code, Module, ModuleIndex, Process, Region, Space};
use crate::sys::shared::SharedMemory;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::records::{
    self, Image, MAPPING_SEARCH_STEPS, Mapping, ROW_SEARCH_STEPS, Rows, WaitEvents,
};
use stalltrace_common::requests::SessionLayout;
use stalltrace_common::rule::Row;
use std::collections::BTreeMap;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

/// The first row is left blank, which says "no table" for every address.
const NO_TABLE: Rows = Rows::new(0, 1);

/// Its mappings lack their rows, which may come later.
type Layout = Vec<(Mapping, ModuleIndex)>;

struct Published {
    space: Arc<Space>,
    record: records::Process,
    /// It was no live process's at the last check.
    idle: bool,
}

pub struct Tables {
    maps: Arc<Maps>,
    rows: FxHashMap<ModuleIndex, Rows>,
    rows_used: u32,
    /// The files from the start whose tables no stack has needed so far.
    unread: BTreeMap<ModuleIndex, Arc<Module>>,
    /// Processes with the same layout share an image, and with it the kernel's caches.
    by_layout: FxHashMap<Layout, u32>,
    /// The files of the last process, and those of them that can never be unloaded.
    permanent: (Vec<ModuleIndex>, Vec<ModuleIndex>),
    /// By the address of a [`Published::space`], which a forked child shares.
    by_space: FxHashMap<usize, u32>,
    published: FxHashMap<u32, Published>,
    last_id: u32,
    /// The first index and the length of each run of mappings in use.
    runs: BTreeMap<u32, u32>,
    pub warnings: Vec<String>,
}

/// Processes that were forked from one share their space, until one of them maps something.
fn space_key(process: &Process) -> usize {
    Arc::as_ptr(&process.space) as usize
}

impl Tables {
    /// Uploads what has been read of these modules. One that comes later is read at once.
    pub fn new(maps: Arc<Maps>, modules: &[Arc<Module>]) -> Tables {
        let mut tables = Tables {
            maps,
            rows: FxHashMap::default(),
            rows_used: 1,
            unread: modules.iter().map(|module| (module.index, module.clone())).collect(),
            by_layout: FxHashMap::default(),
            permanent: Default::default(),
            by_space: FxHashMap::default(),
            published: FxHashMap::default(),
            last_id: 0,
            runs: BTreeMap::new(),
            warnings: Vec::new(),
        };
        tables.upload_reached();
        tables
    }

    /// Uploads the tables that walks in userspace have come to need. True if one of them is empty.
    pub fn upload_reached(&mut self) -> bool {
        let is_read =
            |module: &Module| module.binary().is_none_or(|b| b.unwind_rows_if_read().is_some());
        let reached = self.unread.extract_if(.., |_, module| is_read(module)).collect_vec();
        reached.iter().map(|(_, module)| self.upload(module)).collect_vec().contains(&NO_TABLE)
    }

    /// The code that the walker saw under an image's id.
    pub fn space(&self, image: u32) -> Option<&Space> {
        self.published.get(&image).map(|published| &*published.space)
    }

    /// Gives the kernel a module's rows, unless it has them or they can wait.
    fn upload(&mut self, module: &Module) -> Rows {
        if let Some(rows) = self.rows.get(&module.index) {
            return *rows;
        }
        let rows = match &module.code {
            _ if self.unread.contains_key(&module.index) => return Rows::UNREAD,
            Code::Elf(binary) => binary.unwind_rows(),
            Code::Jit { .. } => return Rows::FRAME_POINTERS,
            Code::Unreadable => &[],
        };
        let added = self.add_rows(rows).unwrap_or_else(|| {
            self.warnings.push(format!(
                "no room for the unwind table of {}: stacks end there. Trace its process with \
                 -p once it runs, or trace fewer processes",
                module.path
            ));
            NO_TABLE
        });
        self.rows.insert(module.index, added);
        for (layout, id) in &self.by_layout {
            let first = self.published[id].record.image.first_mapping as usize;
            for place in layout.iter().positions(|(_, own)| *own == module.index) {
                let at = (first + place) * size_of::<Mapping>() + offset_of!(Mapping, rows);
                self.maps.mappings.word(at).store(added.0, Release);
            }
        }
        added
    }

    fn add_rows(&mut self, rows: &[Row]) -> Option<Rows> {
        let (first, count) = (self.rows_used, u32::try_from(rows.len()).ok()?);
        if count == 0 {
            return Some(NO_TABLE);
        }
        (count <= (self.maps.capacity.rows - first).min(1 << ROW_SEARCH_STEPS)).then_some(())?;
        let offset = first as usize * size_of::<Row>();
        SharedMemory::write_once(self.maps.rows.as_fd(), offset, rows).ok()?;
        self.rows_used += count;
        Some(Rows::new(first, count))
    }

    /// Whether [`Tables::record`] has met this very layout, as it has a forked child's.
    pub fn has_published(&self, process: &Process) -> bool {
        self.by_space.contains_key(&space_key(process))
    }

    /// The kernel's record for a process, with only its image filled in.
    /// `None` if there is no room.
    pub fn record(&mut self, process: &Process) -> Option<records::Process> {
        let id = match self.by_space.get(&space_key(process)) {
            Some(id) => *id,
            None => self.publish(process)?,
        };
        let published = self.published.get_mut(&id)?;
        published.idle = false;
        Some(published.record)
    }

    fn publish(&mut self, process: &Process) -> Option<u32> {
        let layout = self.layout(process);
        if let Some(id) = self.by_layout.get(&layout) {
            return Some(*id);
        }
        let with_rows = |((mapping, _), region): (&(Mapping, _), &Region)| Mapping {
            rows: self.upload(&region.module),
            ..*mapping
        };
        let mappings: Vec<_> = layout.iter().zip(process.space.regions()).map(with_rows).collect();
        let first_mapping = self.reserve(mappings.len() as u32)?;
        self.maps.mappings.write(first_mapping as usize * size_of::<Mapping>(), &mappings);
        self.last_id += 1;
        let record = records::Process {
            is_followed: 0,
            born_ns: 0,
            sessions: SessionLayout::default(),
            wait_events: WaitEvents::default(),
            image: Image { id: self.last_id, first_mapping, mappings: mappings.len() as u32 },
            fastbins: 0,
            size_gates: Default::default(),
        };
        self.published
            .insert(self.last_id, Published { space: process.space.clone(), record, idle: false });
        self.by_space.insert(space_key(process), self.last_id);
        self.by_layout.insert(layout, self.last_id);
        Some(self.last_id)
    }

    fn layout(&mut self, process: &Process) -> Layout {
        let mapped = process.space.regions().iter().map(|region| &region.module);
        let files: Vec<_> =
            process.program.iter().chain(mapped).map(|module| module.index).collect();
        // Hundreds of a server's processes come one after another, with the same files.
        if self.permanent.0 != files {
            self.permanent = (files, process.permanent_modules().iter().map(|m| m.index).collect());
        }
        let permanent = self.permanent.1.clone();
        let regions = process.space.regions().iter().take(1 << MAPPING_SEARCH_STEPS);
        regions
            .map(|region| {
                let binary =
                    region.module.binary().filter(|_| !permanent.contains(&region.module.index));
                let (fingerprint_at, fingerprint) = binary
                    .and_then(|binary| binary.fingerprint())
                    .map_or((0, 0), |(address, word)| (address.0.wrapping_add(region.bias), word));
                let base = region.module.binary().map_or(0, |binary| binary.base());
                let (start, end, bias) = (region.start, region.end, region.bias.wrapping_add(base));
                let rows = Rows::UNREAD;
                (
                    Mapping { start, end, bias, fingerprint_at, fingerprint, rows },
                    region.module.index,
                )
            })
            .collect()
    }

    /// The first free run of mappings that is long enough.
    fn reserve(&mut self, length: u32) -> Option<u32> {
        let (length, mut free_from) = (length.max(1), 0);
        for (first, used) in &self.runs {
            if first - free_from >= length {
                break;
            }
            free_from = first + used;
        }
        (free_from + length <= self.maps.capacity.mappings).then(|| {
            self.runs.insert(free_from, length);
            free_from
        })
    }

    /// Frees the images that no process has had since the call before this one.
    pub fn retire_unused(&mut self) -> std::io::Result<()> {
        let mut in_use = FxHashSet::default();
        self.maps.processes.for_each(|_, process| in_use.extend([process.image.id]))?;
        self.published.retain(|id, published| {
            let was_idle = std::mem::replace(&mut published.idle, !in_use.contains(id));
            if was_idle && published.idle {
                self.runs.remove(&published.record.image.first_mapping);
            }
            !(was_idle && published.idle)
        });
        self.by_layout.retain(|_, id| self.published.contains_key(id));
        self.by_space.retain(|_, id| self.published.contains_key(id));
        Ok(())
    }
}
