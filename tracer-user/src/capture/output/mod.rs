//! Writing files as root, in directories that others may write to. Only a file that we wrote is
//! ever replaced.

mod ours;
mod resolve;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use resolve::Destination;

const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// The error for a path at which somebody else's file lies.
#[derive(Debug)]
pub struct NotOurs(PathBuf);

impl std::fmt::Display for NotOurs {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "cannot write {}: it exists, and is not a capture or a report of stalltrace's. Move it \
             away, or choose another path with -o",
            self.0.display()
        )
    }
}

impl std::error::Error for NotOurs {}

/// A place to write to. Its directory is held open, so later changes to the path do not move it.
#[derive(Debug)]
pub struct Output {
    path: PathBuf,
    destination: Destination,
    /// The uid and gid of whoever called sudo.
    owner: Option<(u32, u32)>,
}

impl Output {
    /// Proves that `path` can be written, and leaves it as it is. `-` is standard output.
    pub fn create(path: &Path) -> anyhow::Result<Output> {
        let euid = crate::sys::process::effective_uid();
        let caller = crate::sys::process::sudo_caller();
        Self::create_for(path, euid, caller).map_err(|error| explain(path, &error))
    }

    fn create_for(path: &Path, euid: u32, owner: Option<(u32, u32)>) -> io::Result<Output> {
        let destination = if path == Path::new("-") || path == Path::new("/dev/stdout") {
            Destination::Stream(io::stdout().as_fd().try_clone_to_owned()?.into())
        } else {
            resolve::destination(path, &[0, euid, owner.map_or(euid, |(uid, _)| uid)])?
        };
        if let Destination::File { directory, name } = &destination {
            check_ours(directory, name)?;
            // An empty file would fit on a full disk.
            Temporary::create(directory)?.file.write_all(b"\0")?;
        }
        Ok(Output { path: path.into(), destination, owner })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// True for a device or a pipe. What went there cannot be replaced, so it suits no checkpoint.
    pub fn is_stream(&self) -> bool {
        matches!(self.destination, Destination::Stream(_))
    }

    /// Puts what `write` writes in the file's place. On any failure the previous version stays.
    pub fn replace(
        &self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let result = match &self.destination {
            Destination::Stream(stream) => buffered(stream, write),
            Destination::File { directory, name } => {
                Temporary::create(directory).and_then(|temporary| {
                    buffered(&temporary.file, write)?;
                    temporary.file.sync_data()?;
                    if let Some((uid, gid)) = self.owner {
                        // FAT and squashed NFS refuse, and the data matters more than its owner.
                        let _ = std::os::unix::fs::fchown(&temporary.file, Some(uid), Some(gid));
                    }
                    temporary.rename_to(name)
                })
            }
        };
        match result {
            Err(error) if self.is_stream() && error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => result.map_err(|error| explain(&self.path, &error)),
        }
    }
}

/// Fails with `EEXIST` if the name leads to a file that we did not write. A link is judged by what
/// it leads to.
fn check_ours(directory: &OwnedFd, name: &OsStr) -> io::Result<()> {
    // To open a device or a pipe can have effects, so the type comes first.
    let is_regular = match rustix::fs::statat(directory, name, AtFlags::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        about => FileType::from_raw_mode(about?.st_mode) == FileType::RegularFile,
    };
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = || rustix::fs::openat(directory, name, flags, Mode::empty());
    if is_regular && ours::is_ours(open()?.into())? { Ok(()) } else { Err(Errno::EXIST.into()) }
}

fn buffered(file: &File, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(128 << 10, file);
    write(&mut out)?;
    out.flush()
}

/// A new file, whose name goes away with it unless it was renamed.
struct Temporary<'a> {
    directory: &'a OwnedFd,
    name: OsString,
    file: File,
}

impl<'a> Temporary<'a> {
    fn create(directory: &'a OwnedFd) -> io::Result<Self> {
        let name = OsString::from(format!(".stalltrace-{:016x}.tmp", fastrand::u64(..)));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = rustix::fs::openat(directory, &name, flags, PRIVATE)?.into();
        Ok(Self { directory, name, file })
    }

    /// A file may have appeared under that name since the first check, hours ago.
    fn rename_to(&self, name: &OsStr) -> io::Result<()> {
        let (directory, flags) = (self.directory, RenameFlags::NOREPLACE);
        // This fails too on a filesystem that lacks the flag, as NFS does.
        if rustix::fs::renameat_with(directory, &self.name, directory, name, flags).is_err() {
            check_ours(directory, name)?;
            rustix::fs::renameat(directory, &self.name, directory, name)?;
        }
        Ok(())
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.directory, &self.name, AtFlags::empty());
    }
}

fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    use io::ErrorKind::*;
    let other = error.to_string();
    let cause = match error.kind() {
        AlreadyExists => return NotOurs(path.into()).into(),
        NotFound => "its directory does not exist, or takes no files. Create it, or choose",
        IsADirectory => "it is a directory. Add a file name, or choose",
        StorageFull | QuotaExceeded => "no space is left on the disk. Free some, or choose",
        _ => &format!("{}. Choose", other.split(" (os error").next().unwrap_or(&other)),
    };
    anyhow!("cannot write {}: {cause} another path with -o", path.display())
}
