//! Section headers, and the contents of sections that may be compressed.

use super::{Elf, MAX_ADDRESS, MAX_READ_BYTES, c_string, records};
use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64, SectionHeader64};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Section {
    pub name: String,
    pub kind: u32,
    pub flags: u64,
    pub address: u64,
    pub offset: u64,
    pub size_bytes: u64,
    pub link: u32,
}

impl Section {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.size_bytes
    }

    pub fn is_code(&self) -> bool {
        self.flags & u64::from(elf::SHF_EXECINSTR) != 0
    }

    pub fn is_plt(&self) -> bool {
        matches!(self.name.as_str(), ".plt" | ".plt.got" | ".plt.sec" | ".iplt")
    }
}

/// Reads on from an offset without moving the descriptor's position, which others share.
struct ReadFrom<'a>(&'a File, u64);

impl Read for ReadFrom<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read_at(buffer, self.1)?;
        self.1 += count as u64;
        Ok(count)
    }
}

impl Elf {
    /// Empty if the headers are missing or damaged.
    pub fn sections(&self) -> &[Section] {
        self.sections.get_or_init(|| self.read_sections().unwrap_or_default())
    }

    fn read_sections(&self) -> Option<Vec<Section>> {
        let count = u64::from(self.header.e_shnum.get(LE));
        let size_bytes = count * size_of::<SectionHeader64<LE>>() as u64;
        let bytes = self.read(self.header.e_shoff.get(LE), size_bytes)?;
        let headers = records::<SectionHeader64<LE>>(&bytes);
        let names = headers.get(usize::from(self.header.e_shstrndx.get(LE)))?;
        let names = self.read(names.sh_offset.get(LE), names.sh_size.get(LE))?;
        let section = |header: &SectionHeader64<LE>| {
            let name = c_string(&names, header.sh_name.get(LE) as usize)?;
            let section = Section {
                name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into(),
                kind: header.sh_type.get(LE),
                flags: header.sh_flags.get(LE),
                address: header.sh_addr.get(LE),
                offset: header.sh_offset.get(LE),
                size_bytes: header.sh_size.get(LE),
                link: header.sh_link.get(LE),
            };
            let largest = section.address.max(section.offset).max(section.size_bytes);
            (largest < MAX_ADDRESS).then_some(section)
        };
        // A damaged header keeps its place, because sections refer to each other by index.
        Some(headers.iter().map(|header| section(header).unwrap_or_default()).collect())
    }

    /// The section of that name, if the file holds its contents.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections().iter().find(|s| s.name == name && s.kind != elf::SHT_NOBITS)
    }

    /// The contents, decompressed. The caller must limit how much it takes.
    pub fn section_reader(&self, section: &Section) -> Option<Box<dyn Read + '_>> {
        let mut stored = ReadFrom(&self.file, section.offset).take(section.size_bytes);
        if section.flags & u64::from(elf::SHF_COMPRESSED) == 0 {
            return Some(Box::new(stored));
        }
        let mut header = [0; size_of::<CompressionHeader64<LE>>()];
        stored.read_exact(&mut header).ok()?;
        let stored = BufReader::with_capacity(1 << 16, stored);
        match records::<CompressionHeader64<LE>>(&header)[0].ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => Some(Box::new(flate2::bufread::ZlibDecoder::new(stored))),
            elf::ELFCOMPRESS_ZSTD => Some(Box::new(zstd::Decoder::with_buffer(stored).ok()?)),
            _ => None,
        }
    }

    /// As much of the contents as can be read.
    pub fn section_bytes(&self, section: &Section) -> Vec<u8> {
        let likely_bytes = section.size_bytes.min(self.size_bytes).min(MAX_READ_BYTES);
        let mut bytes = Vec::with_capacity(likely_bytes as usize);
        if let Some(reader) = self.section_reader(section) {
            // On an error, what came before it is still of use.
            let _ = reader.take(MAX_READ_BYTES).read_to_end(&mut bytes);
        }
        bytes
    }

    pub fn named_section_bytes(&self, name: &str) -> Option<Vec<u8>> {
        self.section(name).map(|section| self.section_bytes(section))
    }

    /// The checksum that a `.gnu_debuglink` holds for this file.
    pub fn crc32(&self) -> Option<u32> {
        let mut reader = flate2::CrcReader::new(ReadFrom(&self.file, 0).take(8 * MAX_READ_BYTES));
        io::copy(&mut reader, &mut io::sink()).ok()?;
        Some(reader.crc().sum())
    }

    /// The small ELF file of symbols that Fedora and its kin keep in `.gnu_debugdata`.
    pub fn mini_debug_info(&self) -> Option<Elf> {
        const MAX_BYTES: u64 = 128 << 20;
        let packed = BufReader::new(self.section_reader(self.section(".gnu_debugdata")?)?);
        let stream = xz2::stream::Stream::new_stream_decoder(MAX_BYTES, 0).ok()?;
        let mut unpacked = xz2::bufread::XzDecoder::new_stream(packed, stream).take(MAX_BYTES);
        let mut file = crate::sys::memory_file().ok()?;
        io::copy(&mut unpacked, &mut file).ok()?;
        Elf::open(file).ok()
    }
}
