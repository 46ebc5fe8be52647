//! DWARF, through blazesym.
//!
//! blazesym maps the file that it is given, and opens the paths that the file names. Neither is
//! safe with a file that the target controls, so it gets a private copy of the DWARF alone.

use super::debug_files::DebugFiles;
use crate::binary::Binary;
use crate::binary::elf::{Elf, c_string, memory_file};
use blazesym::helper::ElfResolver;
use blazesym::symbolize::{CodeInfo, FindSymOpts, Symbolize};
use object::elf::{self, FileHeader64, SectionHeader64};
use object::{LittleEndian as LE, bytes_of, bytes_of_slice};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const MAX_DWARF_BYTES: u64 = 2 << 30;
/// A file whose look-ups have taken this long in all gives no more lines or inlined frames.
const MAX_LOOKUP_TIME: Duration = Duration::from_secs(60);
const MAX_INLINED: usize = 64;
const MAX_TEXT_BYTES: usize = 8192;

const SECTIONS: [&str; 10] = [
    ".debug_abbrev",
    ".debug_addr",
    ".debug_aranges",
    ".debug_info",
    ".debug_line",
    ".debug_line_str",
    ".debug_ranges",
    ".debug_rnglists",
    ".debug_str",
    ".debug_str_offsets",
];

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
    pub fn load(binary: &Binary, files: &mut DebugFiles, roots: &[PathBuf]) -> Option<Dwarf> {
        is_in(binary).then_some(())?;
        // `dwz` moves what several files have in common to one more.
        let shared = binary.elf.named_section_bytes(".gnu_debugaltlink").and_then(|link| {
            let path = c_string(&link, 0)?;
            let build_id = &link[path.len() + 1..];
            let found = files.shared(&String::from_utf8_lossy(path), build_id, binary, roots)?;
            let note = (".note.gnu.build-id", build_id_note(build_id));
            let copy = private_copy(&found.elf, Some(note)).ok()?;
            let link = [path_of(&copy).as_bytes(), b"\0", build_id].concat();
            Some((copy, link))
        });
        let link = shared.as_ref().map(|(_, link)| (".gnu_debugaltlink", link.clone()));
        let copy = private_copy(&binary.elf, link).ok()?;
        let open = || ElfResolver::open_with_debug_dirs(path_of(&copy), ["/proc/self/fd"]);
        Some(Dwarf { resolver: catch_unwind(open).ok()?.ok()?, time_left: MAX_LOOKUP_TIME })
    }

    /// The outermost function first. Empty if the address is not described.
    pub fn sources(&mut self, address: u64) -> Vec<Source> {
        if self.time_left.is_zero() {
            return Vec::new();
        }
        let started = Instant::now();
        let found = catch_unwind(AssertUnwindSafe(|| self.look_up(address)));
        let spent = if found.is_ok() { started.elapsed() } else { self.time_left };
        self.time_left = self.time_left.saturating_sub(spent);
        found.ok().flatten().unwrap_or_default()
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

/// An ELF file in memory with the DWARF of `from`, decompressed, and one section more.
fn private_copy(from: &Elf, extra: Option<(&str, Vec<u8>)>) -> io::Result<File> {
    let mut writer = SectionWriter::new()?;
    for name in SECTIONS {
        if let Some(contents) = from.section(name).and_then(|section| from.section_reader(section))
        {
            writer.add(name, elf::SHT_PROGBITS, contents)?;
        }
    }
    if let Some((name, contents)) = extra {
        let kind = if name.starts_with(".note") { elf::SHT_NOTE } else { elf::SHT_PROGBITS };
        writer.add(name, kind, &contents[..])?;
    }
    writer.finish(from.header())
}

struct SectionWriter {
    file: BufWriter<File>,
    names: Vec<u8>,
    headers: Vec<SectionHeader64<LE>>,
}

impl SectionWriter {
    const NAMES: &[u8] = b"\0.shstrtab\0";

    fn new() -> io::Result<SectionWriter> {
        let mut file = BufWriter::with_capacity(1 << 18, memory_file()?);
        file.write_all(&[0; size_of::<FileHeader64<LE>>()])?;
        Ok(SectionWriter { file, names: Self::NAMES.into(), headers: vec![empty_header()] })
    }

    fn add(&mut self, name: &str, kind: u32, contents: impl Read) -> io::Result<()> {
        let name_offset = self.names.len() as u32;
        self.names.extend(name.bytes().chain([0]));
        self.append(name_offset, kind, contents)
    }

    fn append(&mut self, name_offset: u32, kind: u32, contents: impl Read) -> io::Result<()> {
        let offset = self.file.stream_position()?;
        let room_bytes = MAX_DWARF_BYTES.saturating_sub(offset);
        let size_bytes = io::copy(&mut contents.take(room_bytes), &mut self.file)?;
        if size_bytes == room_bytes {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.file.write_all(&[0; 8][..(size_bytes.wrapping_neg() % 8) as usize])?;
        let mut header = empty_header();
        header.sh_name.set(LE, name_offset);
        header.sh_type.set(LE, kind);
        header.sh_offset.set(LE, offset);
        header.sh_size.set(LE, size_bytes);
        self.headers.push(header);
        Ok(())
    }

    fn finish(mut self, mut header: FileHeader64<LE>) -> io::Result<File> {
        let names = std::mem::take(&mut self.names);
        self.append(1, elf::SHT_STRTAB, &names[..])?;
        header.e_type.set(LE, elf::ET_DYN);
        header.e_phoff.set(LE, 0);
        header.e_phnum.set(LE, 0);
        header.e_shoff.set(LE, self.file.stream_position()?);
        header.e_shnum.set(LE, self.headers.len() as u16);
        header.e_shstrndx.set(LE, self.headers.len() as u16 - 1);
        self.file.write_all(bytes_of_slice(&self.headers))?;
        let file = self.file.into_inner()?;
        file.write_all_at(bytes_of(&header), 0)?;
        Ok(file)
    }
}

fn empty_header() -> SectionHeader64<LE> {
    crate::binary::elf::records(&[0; size_of::<SectionHeader64<LE>>()])[0]
}
