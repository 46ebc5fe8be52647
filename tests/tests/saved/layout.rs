//! The rules of `docs/architecture.md`, checked on the source.

mod imports;

use imports::Modules;
use std::fs;
use std::path::{Path, PathBuf};

fn source() -> PathBuf {
    stalltrace_tests::root().join("tracer-user/src")
}

/// In the order in which `lib.rs` lists them.
fn parts() -> Vec<String> {
    let text = fs::read_to_string(source().join("lib.rs")).unwrap();
    let names = text.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    names.map(str::to_owned).collect()
}

/// Each Rust file under a directory, without its tests and comments.
fn code(directory: &Path) -> Vec<(PathBuf, String)> {
    let mut files = Vec::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.file_stem().unwrap() == "tests" {
            continue;
        } else if path.is_dir() {
            files.extend(code(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
            files.push((path, lines.collect::<Vec<_>>().join("\n")));
        }
    }
    files
}

/// The words that follow `root::`, or that stand in the braces after it.
fn used<'a>(text: &'a str, root: &str) -> Vec<&'a str> {
    let is_apart = |c: char| !c.is_alphanumeric() && c != '_';
    // A path that begins a string is the name of a target's function.
    let in_code = text.match_indices(root).filter(|(at, _)| !text[..*at].ends_with('"'));
    let after = in_code.filter_map(|(at, _)| text[at + root.len()..].strip_prefix("::"));
    let names = |rest: &'a str| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(is_apart).collect(),
        None => vec![rest.split(is_apart).next().unwrap()],
    };
    after.flat_map(names).collect()
}

#[test]
fn each_part_uses_only_those_before_it() {
    let parts = parts();
    assert!(parts.len() >= 13, "{parts:?}");
    for (rank, part) in parts.iter().enumerate() {
        for (path, text) in code(&source().join(part)) {
            let later = used(&text, "crate")
                .into_iter()
                .find(|name| parts[rank + 1..].iter().any(|p| p == name));
            assert_eq!(later, None, "{}", path.display());
        }
    }
}

#[test]
fn the_pure_parts_do_no_io_and_read_no_clock() {
    const PARTS: [&str; 5] = ["sys", "binary", "process", "probes", "collect"];
    const STD: [&str; 7] = ["fs", "io", "net", "env", "process", "thread", "time"];
    const CRATES: [&str; 5] = ["libc", "rustix", "aya", "tokio", "jiff"];
    let pure = ["budget", "observation", "profile", "simulator"];
    for (path, text) in pure.iter().flat_map(|part| code(&source().join(part))) {
        let mut impure: Vec<&str> = used(&text, "crate");
        impure.retain(|name| PARTS.contains(name));
        impure.extend(used(&text, "std").into_iter().filter(|name| STD.contains(name)));
        impure.extend(CRATES.iter().flat_map(|name| used(&text, name)));
        // The crate's own generator is seeded from the clock.
        impure.extend(used(&text, "fastrand").into_iter().filter(|name| *name != "Rng"));
        assert_eq!(impure, [""; 0], "{}", path.display());
    }
}

#[test]
fn only_its_own_folder_names_a_server() {
    let kernel_programs = source().join("../../tracer-ebpf");
    let mut directories =
        vec![kernel_programs.join("common/src"), kernel_programs.join("programs/src")];
    // The capture's format has kinds of lock that are named after servers.
    let others = parts().into_iter().filter(|part| part != "programs" && part != "capture");
    directories.extend(others.map(|part| source().join(part)));
    for (path, text) in directories.iter().flat_map(|directory| code(directory)) {
        let text = text.to_lowercase();
        let named = ["postgres", "mariadb", "mysql", "innodb", "redis", "valkey"]
            .into_iter()
            .find(|name| text.contains(name));
        assert_eq!(named, None, "{}", path.display());
    }
}

/// The files of a part, each by its path from `src` and with its code.
fn modules(part: &str) -> Modules {
    let files = code(&source().join(part));
    Modules::parse(files.iter().map(|(path, text)| {
        (path.strip_prefix(source()).unwrap().to_str().unwrap(), text.as_str())
    }))
}

#[test]
fn the_files_of_a_part_import_each_other_in_no_circle() {
    const PARTS: &[&str] = &["analysis", "collect", "profile"];
    for part in PARTS {
        let modules = modules(part);
        assert!(modules.imports().values().flatten().count() > 20, "{part} was not understood");
        assert_eq!(modules.circle(), [""; 0], "each of these imports the next");
    }
}

#[test]
fn a_circle_is_found_however_its_imports_are_spelled() {
    let circle = |top: &str, b: &str| {
        let top = format!("mod a; mod b; pub struct Top; {top}");
        let a = "use super::b::B; pub struct A(B); pub fn make() {}";
        let b = format!("pub struct B; {b}");
        Modules::parse([("p/mod.rs", &*top), ("p/a.rs", a), ("p/b.rs", &b)]).circle()
    };
    for (top, b) in [
        ("", "use super::a::A;"),
        ("", "use crate::p::{a::{self, A as Other}, Top};"),
        ("", "use super::a; fn f() { a::make() }"),
        ("", "fn f() { g('\"'); crate::p::a::make() }"),
        ("pub use a::A;", "use super::A;"),
        ("pub(crate) use self::a::A as Other;", "use crate::p::Other;"),
        ("pub use a::*;", "use super::*; fn f(_: A) {}"),
    ] {
        assert_eq!(circle(top, b), ["p::a", "p::b", "p::a"], "{top} {b}");
    }
    for top in ["use a::A;", "fn f() { a::make() }", "pub use a::A; fn f(_: A) {}"] {
        assert_eq!(circle(top, "use super::Top;"), ["p", "p::a", "p::b", "p"], "{top}");
    }
    for (top, b) in [
        ("pub use a::A;", "use super::Top;"),
        ("use a::A;", "const NAME: &str = \"super::a::A\"; // super::Top"),
        ("pub use a::*;", "use super::*; use other::make; fn f(a: u8) { make(a) }"),
    ] {
        assert_eq!(circle(top, b), [""; 0], "{top} {b}");
    }
}
