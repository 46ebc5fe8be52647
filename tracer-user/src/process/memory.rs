//! Walking a stack from userspace, with the same step that the kernel walker takes.

use super::modules::{Code, ModuleIndex};
use super::space::Space;
use crate::sys;
use stalltrace_common::rule::Rule;
use stalltrace_common::unwind::{self, Arch, End, MAX_USER_FRAMES, Memory, Registers};

const ARCH: Arch = if cfg!(target_arch = "aarch64") { Arch::Arm64 } else { Arch::X86_64 };

/// A place in the code, by the module's own addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub module: ModuleIndex,
    pub address: u64,
}

/// A value from a live process.
pub fn read<T: bytemuck::Pod>(tid: u32, address: u64) -> Option<T> {
    Live::of(tid).read(address)
}

/// Where a process's bytes come from: the kernel, or in tests an image.
pub trait Source {
    /// Copies up to the first page that cannot be read, and returns the count of bytes.
    fn copy(&self, tid: u32, address: u64, into: &mut [u8]) -> Option<usize>;
}

struct Kernel;

impl Source for Kernel {
    fn copy(&self, tid: u32, address: u64, into: &mut [u8]) -> Option<usize> {
        sys::process::read_memory(tid, address, into).ok()
    }
}

/// The memory of a process that runs on, through one of its threads.
#[derive(Clone, Copy)]
pub struct Live<'a> {
    pub tid: u32,
    pub(super) source: &'a dyn Source,
}

impl Live<'_> {
    pub fn of(tid: u32) -> Live<'static> {
        Live { tid, source: &Kernel }
    }

    /// `None` unless all of it was filled.
    pub fn read_into(self, address: u64, into: &mut [u8]) -> Option<()> {
        (self.source.copy(self.tid, address, into)? == into.len()).then_some(())
    }

    pub fn read<T: bytemuck::Pod>(self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read_into(address, bytemuck::bytes_of_mut(&mut value)).map(|()| value)
    }

    pub fn int(self, address: u64) -> Option<u32> {
        self.read(address)
    }

    /// `None` for a null pointer too.
    pub fn pointer(self, address: u64) -> Option<u64> {
        self.read(address).filter(|pointer| *pointer != 0)
    }

    /// Up to its first 0, which counts among the `most_bytes`.
    pub fn text(self, address: u64, most_bytes: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; most_bytes.checked_sub(1)?];
        // The text may end just before a page that cannot be read.
        let in_page = bytes.len().min(4096 - address as usize % 4096);
        let (first, rest) = bytes.split_at_mut(in_page);
        self.read_into(address, first)?;
        if !first.contains(&0) && !rest.is_empty() {
            self.read_into(address.wrapping_add(in_page as u64), rest)?;
        }
        bytes.truncate(memchr::memchr(0, &bytes).unwrap_or(bytes.len()));
        Some(bytes)
    }

    /// A short text that is whole and printable.
    pub fn name(self, address: u64) -> Option<String> {
        const MOST_BYTES: usize = 256;
        let name = String::from_utf8(self.text(address, MOST_BYTES)?).ok()?;
        let is_whole = (1..MOST_BYTES - 1).contains(&name.len());
        (is_whole && !name.contains(char::is_control)).then_some(name)
    }
}

impl Memory for Live<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        self.read(address)
    }
}

/// Copied runs of words, each with its address.
#[derive(Default)]
pub struct Copied(pub Vec<(u64, Vec<u64>)>);

impl Memory for Copied {
    fn word(&mut self, address: u64) -> Option<u64> {
        let word = |(start, words): &(u64, Vec<u64>)| {
            words.get(address.checked_sub(*start)? as usize / 8).copied()
        };
        self.0.iter().rev().find_map(word).filter(|_| address.is_multiple_of(8))
    }
}

/// The memory of a thread that is asleep, read a page at a time.
pub struct Sleeping {
    tid: u32,
    pages: Copied,
}

impl Sleeping {
    pub fn new(tid: u32) -> Sleeping {
        Sleeping { tid, pages: Copied::default() }
    }
}

impl Memory for Sleeping {
    fn word(&mut self, address: u64) -> Option<u64> {
        self.pages.word(address).or_else(|| {
            let page = address & !4095;
            self.pages.0.push((page, read::<[u64; 512]>(self.tid, page)?.to_vec()));
            self.pages.word(address)
        })
    }
}

/// Adds the frames from `registers` outward, in the code that was mapped at `at_ns`.
pub fn walk(
    space: &Space,
    at_ns: u64,
    mut registers: Registers,
    memory: &mut impl Memory,
    frames: &mut Vec<Place>,
) -> End {
    // A worker of io_uring never leaves the kernel, and has no user stack.
    if registers.sp == 0 {
        return End::Root;
    }
    while frames.len() < MAX_USER_FRAMES {
        let Some(region) = space.region_at(registers.code_address(), at_ns) else {
            return End::UnknownCode;
        };
        let address = region.elf_address(registers.code_address()).0;
        frames.push(Place { module: region.module.index, address });
        let rule = match &region.module.code {
            Code::Elf(binary) => binary.rule_at(address),
            Code::Jit { .. } => Rule::FRAME_POINTER,
            Code::Unreadable => Rule::GAP,
        };
        match unwind::step(ARCH, rule, &registers, memory) {
            Ok(caller) => registers = caller,
            Err(end) => return end,
        }
    }
    End::TooDeep
}

#[cfg(test)]
mod tests {
    use crate::process::image::{Image, PAGE_BYTES};

    /// The bytes end where the memory does.
    fn at_the_end(bytes: &[u8]) -> (Image, u64) {
        let (mut image, address) = (Image::default(), 3 * PAGE_BYTES - bytes.len() as u64);
        image.write(address, bytes);
        (image, address)
    }

    #[test]
    fn a_text_ends_at_its_zero_or_its_limit_but_not_at_a_missing_page() {
        let text = |bytes, most_bytes| {
            let (image, address) = at_the_end(bytes);
            image.live().text(address, most_bytes).map(|text| String::from_utf8(text).unwrap())
        };
        assert_eq!(text(b"begin\0", 1024).as_deref(), Some("begin"));
        assert_eq!(text(b"begin", 4).as_deref(), Some("beg"));
        assert_eq!([text(b"begin", 1024), text(b"begin", 0)], [None, None]);
        assert_eq!(text(&[b'x'; 5000], 2 * PAGE_BYTES as usize), None);
    }

    #[test]
    fn a_name_is_whole_and_printable() {
        let name = |bytes: &[u8]| {
            let (image, address) = at_the_end(&[bytes, b"\0"].concat());
            image.live().name(address)
        };
        assert_eq!(name("größe".as_bytes()).as_deref(), Some("größe"));
        for bytes in [&b""[..], b"a\x1b[2J", b"\xff", &[b'x'; 300]] {
            assert_eq!(name(bytes), None, "{bytes:?}");
        }
    }

    #[test]
    fn a_value_that_is_only_partly_there_is_not_read() {
        let (image, address) = at_the_end(&[1; 4]);
        assert_eq!(image.live().int(address), Some(0x0101_0101));
        assert_eq!([address, u64::MAX].map(|at| image.live().pointer(at)), [None, None]);
    }
}
