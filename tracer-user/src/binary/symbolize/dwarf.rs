//! Lines and inlined functions from DWARF, through blazesym.

use super::debug_files::DebugFiles;
use super::private_copy::private_copy;
use crate::binary::Binary;
use crate::binary::elf::{MAX_ADDRESS, c_string};
use blazesym::helper::ElfResolver;
use blazesym::symbolize::{CodeInfo, FindSymOpts, Symbolize};
use object::elf;

use std::fs::File;

use std::os::fd::AsRawFd;

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::Once;
use std::time::{Duration, Instant};

/// For all the files of one symbolizer together, decompressed.
pub const MAX_DWARF_BYTES: u64 = 2 << 30;
/// A file whose look-ups have taken this long in all gives no more lines or inlined frames.
const MAX_LOOKUP_TIME: Duration = Duration::from_secs(60);
const MAX_INLINED: usize = 64;
const MAX_TEXT_BYTES: usize = 8192;

/// A function, and the place in it that an address belongs to.
#[derive(Default)]
pub struct Source {
    /// Still mangled.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

pub struct Dwarf {
    resolver: ElfResolver,
    time_left: Duration,
}

pub fn is_in(binary: &Binary) -> bool {
    binary.elf.section(".debug_info").is_some()
}

impl Dwarf {
    pub fn load(
        binary: &Binary,
        files: &mut DebugFiles,
        roots: &[PathBuf],
        room_bytes: &mut u64,
    ) -> Option<Dwarf> {
        is_in(binary).then_some(())?;
        // `dwz` moves what several files have in common to one more.
        let shared = binary.elf.named_section_bytes(".gnu_debugaltlink").and_then(|link| {
            let path = c_string(&link, 0)?;
            let build_id = &link[path.len() + 1..];
            let found = files.shared(&String::from_utf8_lossy(path), build_id, binary, roots)?;
            let note = (".note.gnu.build-id", build_id_note(build_id));
            let copy = private_copy(&found.elf, Some(note), room_bytes).ok()?;
            let link = [path_of(&copy).as_bytes(), b"\0", build_id].concat();
            Some((copy, link))
        });
        let link = shared.as_ref().map(|(_, link)| (".gnu_debugaltlink", link.clone()));
        let copy = private_copy(&binary.elf, link, room_bytes).ok()?;
        let open = || ElfResolver::open_with_debug_dirs(path_of(&copy), ["/proc/self/fd"]);
        Some(Dwarf { resolver: contained(open)?.ok()?, time_left: MAX_LOOKUP_TIME })
    }

    /// The outermost function first. Empty if the address is not described.
    pub fn sources(&mut self, address: u64) -> Vec<Source> {
        if self.time_left.is_zero() || address >= MAX_ADDRESS {
            return Vec::new();
        }
        let started = Instant::now();
        let found = contained(|| self.look_up(address));
        let spent = if found.is_some() { started.elapsed() } else { self.time_left };
        self.time_left = self.time_left.saturating_sub(spent);
        found.flatten().unwrap_or_default()
    }

    fn look_up(&self, address: u64) -> Option<Vec<Source>> {
        let symbol =
            self.resolver.find_sym(address, &FindSymOpts::CodeInfoAndInlined).ok()?.ok()?;
        let inlined = symbol.inlined.iter().take(MAX_INLINED);
        let inlined = inlined.map(|inlined| source(&inlined.name, inlined.code_info.as_ref()));
        Some(
            std::iter::once(source(symbol.name, symbol.code_info.as_deref()))
                .chain(inlined)
                .collect(),
        )
    }
}

/// blazesym panics on some damaged line tables. That is the file's fault and costs only its
/// lines, so the user is not shown a crash.
fn contained<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local!(static IS_CONTAINED: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CONTAINED.get() {
                report(info);
            }
        }));
    });
    IS_CONTAINED.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(false);
    result.ok()
}

fn source(function: &str, place: Option<&CodeInfo<'_>>) -> Source {
    let text = |text: &str| (1..=MAX_TEXT_BYTES).contains(&text.len()).then(|| text.to_owned());
    Source {
        function: text(function),
        file: place.and_then(|place| text(&place.to_path().to_string_lossy())),
        line: place.and_then(|place| place.line).filter(|line| *line != 0),
    }
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn build_id_note(build_id: &[u8]) -> Vec<u8> {
    let header = [4, build_id.len() as u32, elf::NT_GNU_BUILD_ID].map(u32::to_le_bytes);
    [header.as_flattened(), b"GNU\0", build_id].concat()
}
