//! Gives a draft's locations their names, each once however many drafts there are.

use super::draft::Draft;
use super::stacks::Location;
use crate::binary::{self, ElfAddress, PerfMap, Symbolizer};
use crate::capture::{self, Capture, Frame, FrameId, ModuleId};
use crate::target::{Code, Module, ModuleIndex};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Names from symbol tables. The rest can take a second of a CPU that the target needs.
    Brief,
    /// Also lines, inlined functions, and the packages that would name more.
    Full,
}

pub struct Namer {
    detail: Detail,
    symbolizer: Symbolizer,
    frames: Vec<Frame>,
    /// For each location, its frames: the function, and those inlined there.
    locations: Vec<Range<u32>>,
    packages: FxHashMap<ModuleIndex, Option<String>>,
}

impl Namer {
    pub fn new(debug_dirs: &[PathBuf], detail: Detail) -> Namer {
        let (frames, locations, packages) = Default::default();
        let symbolizer = match detail {
            Detail::Brief => Symbolizer::without_dwarf(debug_dirs),
            Detail::Full => Symbolizer::new(debug_dirs),
        };
        Namer { detail, symbolizer, frames, locations, packages }
    }

    pub fn known_locations(&self) -> usize {
        self.locations.len()
    }

    pub fn name(&mut self, Draft { mut capture, new_locations, modules }: Draft) -> Capture {
        self.learn(new_locations, &modules);
        self.name_jit_frames(&modules);
        for stack in &mut capture.stacks {
            let frames = stack
                .frames
                .iter()
                .flat_map(|location| self.locations[location.0 as usize].clone());
            stack.frames = frames.map(FrameId).collect::<Box<[_]>>().into_vec();
        }
        capture.frames = self.frames.clone();
        capture.modules = modules.iter().map(|module| self.describe(module)).collect();
        capture
    }

    fn learn(&mut self, locations: Vec<Location>, modules: &[Arc<Module>]) {
        let mut named: Vec<Vec<Frame>> = vec![Vec::new(); locations.len()];
        let mut by_module: BTreeMap<ModuleIndex, (Vec<usize>, Vec<ElfAddress>)> = BTreeMap::new();
        for (at, location) in locations.into_iter().enumerate() {
            match location {
                Location::Kernel(name) => {
                    named[at].push(Frame {
                        name: name.to_string(),
                        named: true,
                        kernel: true,
                        ..Frame::default()
                    });
                }
                Location::User(place) => {
                    let (positions, addresses) = by_module.entry(place.module).or_default();
                    positions.push(at);
                    addresses.push(ElfAddress(place.address));
                }
            }
        }
        for (index, (positions, addresses)) in by_module {
            let module = &modules[index.0 as usize];
            let bare = |&ElfAddress(address): &ElfAddress| {
                vec![Frame {
                    name: format!("{}+{address:#x}", module.name),
                    address,
                    ..Frame::default()
                }]
            };
            let found = match module.binary() {
                Some(binary) => {
                    self.symbolizer.frames(binary, module.root().as_slice(), &addresses)
                }
                None => addresses.iter().map(bare).collect(),
            };
            if let Some(binary) = module.binary()
                && self.detail == Detail::Full
                && found.iter().flatten().any(|frame| !frame.named)
            {
                self.packages.entry(index).or_insert_with(|| binary::debug_package(binary));
            }
            for (at, mut frames) in positions.into_iter().zip(found) {
                frames.iter_mut().for_each(|frame| frame.module = Some(ModuleId(index.0)));
                named[at] = frames;
            }
        }
        for frames in named {
            let first = self.frames.len() as u32;
            self.frames.extend(frames);
            self.locations.push(first..self.frames.len() as u32);
        }
    }

    /// A perf map grows, and may be written only as its process exits.
    fn name_jit_frames(&mut self, modules: &[Arc<Module>]) {
        let mut maps: FxHashMap<ModuleId, Option<PerfMap>> = FxHashMap::default();
        for frame in self.frames.iter_mut().filter(|frame| !frame.named) {
            let is_jit = |id: &ModuleId| matches!(modules[id.0 as usize].code, Code::Jit { .. });
            let Some(id) = frame.module.filter(is_jit) else { continue };
            let map = maps
                .entry(id)
                .or_insert_with(|| Some(PerfMap::parse(&modules[id.0 as usize].perf_map()?)));
            if let Some(name) = map.as_ref().and_then(|map| map.name_at(frame.address)) {
                (frame.name, frame.named) = (name.to_owned(), true);
            }
        }
    }

    fn describe(&self, module: &Module) -> capture::Module {
        let binary = module.binary();
        capture::Module {
            name: module.name.clone(),
            path: module.path.clone(),
            build_id: binary.and_then(|binary| binary.build_id()).map(binary::hex),
            is_allocator: binary.and_then(|binary| binary.allocator()).is_some_and(|a| a.dedicated),
            debug_package: self.packages.get(&module.index).cloned().flatten(),
        }
    }
}
