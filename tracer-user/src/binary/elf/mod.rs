//! The structure of an ELF file: segments, sections, notes and the dynamic table.
//!
//! Everything is read with `pread` and nothing is mapped, because a mapping turns a file that
//! shrinks under us into a SIGBUS.

mod dynamic;
mod find;
mod notes;
mod sections;

pub use dynamic::SlotTarget;
pub use sections::Section;

use anyhow::{Context, Result, bail};
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::{LittleEndian as LE, Pod};
use stalltrace_common::unwind::Arch;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::SystemTime;

/// The largest table or stretch of code that is read in one piece.
pub const MAX_READ_BYTES: u64 = 512 << 20;
const MAX_SEGMENTS: u16 = 256;
/// No address space is larger. Below it, sums of addresses and sizes cannot overflow.
pub const MAX_ADDRESS: u64 = 1 << 56;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub kind: u32,
    pub flags: u32,
    pub offset: u64,
    pub address: u64,
    pub file_bytes: u64,
    pub memory_bytes: u64,
    pub alignment: u64,
}

impl Segment {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.file_bytes
    }

    pub fn is_executable(&self) -> bool {
        self.flags & elf::PF_X != 0
    }
}

pub struct Elf {
    file: File,
    size_bytes: u64,
    modified: Option<SystemTime>,
    header: FileHeader64<LE>,
    pub arch: Arch,
    segments: Vec<Segment>,
    sections: OnceLock<Vec<Section>>,
    dynamic: OnceLock<dynamic::Dynamic>,
    slots: OnceLock<dynamic::Slots>,
    build_id: OnceLock<Option<notes::Note>>,
}

impl Elf {
    pub fn open(file: File) -> Result<Elf> {
        let (size_bytes, modified) = stamp(&file)?;
        let mut bytes = [0; size_of::<FileHeader64<LE>>()];
        file.read_exact_at(&mut bytes, 0).context("it is too short for an ELF file")?;
        let header = records::<FileHeader64<LE>>(&bytes)[0];
        if header.e_ident.magic != elf::ELFMAG {
            bail!("it is not an ELF file");
        }
        let arch = match (header.e_ident.class, header.e_ident.data, header.e_machine.get(LE)) {
            (elf::ELFCLASS64, elf::ELFDATA2LSB, elf::EM_X86_64) => Arch::X86_64,
            (elf::ELFCLASS64, elf::ELFDATA2LSB, elf::EM_AARCH64) => Arch::Arm64,
            _ => bail!("it is neither for x86-64 nor for arm64"),
        };
        let mut elf = Elf {
            file,
            size_bytes,
            modified,
            header,
            arch,
            segments: Vec::new(),
            sections: OnceLock::new(),
            dynamic: OnceLock::new(),
            slots: OnceLock::new(),
            build_id: OnceLock::new(),
        };
        elf.segments = elf.read_segments().context("its program headers are damaged")?;
        Ok(elf)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Elf> {
        let mut file = crate::sys::memory_file()?;
        file.write_all(bytes)?;
        Elf::open(file)
    }

    fn read_segments(&self) -> Option<Vec<Segment>> {
        let count = Some(self.header.e_phnum.get(LE)).filter(|count| *count <= MAX_SEGMENTS)?;
        let size_bytes = u64::from(count) * size_of::<ProgramHeader64<LE>>() as u64;
        let bytes = self.read(self.header.e_phoff.get(LE), size_bytes)?;
        let segments = records::<ProgramHeader64<LE>>(&bytes).iter().map(|header| Segment {
            kind: header.p_type.get(LE),
            flags: header.p_flags.get(LE),
            offset: header.p_offset.get(LE),
            address: header.p_vaddr.get(LE),
            file_bytes: header.p_filesz.get(LE),
            memory_bytes: header.p_memsz.get(LE),
            alignment: header.p_align.get(LE),
        });
        Some(segments.filter(|s| s.offset.max(s.address).max(s.file_bytes) < MAX_ADDRESS).collect())
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Whether it has been written to since it was opened, as by `cp`.
    pub fn has_changed(&self) -> bool {
        stamp(&self.file).is_ok_and(|now| now != (self.size_bytes, self.modified))
    }

    pub fn header(&self) -> FileHeader64<LE> {
        self.header
    }

    pub fn entry(&self) -> u64 {
        self.header.e_entry.get(LE)
    }

    /// Whether it is linked for one address, so that its code may hold absolute addresses.
    pub fn is_fixed(&self) -> bool {
        self.header.e_type.get(LE) == elf::ET_EXEC
    }

    pub fn segments(&self, kind: u32) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.kind == kind)
    }

