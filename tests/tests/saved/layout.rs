//! The rules of `docs/architecture.md`, checked on the source.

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
