//! Frames for addresses: inlined functions, files and lines, from wherever debug data is.

mod debug_files;
mod debuginfod;
mod dwarf;
mod package;
mod private_copy;
mod resymbolize;

pub use debug_files::hex;
pub use package::debug_package;
pub use resymbolize::resymbolize;
#[cfg(test)]
pub use {debuginfod::Debuginfod, resymbolize::resymbolize_from};

use super::{Binary, ElfAddress};
use crate::capture::Frame;
pub(super) use debug_files::DebugFiles;
use dwarf::Dwarf;
use rustc_hash::FxHashMap;
use std::path::PathBuf;

/// Keeps what it has parsed, so that a second request about a file is quick.
pub struct Symbolizer {
    files: DebugFiles,
    known: FxHashMap<u64, DebugInfo>,
    /// How much more DWARF it may hold.
    room_bytes: u64,
}

/// What a file's debug data adds to its own symbols.
#[derive(Default)]
struct DebugInfo {
    separate: Option<Binary>,
    dwarf: Option<Dwarf>,
}

impl Symbolizer {
    /// Also looks in `/usr/lib/debug`, and asks the servers in `DEBUGINFOD_URLS`.
    pub fn new(debug_dirs: &[PathBuf]) -> Self {
        Symbolizer {
            files: DebugFiles::new(debug_dirs),
            known: FxHashMap::default(),
            room_bytes: dwarf::MAX_DWARF_BYTES,
        }
    }

    /// One that downloads nothing and reads no DWARF, and so finds no lines or inlined functions.
    pub fn without_dwarf(debug_dirs: &[PathBuf]) -> Self {
        let files = DebugFiles::with_servers(debug_dirs, debuginfod::Debuginfod::new("", None));
        Symbolizer { files, known: FxHashMap::default(), room_bytes: 0 }
    }

    /// For each address, its function and then those inlined into it. `roots` are the root
    /// directories of the processes that map the file.
    pub fn frames(
        &mut self,
        binary: &Binary,
        roots: &[PathBuf],
        addresses: &[ElfAddress],
    ) -> Vec<Vec<Frame>> {
        if addresses.is_empty() {
            return Vec::new();
        }
        let files = &mut self.files;
        let info = self.known.entry(binary.serial).or_insert_with(|| {
            // A file that was overwritten holds other code, so only what was read earlier is used.
            if binary.elf.has_changed() {
                return DebugInfo::default();
            }
            let separate =
                (!dwarf::is_in(binary)).then(|| files.for_binary(binary, roots)).flatten();
            let dwarf = Dwarf::load(
                separate.as_ref().unwrap_or(binary),
                files,
                roots,
                &mut self.room_bytes,
            );
            DebugInfo { separate, dwarf }
        });
        addresses.iter().map(|address| info.frames(binary, *address)).collect()
    }
}

impl DebugInfo {
    fn frames(&mut self, binary: &Binary, address: ElfAddress) -> Vec<Frame> {
        let own = binary.function_at(address);
        let with_names = self.separate.as_ref().unwrap_or(binary);
        let symbols = with_names.symbols();
        let mut sources = self
            .dwarf
            .as_mut()
            .map(|dwarf| dwarf.sources(address.0))
            .unwrap_or_default()
            .into_iter();
        let outer = sources.next().unwrap_or_default();
        let start = own.map_or(address, |function| function.start).0;
        let symbol =
            symbols.function_around(address.0).or_else(|| symbols.function_starting_at(start));
        let name = (own.and_then(|function| function.name).map(String::from))
            .or_else(|| symbol.map(|symbol| symbols.name(symbol).into()))
            .or_else(|| outer.function.as_ref().map(|raw| symbols.public_name(raw)));
        let mut frames = vec![Frame {
            named: name.is_some(),
            name: name.unwrap_or_else(|| format!("{}+{start:#x}", binary.name())),
            address: address.0,
            file: outer.file,
            line: outer.line,
            ..Frame::default()
        }];
        let is_go = binary.go_function(address.0).is_some();
        frames.extend(sources.filter_map(|source| {
            let raw = source.function?;
            Some(Frame {
                name: if is_go { raw } else { symbols.public_name(&raw) },
                named: true,
                address: address.0,
                file: source.file,
                line: source.line,
                inlined: true,
                ..Frame::default()
            })
        }));
        frames
    }
}
