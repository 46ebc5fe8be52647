//! The package that would name the frames of a stripped file.

use super::debug_files::hex;
use crate::binary::Binary;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

const PACKAGE_NOTE: u32 = 0xcafe_1a7e;
const DPKG_LISTS: &str = "/var/lib/dpkg/info";

/// `None` if the file has its symbols, if they are installed, or if no package is known.
pub fn debug_package(binary: &Binary) -> Option<String> {
    if binary.symbols().is_full || binary.elf.is_go() || is_installed(binary) {
        return None;
    }
    let debian = from_dpkg(binary).map(|package| match package.as_str() {
        "libc6" => "libc6-dbg".into(),
        _ => format!("{package}-dbgsym"),
    });
    debian.or_else(|| from_note(binary))
}

fn is_installed(binary: &Binary) -> bool {
    binary.build_id().map(hex).is_some_and(|id| {
        Path::new(&format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..])).exists()
    })
}

fn from_note(binary: &Binary) -> Option<String> {
    let note = binary.elf.note("FDO", PACKAGE_NOTE)?;
    let fields: serde_json::Value =
        serde_json::from_slice(note.contents.split(|byte| *byte == 0).next()?).ok()?;
    // A Debian note names the source package, which does not tell the debug package's name.
    let name = fields["name"].as_str().filter(|_| fields["type"] == "rpm")?;
    // The user is told to install this, and may paste it into a shell.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
    (name.len() <= 100 && name.chars().all(is_plain)).then(|| format!("{name}-debuginfo"))
}

fn from_dpkg(binary: &Binary) -> Option<String> {
    static OWNERS: LazyLock<Mutex<Owners>> = LazyLock::new(|| Owners::new().into());
    // The host's lists say nothing about a container's file of the same name.
    let (ours, theirs) = (std::fs::metadata(binary.path()).ok()?, binary.file().metadata().ok()?);
    (ours.ino() == theirs.ino() && ours.len() == theirs.len()).then_some(())?;
    OWNERS.lock().ok()?.of(without_usr(binary.path()))
}

/// `/lib` is a link to `/usr/lib`, and the lists have either.
fn without_usr(path: &str) -> &str {
    path.strip_prefix("/usr").unwrap_or(path)
}

/// dpkg's lists, of which a host has thousands.
struct Owners {
    /// The names of the files of those that have not been read.
    unread: Vec<String>,
    /// From each path that may be a program or a library to its package.
    packages: rustc_hash::FxHashMap<String, String>,
}

impl Owners {
    fn new() -> Owners {
        let entries = std::fs::read_dir(DPKG_LISTS).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let unread = names.filter(|name| name.ends_with(".list")).collect();
        Owners { unread, packages: Default::default() }
    }

    /// A package is mostly named like its files, so the likest are read first.
    fn of(&mut self, path: &str) -> Option<String> {
        let file = path.rsplit('/').next()?.replace(".so.", "");
        let likeness =
            |list: &String| list.bytes().zip(file.bytes()).take_while(|(a, b)| a == b).count();
        self.unread.sort_by_cached_key(likeness);
        while !self.packages.contains_key(path) {
            let name = self.unread.pop()?;
            let package = name.trim_end_matches(".list").split(':').next()?;
            let list =
                std::fs::read_to_string(Path::new(DPKG_LISTS).join(&name)).unwrap_or_default();
            let paths = list.lines().map(without_usr).filter(|path| !path.starts_with("/share/"));
            for path in paths.filter(|path| {
                path.contains("bin/") || path.contains(".so") || path.contains("/libexec/")
            }) {
                self.packages.insert(path.into(), package.into());
            }
        }
        self.packages.get(path).cloned()
    }
}
