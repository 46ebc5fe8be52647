//! Tests on real files: Debian's libraries and servers, and programs built from `programs/`.

mod fixtures;
mod glibc;
