//! From a linker's name to the one that a programmer knows.

use std::fmt::{self, Write};

/// A few hundred mangled bytes can stand for gigabytes of template arguments.
const MAX_NAME_BYTES: usize = 2048;

/// What compilers append to the copies and pieces that they make of a function.
const SUFFIXES: [&str; 9] = [
    "cold",
    "part",
    "isra",
    "constprop",
    "llvm",
    "lto_priv",
    "localalias",
    "__uniq",
    "specialized",
];

/// Without symbol version, and without suffixes such as `.part.0`.
pub fn without_suffixes(raw: &str) -> &str {
    let mut name = raw.split('@').next().filter(|name| !name.is_empty()).unwrap_or(raw);
    while let Some((stem, last)) = name.rsplit_once('.') {
        let is_number = !last.is_empty() && last.bytes().all(|byte| byte.is_ascii_digit());
        if stem.is_empty() || !(is_number || SUFFIXES.contains(&last)) {
            break;
        }
        name = stem;
    }
    name
}

/// Demangled, with no Rust hash, C++ parameter list or compiler suffix.
pub fn display_name(raw: &str) -> String {
    let name = without_suffixes(raw);
    let name = name.strip_prefix("__GI_").unwrap_or(name);
    // Newer versions of glibc have dropped the plain name of this root of every thread.
    let name = if name == "__clone3" { "clone3" } else { name };
    let mut shown = Bounded::default();
    let written = if let Some(rust) = as_rust(name) {
        write!(shown, "{rust:#}")
    } else if let Some(cpp) = as_cpp(name) {
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        let written = cpp.structured_demangle(&mut shown, &options);
        shown.text = without_inner_parameters(&shown.text);
        written
    } else {
        Err(fmt::Error)
    };
    if written.is_err() && !shown.is_full {
        shown.text.clear();
        // Being too long is the only way to fail, and `shown` marks that itself.
        let _ = shown.write_str(name);
    }
    shown.text
}

/// Rust's older mangling is C++'s with a hash as its last part.
fn as_rust(name: &str) -> Option<rustc_demangle::Demangle<'_>> {
    let has_hash = name.len().checked_sub(20).and_then(|at| name.get(at..at + 3)) == Some("17h");
    let is_rust = name.starts_with("_R") || (name.starts_with("_ZN") && has_hash);
    is_rust.then(|| rustc_demangle::try_demangle(name).ok())?
}

fn as_cpp(name: &str) -> Option<cpp_demangle::BorrowedSymbol<'_>> {
    name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name.as_bytes()).ok())?
}

/// The name of a lambda or a local class also has the parameters of the function around it.
fn without_inner_parameters(name: &str) -> String {
    let mut shown = String::new();
    let mut opened = Vec::new();
    for (at, letter) in name.char_indices() {
        shown.push(letter);
        if letter == '(' {
            opened.push(shown.len() - 1);
        } else if letter == ')'
            && let Some(start) = opened.pop()
        {
            let (before, after) = (&shown[..start], &name[at + 1..]);
            let follows_name = !before.is_empty()
                && !before.ends_with([' ', ':', '<', '('])
                && !before.ends_with("operator");
            if follows_name && ["::", " const::", "#"].iter().any(|next| after.starts_with(next)) {
                shown.truncate(start);
            }
        }
    }
    shown.replace(" const::", "::").trim_end_matches(" const").into()
}

#[derive(Default)]
struct Bounded {
    text: String,
    is_full: bool,
}

impl Write for Bounded {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        if self.is_full {
            return Err(fmt::Error);
        }
        let room = MAX_NAME_BYTES - self.text.len();
        self.text.push_str(&piece[..piece.floor_char_boundary(room)]);
        if piece.len() > room {
            self.text.push_str("...");
            self.is_full = true;
            return Err(fmt::Error);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_shown_as_programmers_write_them() {
        for (raw, shown) in [
            ("_int_free.part.0.cold", "_int_free"),
            ("pthread_cond_wait@@GLIBC_2.3.2", "pthread_cond_wait"),
            ("__GI___lll_lock_wait", "__lll_lock_wait"),
            ("_Znwm", "operator new"),
            ("_ZZNK2db4loadEiENKUlPvE_clES0_", "db::load::{lambda#1}::operator()"),
            ("_ZN12_GLOBAL__N_15evictEi", "(anonymous namespace)::evict"),
            (
                "_ZN8MDL_wait10timed_waitEP17MDL_context_ownerP8timespecb.cold",
                "MDL_wait::timed_wait",
            ),
            ("_ZNK2db5Table4findEi", "db::Table::find"),
            ("_ZN2db3maxIiEET_S1_S1_.isra.0", "db::max<int>"),
            ("_ZN2db10cache_lockE", "db::cache_lock"),
            ("_ZN4core3fmt5write17h0123456789abcdefE.llvm.123456", "core::fmt::write"),
            ("_RNvNtCs1234_7mycrate5cache5evict", "mycrate::cache::evict"),
            ("_Znot mangled", "_Znot mangled"),
        ] {
            assert_eq!(display_name(raw), shown);
        }
    }

    #[test]
    fn a_name_that_doubles_at_each_level_is_cut_short() {
        let levels = "0123456789ABCDEFGHIJKLMNOPQRSTUV".chars();
        let arguments: String = levels.map(|id| format!("S0_IS{id}_S{id}_E")).collect();
        let shown = display_name(&format!("_Z1fI1pIiiE{arguments}Evv"));
        assert!(shown.starts_with("f<p<int, int>") && shown.ends_with("..."), "{shown}");
        assert_eq!(shown.len(), MAX_NAME_BYTES + 3);
    }
}
