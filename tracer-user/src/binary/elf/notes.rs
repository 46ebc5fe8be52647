//! Notes, and what tells one file from another.

use super::{Elf, u64_at};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;

const MAX_NOTES_BYTES: u64 = 1 << 16;
const MAX_NOTE_AREAS: usize = 32;
const FIRST_PAGE_BYTES: u64 = 4096;
/// Where the ELF header keeps the offset of the section headers.
const SECTION_HEADERS_FIELD: u64 = 40;

pub struct Note {
    /// Of its contents, in the file.
    offset: u64,
    pub contents: Vec<u8>,
}

impl Elf {
    pub fn note(&self, owner: &str, kind: u32) -> Option<Note> {
        let segments = self.segments(elf::PT_NOTE).map(|s| (s.offset, s.file_bytes, s.alignment));
        // Some debug files have their notes in sections only.
        let sections = std::iter::once_with(|| self.sections()).flatten();
        let sections = sections.filter(|s| s.kind == elf::SHT_NOTE);
        let areas = segments.chain(sections.map(|s| (s.offset, s.size_bytes, 4)));
        areas.take(MAX_NOTE_AREAS).find_map(|(offset, size_bytes, alignment)| {
            let bytes = self.read(offset, size_bytes.min(MAX_NOTES_BYTES))?;
            let found = find_note(&bytes, if alignment == 8 { 8 } else { 4 }, owner, kind)?;
            Some(Note { offset: offset + found.offset, ..found })
        })
    }

    fn build_id_note(&self) -> Option<&Note> {
        let read = || self.note("GNU", elf::NT_GNU_BUILD_ID);
        self.build_id
            .get_or_init(|| read().filter(|n| (2..=64).contains(&n.contents.len())))
            .as_ref()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id_note().map(|note| &note.contents[..])
    }

    pub fn is_go(&self) -> bool {
        self.section(".go.buildinfo").is_some() || self.note("Go", elf::NT_GO_BUILD_ID).is_some()
    }

    /// An address in the first page and the word there. Without a build id, that is the place
    /// of the section headers, which moves with the size of everything before them.
    pub fn fingerprint(&self) -> Option<(u64, u64)> {
        let first = self.segments(elf::PT_LOAD).find(|segment| segment.offset == 0)?;
        let page = self.read(0, first.file_bytes.min(FIRST_PAGE_BYTES))?;
        let word = |offset| Some((first.address + offset, u64_at(&page, offset as usize)?));
        (self.build_id_note().and_then(|note| word(note.offset)))
            .or_else(|| word(self.note("Go", elf::NT_GO_BUILD_ID)?.offset))
            .or_else(|| word(SECTION_HEADERS_FIELD))
    }
}

/// Looks up to the first damaged note. The offset counts from the start of `bytes`.
fn find_note(bytes: &[u8], alignment: u64, owner: &str, kind: u32) -> Option<Note> {
    let notes = NoteIterator::<FileHeader64<LE>>::new(LE, alignment, bytes).ok()?;
    let mut notes = notes.map_while(Result::ok);
    let found = notes.find(|note| note.name() == owner.as_bytes() && note.n_type(LE) == kind)?;
    let offset = found.desc().as_ptr().addr().checked_sub(bytes.as_ptr().addr())?;
    Some(Note { offset: offset as u64, contents: found.desc().to_vec() })
}
