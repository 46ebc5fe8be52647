//! The two ways to point into an ELF file.

/// An address as the file's own tables give it, before the loader adds its bias.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ElfAddress(pub u64);

/// A distance in bytes from the start of the file, which is how uprobes are placed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

impl std::fmt::Debug for ElfAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ElfAddress({:#x})", self.0)
    }
}

impl std::fmt::Debug for FileOffset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "FileOffset({:#x})", self.0)
    }
}
