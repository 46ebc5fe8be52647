//! A copy of a file's DWARF that is safe to hand to blazesym.
//!
//! blazesym maps the file that it is given, opens the paths that the file names, and recurses as
//! deep as its entries nest. The copy cannot shrink, names no path of the target's, and is
//! refused if it nests too deeply.

use crate::binary::elf::{Elf, MAX_READ_BYTES, records, u32_at, u64_at};
use object::elf::{self, FileHeader64, SectionHeader64};
use object::{LittleEndian as LE, bytes_of, bytes_of_slice};
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

const MAX_NESTING: isize = 1000;
const MAX_CHECK_TIME: Duration = Duration::from_secs(60);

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

/// An ELF file in memory with the DWARF of `from`, decompressed, and one section more.
/// Its size is taken from `room_bytes`.
pub fn private_copy(
    from: &Elf,
    extra: Option<(&str, Vec<u8>)>,
    room_bytes: &mut u64,
) -> io::Result<File> {
    let mut writer = SectionWriter::new(*room_bytes)?;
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
    let file = writer.finish(from.header())?;
    let copy = Elf::open(file.try_clone()?).map_err(io::Error::other)?;
    check_nesting(&copy).ok_or(io::ErrorKind::InvalidData)?;
    *room_bytes = room_bytes.saturating_sub(file.metadata()?.len());
    Ok(file)
}

/// A unit that does not parse to its end is safe: blazesym stops at the same place.
fn check_nesting(copy: &Elf) -> Option<()> {
    let deadline = Instant::now() + MAX_CHECK_TIME;
    let Some(info) = copy.section(".debug_info") else { return Some(()) };
    let abbreviations = copy.named_section_bytes(".debug_abbrev").unwrap_or_default();
    (abbreviations.len() as u64 != MAX_READ_BYTES).then_some(())?;
    let abbreviations = gimli::DebugAbbrev::new(&abbreviations, gimli::LittleEndian);
    let mut parsed = None;
    let mut at = 0;
    while at + 12 <= info.size_bytes {
        let head = copy.read(info.offset + at, 12)?;
        let size_bytes = match u32_at(&head, 0)? {
            u32::MAX => u64_at(&head, 4)?.checked_add(12)?,
            length => u64::from(length) + 4,
        };
        let unit = copy.read(info.offset + at, size_bytes)?;
        let header = gimli::DebugInfo::new(&unit, gimli::LittleEndian).units().next().ok()??;
        let offset = header.debug_abbrev_offset();
        if parsed.as_ref().is_none_or(|(known, _)| *known != offset) {
            parsed = Some((offset, header.abbreviations(&abbreviations).unwrap_or_default()));
        }
        let mut entries = header.entries_raw(&parsed.as_ref()?.1, None).ok()?;
        let mut count = 0u64;
        while let Ok(entry) = entries.read_abbreviation()
            && entry.is_none_or(|entry| entries.skip_attributes(entry.attributes()).is_ok())
        {
            let is_late = count.is_multiple_of(4096) && Instant::now() > deadline;
            (entries.next_depth().abs() <= MAX_NESTING && !is_late).then_some(())?;
            count += 1;
        }
        at += size_bytes;
    }
    Some(())
}

struct SectionWriter {
    file: BufWriter<File>,
    max_bytes: u64,
    names: Vec<u8>,
    headers: Vec<SectionHeader64<LE>>,
}

impl SectionWriter {
    const NAMES: &[u8] = b"\0.shstrtab\0";

    fn new(max_bytes: u64) -> io::Result<SectionWriter> {
        let mut file = BufWriter::with_capacity(1 << 18, crate::sys::memory_file()?);
        file.write_all(&[0; size_of::<FileHeader64<LE>>()])?;
        Ok(SectionWriter {
            file,
            max_bytes,
            names: Self::NAMES.into(),
            headers: vec![empty_header()],
        })
    }

    fn add(&mut self, name: &str, kind: u32, contents: impl Read) -> io::Result<()> {
        let name_offset = self.names.len() as u32;
        self.names.extend(name.bytes().chain([0]));
        self.append(name_offset, kind, contents)
    }

    fn append(&mut self, name_offset: u32, kind: u32, contents: impl Read) -> io::Result<()> {
        let offset = self.file.stream_position()?;
        let room_bytes = self.max_bytes.saturating_sub(offset);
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
    records(&[0; size_of::<SectionHeader64<LE>>()])[0]
}
