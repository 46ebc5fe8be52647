//! Names the locations, each once however many captures there are.

use crate::binary::{self, ElfAddress, PerfMap, Symbolizer};
use crate::capture::{self, Frame, ModuleId};
use crate::collect::servers::Recognised;
use crate::observation::{Code, Symbols};
use crate::process::{Module, ModuleIndex};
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
    pub locations: Vec<Code>,
    pub modules: Vec<Arc<Module>>,
    pub recognised: Recognised,
}

pub struct Namer {
    detail: Detail,
    symbolizer: Symbolizer,
    symbols: Symbols,
    packages: FxHashMap<ModuleIndex, Option<String>>,
    /// The numbers of the locations that were named by [`Namer::name_only`].
    numbers: FxHashMap<Code, usize>,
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
        // A module is asked for all its addresses at once, and its answers are used in that order.
        let mut addresses = BTreeMap::<u32, Vec<ElfAddress>>::new();
        for location in &locations {
            if let Code::User(place) = location {
                addresses.entry(place.module).or_default().push(ElfAddress(place.address));
            }
        }
        let mut answers = FxHashMap::default();
        for (index, addresses) in addresses {
            let frames = self.frames(&modules[index as usize], &addresses, &recognised);
            answers.insert(index, frames.into_iter());
        }
        for location in locations {
            match location {
                Code::Kernel(name) => {
                    let frame = Frame { named: true, kernel: true, ..Frame::default() };
                    add_location(&mut self.symbols, [Frame { name: name.to_string(), ..frame }]);
                }
                Code::User(place) => {
                    let frames = answers.get_mut(&place.module).and_then(Iterator::next);
                    add_location(&mut self.symbols, frames.unwrap_or_default());
                }
            }
        }
        self.name_jit_frames(&modules);
        self.symbols.modules = modules.iter().map(|module| self.describe(module)).collect();
        &self.symbols
    }

    /// For distinct locations in any order, and not for all from the known ones on.
    pub fn name_only(&mut self, mut code: NewCode) -> Symbols {
        let wanted = code.locations.clone();
        code.locations.retain(|location| !self.numbers.contains_key(location));
        self.numbers.extend(code.locations.iter().cloned().zip(self.symbols.locations.len()..));
        let mut own = Symbols { modules: self.name(code).modules.clone(), ..Symbols::default() };
        for known in wanted.iter().map(|code| &self.symbols.locations[self.numbers[code]]) {
            let frames = &self.symbols.frames[known.start as usize..known.end as usize];
            add_location(&mut own, frames.iter().cloned());
        }
        own
    }

    /// For each address, its function and those inlined there.
    fn frames(
        &mut self,
        module: &Module,
        addresses: &[ElfAddress],
        recognised: &Recognised,
    ) -> Vec<Vec<Frame>> {
        let id = Some(ModuleId(module.index.0));
        let Some(binary) = module.binary() else {
            let bare = |&ElfAddress(address): &ElfAddress| {
                let name = format!("{}+{address:#x}", module.name);
                vec![Frame { name, address, module: id, ..Frame::default() }]
            };
            return addresses.iter().map(bare).collect();
        };
        let mut found = self.symbolizer.frames(binary, module.root().as_slice(), addresses);
        if self.detail == Detail::Full && found.iter().flatten().any(|frame| !frame.named) {
            self.packages.entry(module.index).or_insert_with(|| binary::debug_package(binary));
        }
        let inner_code = binary.allocator().map_or(&[][..], |allocator| &allocator.inner_code);
        for (frames, address) in found.iter_mut().zip(addresses) {
            frames.iter_mut().for_each(|frame| frame.module = id);
            let function = binary.function_at(*address);
            let name = function.and_then(|own| recognised.get(&(module.index, own.start)));
            let is_inner = || inner_code.iter().any(|range| range.contains(address));
            let known_as = match binary.is_signal_return(*address) {
                true => Some(Frame::SIGNAL_RETURN),
                false => name.copied().or_else(|| is_inner().then_some(Frame::ALLOCATOR)),
            };
            frames.iter_mut().take(1).for_each(|first| first.known_as = known_as.map(Into::into));
            if let Some(last) = frames.last_mut().filter(|_| self.detail == Detail::Full) {
                last.calls = binary.import_called_at(address.0);
            }
        }
        found
    }

    /// A perf map grows, and may be written only as its process exits.
    fn name_jit_frames(&mut self, modules: &[Arc<Module>]) {
        let mut maps: FxHashMap<ModuleIndex, Option<PerfMap>> = FxHashMap::default();
        for frame in self.symbols.frames.iter_mut().filter(|frame| !frame.named) {
            let Some(module) = frame.module.map(|id| &modules[id.0 as usize]) else { continue };
            let read = || Some(PerfMap::parse(&module.perf_map()?));
            let map = maps.entry(module.index).or_insert_with(read);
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

fn add_location(symbols: &mut Symbols, frames: impl IntoIterator<Item = Frame>) {
    let first = symbols.frames.len() as u32;
    symbols.frames.extend(frames);
    symbols.locations.push(first..symbols.frames.len() as u32);
}