    fn loaded_at(&self, address: u64) -> Option<&Segment> {
        self.segments(elf::PT_LOAD).find(|segment| segment.addresses().contains(&address))
    }

    pub fn is_code(&self, address: u64) -> bool {
        self.loaded_at(address).is_some_and(Segment::is_executable)
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.loaded_at(address).map(|segment| address - segment.address + segment.offset)
    }

    /// Only executable segments count: lld lets several segments share one page of the file.
    pub fn address_of_mapping(&self, offset: u64) -> Option<u64> {
        let largest_page_bytes = if self.arch == Arch::Arm64 { 0x1_0000 } else { 0x1000 };
        let segment = self.segments(elf::PT_LOAD).filter(|s| s.is_executable()).find(|s| {
            (s.offset & !(largest_page_bytes - 1)..s.offset + s.file_bytes).contains(&offset)
        })?;
        (segment.address + offset).checked_sub(segment.offset)
    }

    /// Exactly these bytes of the file.
    pub fn read(&self, offset: u64, size_bytes: u64) -> Option<Vec<u8>> {
        if size_bytes > MAX_READ_BYTES || offset.checked_add(size_bytes)? > self.size_bytes {
            return None;
        }
        let mut bytes = vec![0; size_bytes as usize];
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }

    /// The bytes at an address, cut short at the end of their segment or of the file.
    pub fn read_at(&self, address: u64, max_bytes: u64) -> Option<Vec<u8>> {
        let in_segment = self.loaded_at(address)?.addresses().end - address;
        let offset = self.offset_of(address)?;
        self.read(offset, max_bytes.min(in_segment).min(self.size_bytes.checked_sub(offset)?))
    }

    pub fn string_at(&self, address: u64) -> Option<String> {
        let bytes = self.read_at(address, 256)?;
        String::from_utf8(c_string(&bytes, 0)?.to_vec()).ok()
    }

    /// Where instructions are: the executable sections, or segments if it has no sections.
    pub fn code_ranges(&self) -> Vec<Range<u64>> {
        let sections = self.sections().iter().filter(|s| s.is_code() && self.is_code(s.address));
        let mut ranges: Vec<_> = sections.map(Section::addresses).collect();
        if ranges.is_empty() {
            let segments = self.segments(elf::PT_LOAD).filter(|segment| segment.is_executable());
            ranges.extend(segments.map(Segment::addresses));
        }
        disjoint(ranges)
    }

    pub fn loaded_ranges(&self) -> Vec<Range<u64>> {
        disjoint(self.segments(elf::PT_LOAD).map(Segment::addresses).collect())
    }

    /// Where constants are: `.rodata` and its kin, or all that is read-only if it has no sections.
    pub fn constant_ranges(&self) -> Vec<Range<u64>> {
        if self.section(".rodata").is_some() {
            let sections = self.sections().iter().filter(|s| s.name.starts_with(".rodata"));
            return disjoint(sections.map(Section::addresses).collect());
        }
        let segments = self.segments(elf::PT_LOAD).filter(|s| s.flags & elf::PF_W == 0);
        disjoint(segments.map(Segment::addresses).collect())
    }
}

fn stamp(file: &File) -> std::io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|about| (about.len(), about.modified().ok()))
}

/// Sorted, without overlap, and no more in all than one read may take.
fn disjoint(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_by_key(|range| range.start);
    let (mut end, mut left_bytes) = (0, MAX_READ_BYTES);
    ranges.retain(|range| {
        let size_bytes = range.end - range.start;
        let keep = range.start >= end && (1..=left_bytes).contains(&size_bytes);
        if keep {
            (end, left_bytes) = (range.end, left_bytes - size_bytes);
        }
        keep
    });
    ranges
}

/// As many whole records as the bytes hold.
pub fn records<T: Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(all, _)| all)
}

/// The longest name that is read. It also keeps a table without terminators from being
/// scanned once for each of its users.
const MAX_STRING_BYTES: usize = 8192;

pub fn c_string(table: &[u8], offset: usize) -> Option<&[u8]> {
    let rest = table.get(offset..)?;
    Some(&rest[..memchr::memchr(0, &rest[..rest.len().min(MAX_STRING_BYTES)])?])
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
