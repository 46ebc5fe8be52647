//! Names the locations, each once however many captures there are.

use crate::binary::{self, ElfAddress, PerfMap, Symbolizer};
use crate::capture::{self, Frame, ModuleId};
use crate::observation::{self, Symbols};
use crate::process::{Code, Module, ModuleIndex};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// Names from symbol tables. The rest can take a second of a CPU that the target needs.
    Brief,
    /// Also lines, inlined functions, and the packages that would name more.
    Full,
}

/// The locations that a namer has yet to learn, and all the modules.
pub struct NewCode {
    pub locations: Vec<observation::Code>,
    pub modules: Vec<Arc<Module>>,
    pub recognised: Recognised,
}

/// Names for functions that were recognised by their code, by module and start.
pub type Recognised = FxHashMap<(ModuleIndex, ElfAddress), &'static str>;

pub struct Namer {
    detail: Detail,
    symbolizer: Symbolizer,
    symbols: Symbols,
    packages: FxHashMap<ModuleIndex, Option<String>>,
    /// The numbers of the locations that were named by [`Namer::name_only`].
    numbers: FxHashMap<observation::Code, usize>,
}

impl Namer {
    pub fn new(debug_dirs: &[PathBuf], detail: Detail) -> Namer {
        let (symbols, packages, numbers) = Default::default();
        let symbolizer = match detail {
            Detail::Brief => Symbolizer::without_dwarf(debug_dirs),
            Detail::Full => Symbolizer::new(debug_dirs),
        };
        Namer { detail, symbolizer, symbols, packages, numbers }
    }

    pub fn known_locations(&self) -> usize {
        self.symbols.locations.len()
    }

    pub fn name(&mut self, NewCode { locations, modules, recognised }: NewCode) -> &Symbols {
        self.learn(locations, &modules, &recognised);
        self.name_jit_frames(&modules);
        self.symbols.modules = modules.iter().map(|module| self.describe(module)).collect();
        &self.symbols
    }

    /// For distinct locations in any order, and not for all from the known ones on.
    pub fn name_only(&mut self, code: NewCode) -> Symbols {
        let NewCode { locations: wanted, modules, recognised } = code;
        let locations: Vec<_> =
            wanted.iter().filter(|code| !self.numbers.contains_key(code)).cloned().collect();
        self.numbers.extend(locations.iter().cloned().zip(self.symbols.locations.len()..));
        self.name(NewCode { locations, modules, recognised });
        let mut own = Symbols { modules: self.symbols.modules.clone(), ..Symbols::default() };
        for code in &wanted {
            let (known, first) =
                (&self.symbols.locations[self.numbers[code]], own.frames.len() as u32);
            own.frames
                .extend_from_slice(&self.symbols.frames[known.start as usize..known.end as usize]);
            own.locations.push(first..own.frames.len() as u32);
        }
        own
    }

    fn learn(
        &mut self,
        locations: Vec<observation::Code>,
        modules: &[Arc<Module>],
        recognised: &Recognised,
    ) {
        let mut named: Vec<Vec<Frame>> = vec![Vec::new(); locations.len()];
        let mut by_module: BTreeMap<ModuleIndex, (Vec<usize>, Vec<ElfAddress>)> = BTreeMap::new();
        for (at, location) in locations.into_iter().enumerate() {
            match location {
                observation::Code::Kernel(name) => {
                    named[at].push(Frame {
                        name: name.to_string(),
                        named: true,
                        kernel: true,
                        ..Frame::default()
                    });
                }
                observation::Code::User(place) => {
                    let (positions, addresses) =
                        by_module.entry(ModuleIndex(place.module)).or_default();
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
            for ((at, address), mut frames) in positions.into_iter().zip(addresses).zip(found) {
                let function = module.binary().and_then(|binary| binary.function_at(address));
                let known_as =
                    function.and_then(|function| recognised.get(&(index, function.start)));
                let mut inner_code = module
                    .binary()
                    .and_then(|b| b.allocator())
                    .into_iter()
                    .flat_map(|a| &a.inner_code);
                let known_as = known_as.or(inner_code
                    .any(|range| range.contains(&address))
                    .then_some(&Frame::ALLOCATOR));
                frames
                    .iter_mut()
                    .take(1)
                    .for_each(|frame| frame.known_as = known_as.map(|name| (*name).to_owned()));
                frames.iter_mut().for_each(|frame| frame.module = Some(ModuleId(index.0)));
                named[at] = frames;
            }
        }
        for frames in named {
            let first = self.symbols.frames.len() as u32;
            self.symbols.frames.extend(frames);
            self.symbols.locations.push(first..self.symbols.frames.len() as u32);
        }
    }

    /// A perf map grows, and may be written only as its process exits.
    fn name_jit_frames(&mut self, modules: &[Arc<Module>]) {
        let mut maps: FxHashMap<ModuleId, Option<PerfMap>> = FxHashMap::default();
        for frame in self.symbols.frames.iter_mut().filter(|frame| !frame.named) {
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
