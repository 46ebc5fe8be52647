//! Finds the separate file that holds a binary's debug data.

use super::debuginfod::Debuginfod;
use crate::binary::Binary;
use crate::binary::elf::{c_string, u32_at};
use rustix::fs::{Mode, OFlags};
use std::fs::File;
use std::path::{Path, PathBuf};

const SYSTEM_DIR: &str = "/usr/lib/debug";
/// How many entries of a directory that the user named are tried for their build id.
const MAX_LOOSE_FILES: usize = 2000;
const MAX_ROOTS: usize = 8;

pub struct DebugFiles {
    dirs: Vec<PathBuf>,
    /// The build id and path of each file directly in `dirs`.
    loose: Option<Vec<(Vec<u8>, PathBuf)>>,
    servers: Debuginfod,
}

impl DebugFiles {
    pub fn new(dirs: &[PathBuf]) -> DebugFiles {
        DebugFiles::with_servers(dirs, Debuginfod::from_environment())
    }

    pub fn with_servers(dirs: &[PathBuf], servers: Debuginfod) -> DebugFiles {
        DebugFiles { dirs: dirs.to_vec(), loose: None, servers }
    }

    pub fn for_binary(&mut self, binary: &Binary, roots: &[PathBuf]) -> Option<Binary> {
        let link = binary.elf.named_section_bytes(".gnu_debuglink").and_then(|bytes| {
            let name = std::str::from_utf8(c_string(&bytes, 0)?)
                .ok()
                .filter(|name| !name.contains('/'))?;
            Some((name.to_owned(), u32_at(&bytes, (name.len() + 1).next_multiple_of(4))?))
        });
        let name = link.as_ref().map(|(name, _)| name.as_str());
        let paths = self.paths_by_name(binary.path(), name, roots);
        if let Some(build_id) = binary.build_id() {
            return self.find(build_id, paths, roots);
        }
        let (_, checksum) = link?;
        paths.iter().filter_map(|path| open(path)).find(|file| file.elf.crc32() == Some(checksum))
    }

    /// For a file that was traced elsewhere, or is gone.
    pub fn for_module(&mut self, path: &str, build_id: &[u8]) -> Option<Binary> {
        self.find(build_id, self.paths_by_name(path, None, &[]), &[])
    }

    /// The file that `user` names in its `.gnu_debugaltlink`.
    pub fn shared(
        &mut self,
        path: &str,
        build_id: &[u8],
        user: &Binary,
        roots: &[PathBuf],
    ) -> Option<Binary> {
        let mut paths: Vec<_> = with_own(roots).map(|root| under(root, path)).collect();
        let real = std::fs::canonicalize(user.path()).unwrap_or_else(|_| user.path().into());
        paths.extend([real.with_file_name(path), Path::new(user.path()).with_file_name(path)]);
        if let Ok(within) = Path::new(path).strip_prefix(SYSTEM_DIR) {
            paths.extend(self.dirs.iter().map(|dir| dir.join(within)));
            paths.extend(self.dirs.iter().map(|dir| under(dir, path)));
        }
        self.find(build_id, paths, roots)
    }

    /// The directories that are laid out as `/usr/lib/debug` is.
    fn trees(&self, roots: &[PathBuf]) -> Vec<PathBuf> {
        let unpacked = self.dirs.iter().map(PathBuf::as_path).chain(with_own(roots));
        self.dirs.iter().cloned().chain(unpacked.map(|root| under(root, SYSTEM_DIR))).collect()
    }

    fn paths_by_name(&self, path: &str, link: Option<&str>, roots: &[PathBuf]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for tree in self.trees(roots) {
            paths.extend([under(&tree, &format!("{path}.debug")), under(&tree, path)]);
            paths.extend(link.map(|link| under(&tree, path).with_file_name(link)));
        }
        if let Some(link) = link {
            paths.extend(self.dirs.iter().map(|dir| dir.join(link)));
            for beside in with_own(roots).map(|root| under(root, path)) {
                paths.extend([
                    beside.with_file_name(link),
                    beside.with_file_name(".debug").join(link),
                ]);
            }
        }
        paths
    }

    /// Whatever its name, a file counts only if it has the build id.
    fn find(
        &mut self,
        build_id: &[u8],
        by_name: Vec<PathBuf>,
        roots: &[PathBuf],
    ) -> Option<Binary> {
        let (first, rest) = build_id.split_at_checked(1)?;
        let by_id = format!(".build-id/{}/{}.debug", hex(first), hex(rest));
        let by_id = self.trees(roots).into_iter().map(|tree| tree.join(&by_id));
        let loose = self.loose.get_or_insert_with(|| loose_files(&self.dirs));
        let loose = loose.iter().filter(|(id, _)| id == build_id).map(|(_, path)| path.clone());
        let matching = |path: &Path| open(path).filter(|file| file.build_id() == Some(build_id));
        let mut with_symbols = None;
        for file in by_id.chain(by_name).chain(loose).filter_map(|path| matching(&path)) {
            // What `dwz` shares may be strings alone.
            if super::dwarf::is_in(&file) || file.elf.section(".debug_str").is_some() {
                return Some(file);
            }
            with_symbols = with_symbols.or_else(|| file.symbols().is_full.then_some(file));
        }
        with_symbols.or_else(|| self.servers.fetch(&hex(build_id), matching))
    }
}

fn loose_files(dirs: &[PathBuf]) -> Vec<(Vec<u8>, PathBuf)> {
    let entries = dirs.iter().flat_map(std::fs::read_dir).flat_map(|dir| dir.take(MAX_LOOSE_FILES));
    let paths = entries.flatten().map(|entry| entry.path());
    paths.filter_map(|path| Some((open(&path)?.build_id()?.to_vec(), path))).collect()
}

fn with_own(roots: &[PathBuf]) -> impl Iterator<Item = &Path> {
    [Path::new("/")].into_iter().chain(roots.iter().take(MAX_ROOTS).map(PathBuf::as_path))
}

fn under(root: &Path, path: &str) -> PathBuf {
    root.join(path.trim_start_matches('/'))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Opens only a regular file: a FIFO would block, and merely opening a device can act on it.
fn open(path: &Path) -> Option<Binary> {
    let open = |path: &Path, flags| {
        rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).map(File::from).ok()
    };
    let handle = open(path, OFlags::PATH)?;
    handle.metadata().ok()?.is_file().then_some(())?;
    // Nor may another process's lease on the file hold us up.
    let file = open(&crate::sys::path_of(&handle), OFlags::RDONLY | OFlags::NONBLOCK)?;
    Binary::open(file, &path.to_string_lossy()).ok()
}
