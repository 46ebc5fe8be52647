//! What one ELF file offers: an unwind table, probe sites, an allocator and symbols.
