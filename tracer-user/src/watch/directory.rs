//! Where a watch saves its captures, within a bound.

use super::manifest::{self, Manifest};
use crate::capture::{self, Capture, Output};
use crate::{render, sys};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// The most that a file adds to the manifest, with a share of its header.
const LISTING_BYTES: u64 = 128;

pub struct Directory {
    path: PathBuf,
    most_bytes: u64,
    manifest: Manifest,
}

pub struct Saved {
    /// The capture's.
    pub path: PathBuf,
    /// What else went wrong.
    pub rest: Result<()>,
}

/// A file that is complete, under a name that is nobody else's. It is deleted unless it gets another.
struct Draft(PathBuf);

impl Draft {
    fn path_in(directory: &Path) -> PathBuf {
        directory.join(format!(".stalltrace-{:016x}.new", fastrand::u64(..)))
    }

    fn write(
        directory: &Path,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Draft> {
        let path = Draft::path_in(directory);
        let written = Output::create(&path).and_then(|output| output.replace(content));
        written.map_err(|error| for_dir(error, &path, directory)).map(|()| Draft(path))
    }

    /// False if the name is taken.
    fn name(&self, path: &Path) -> Result<bool> {
        let renamed = match renameat_with(CWD, &self.0, CWD, path, RenameFlags::NOREPLACE) {
            // NFS lacks that flag. A link replaces nothing either.
            Err(Errno::INVAL) => fs::hard_link(&self.0, path),
            renamed => renamed.map_err(io::Error::from),
        };
        match renamed {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            renamed => renamed.map(|()| true).with_context(|| cannot_write(path)),
        }
    }

    fn replace(&self, path: &Path) -> Result<()> {
        fs::rename(&self.0, path).with_context(|| cannot_write(path))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // It is gone if it was renamed.
        let _ = fs::remove_file(&self.0);
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The user has named the directory, and knows nothing of the draft.
fn for_dir(error: anyhow::Error, draft: &Path, directory: &Path) -> anyhow::Error {
    let place = format!("in {}", directory.display());
    let text = error.to_string().replace(&draft.display().to_string(), &place);
    anyhow!(text.replace("with -o", "with --dir"))
}

fn stem_of(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(stem, _)| stem)
}

impl Directory {
    pub fn open(path: &Path, most_bytes: u64) -> Result<Directory> {
        let directory = Directory { path: path.into(), most_bytes, manifest: Manifest::default() };
        directory.make()?;
        let draft = Draft::path_in(path);
        Output::create(&draft).map_err(|error| for_dir(error, &draft, path))?;
        Ok(directory)
    }

    fn make(&self) -> Result<()> {
        if !self.path.is_dir() {
            fs::create_dir_all(&self.path).with_context(|| {
                let path = self.path.display();
                format!("cannot make the directory {path}. Give another with --dir")
            })?;
            if let Some((uid, gid)) = sys::process::sudo_caller() {
                // Some filesystems refuse, and the files matter more than their owner.
                let _ = std::os::unix::fs::lchown(&self.path, Some(uid), Some(gid));
            }
        }
        Ok(())
    }

    /// `stamp` is a date and a time.
    pub fn save(&mut self, capture: &Capture, stamp: &str) -> Result<Saved> {
        self.make()?;
        let draft = Draft::write(&self.path, |out| capture::write(capture, out))?;
        let mut stem = format!("watch-{stamp}");
        for number in 2u64.. {
            let has_report = self.path.join(format!("{stem}.html")).symlink_metadata().is_ok();
            if !has_report && draft.name(&self.path.join(format!("{stem}.stall")))? {
                break;
            }
            stem = format!("watch-{stamp}-{number}");
        }
        let name = format!("{stem}.stall");
        self.manifest.add(&self.path, &name);
        Ok(Saved { path: self.path.join(name), rest: self.complete(&stem, capture) })
    }

    /// Puts a fuller capture in the place of one that was saved, if that is still as we left it.
    pub fn renew(&mut self, path: &Path, capture: &Capture) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let draft = Draft::write(&self.path, |out| capture::write(capture, out))?;
        self.put(&draft, &name)?;
        self.complete(stem_of(&name), capture)
    }

    fn put(&mut self, draft: &Draft, name: &str) -> Result<()> {
        let path = self.path.join(name);
        if self.manifest.has(&self.path, name) {
            draft.replace(&path)?;
        } else {
            ensure!(draft.name(&path)?, "{} is not as we wrote it, so it stays", path.display());
        }
        self.manifest.add(&self.path, name);
        Ok(())
    }

    /// Gives a capture its report, makes room, and lists what is left.
    fn complete(&mut self, stem: &str, capture: &Capture) -> Result<()> {
        let report = Draft::write(&self.path, |out| render::html::write(capture, out))
            .and_then(|draft| self.put(&draft, &format!("{stem}.html")));
        let may_list = self.manifest.refresh(&self.path);
        let pruned = self
            .prune(stem)
            .with_context(|| format!("cannot delete old captures in {}", self.path.display()));
        let list = self.path.join(manifest::NAME);
        ensure!(
            may_list,
            "{} is not our list of files, so the next watch will not delete this one's. Move it away",
            list.display()
        );
        let listed = Draft::write(&self.path, |out| self.manifest.write(out))
            .and_then(|draft| draft.replace(&list));
        report.and(pruned).and(listed)
    }

    /// Deletes our oldest captures with their reports, and at last the newest's report, until the rest fit.
    fn prune(&mut self, newest: &str) -> io::Result<()> {
        let files = &mut self.manifest.0;
        let bytes = |stamp: &manifest::Stamp| stamp.size_bytes + LISTING_BYTES;
        let mut total_bytes: u64 = files.values().map(bytes).sum();
        let mut names: Vec<_> = files.keys().cloned().collect();
        names.retain(|name| *name != format!("{newest}.stall"));
        names.sort_by_key(|name| (stem_of(name) == newest, files[name].modified_ns));
        for stem in names.iter().map(|name| stem_of(name)) {
            if total_bytes <= self.most_bytes {
                break;
            }
            for name in names.iter().filter(|name| stem_of(name) == stem) {
                let Some(stamp) = files.get(name).copied() else { continue };
                fs::remove_file(self.path.join(name))?;
                files.remove(name);
                total_bytes -= bytes(&stamp);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::builder::troubled;

    const STAMP: &str = "20261230-140211";

    fn save(directory: &mut Directory, stamp: &str) -> PathBuf {
        let Saved { path, rest } = directory.save(&troubled(), stamp).unwrap();
        rest.map(|()| path).unwrap()
    }

    fn names_in(path: &Path) -> Vec<String> {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_file_that_no_watch_wrote_is_neither_replaced_nor_deleted() {
        let dir = tempfile::tempdir().unwrap();
        let old = save(&mut Directory::open(dir.path(), u64::MAX).unwrap(), "20200101-000000");
        fs::copy(&old, dir.path().join("watch-20190101-000000.stall")).unwrap();
        let strangers = [
            "watch-20200101-000000.html",
            "watch-20261230-140211.stall",
            "watch-20261230-140211-2.html",
        ];
        strangers.iter().for_each(|name| fs::write(dir.path().join(name), "mine").unwrap());

        // A later watch, with no room at all.
        save(&mut Directory::open(dir.path(), 1).unwrap(), STAMP);
        let mut left =
            [manifest::NAME, "watch-20190101-000000.stall", "watch-20261230-140211-3.stall"]
                .to_vec();
        left.extend(strangers);
        left.sort_unstable();
        assert_eq!(names_in(dir.path()), left);
        assert!(strangers.iter().all(|name| fs::read(dir.path().join(name)).unwrap() == b"mine"));
    }

    #[test]
    fn a_capture_is_renewed_only_while_it_is_ours() {
        let dir = tempfile::tempdir().unwrap();
        let mut directory = Directory::open(dir.path(), u64::MAX).unwrap();
        let path = save(&mut directory, STAMP);
        directory.renew(&path, &Capture { cpus: 7, ..troubled() }).unwrap();
        assert_eq!(capture::read(&path).unwrap().cpus, 7);
        for own in [path.with_extension("html"), path.clone()] {
            fs::write(&own, "mine").unwrap();
            directory.renew(&path, &troubled()).unwrap_err();
            assert_eq!(fs::read(&own).unwrap(), b"mine");
        }
        assert_eq!(names_in(dir.path()).len(), 3);
    }

    #[test]
    fn a_stranger_with_the_name_of_the_manifest_stays() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(manifest::NAME), "mine").unwrap();
        let saved = Directory::open(dir.path(), 1).unwrap().save(&troubled(), STAMP).unwrap();
        assert!(saved.path.exists() && saved.rest.is_err());
        assert_eq!(fs::read(dir.path().join(manifest::NAME)).unwrap(), b"mine");
    }

    #[test]
    fn a_directory_that_was_removed_is_made_again() {
        let dir = tempfile::tempdir().unwrap();
        let mut directory = Directory::open(&dir.path().join("a/b"), u64::MAX).unwrap();
        fs::remove_dir_all(dir.path().join("a")).unwrap();
        assert!(save(&mut directory, STAMP).with_extension("html").exists());
    }
}
