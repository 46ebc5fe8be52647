//! Names for addresses, from everything but DWARF.

mod demangle;
mod kernel;
mod perf_map;
mod table;

pub use demangle::{display_name, without_suffixes};
pub use kernel::KernelSymbols;
pub use perf_map::PerfMap;
pub use table::{Symbol, SymbolTable};
