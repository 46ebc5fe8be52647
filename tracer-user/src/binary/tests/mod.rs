//! Tests on real files: Debian's libraries and servers, and programs built from `programs/`.
//! They run on x86-64, and read arm64 files there too.

mod damage;

mod debug_files;
mod files;
pub mod fixtures;
mod glibc;
mod names;
mod probes;
mod stacks;
mod tracee;
