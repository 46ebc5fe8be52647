//! Walks a path one name at a time, following only the symbolic links of trusted users.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, Stat, fstat, fstatfs, openat};
use rustix::io::Errno;

const MAX_LINKS: u32 = 40;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

#[derive(Debug)]
pub enum Destination {
    /// A name to rename over.
    File { directory: OwnedFd, name: OsString },
    /// A character device, a pipe or an inherited descriptor: written to, never replaced.
    Stream(File),
}

pub fn destination(path: &Path, trusted_uids: &[u32]) -> io::Result<Destination> {
    let start = openat(CWD, ".", HANDLE, Mode::empty())?;
    Walk { trusted_uids, links: 0 }.file(start, path)
}

struct Walk<'a> {
    trusted_uids: &'a [u32],
    links: u32,
}

impl Walk<'_> {
    fn file(&mut self, start: OwnedFd, path: &Path) -> io::Result<Destination> {
        let bytes = path.as_os_str().as_bytes();
        let names_a_file = !bytes.ends_with(b"/") && !bytes.ends_with(b"/.");
        let (Some(parent), Some(name), true) = (path.parent(), path.file_name(), names_a_file)
        else {
            return Err(Errno::ISDIR.into());
        };
        let directory = self.directory(start, parent)?;
        let entry = match openat(&directory, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(Destination::File { directory, name: name.into() }),
            entry => entry?,
        };
        let stat = fstat(&entry)?;
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR.into()),
            FileType::CharacterDevice => return stream(&directory, name, OFlags::NOFOLLOW),
            FileType::Fifo => {
                self.trust(&stat, name, "pipe")?;
                return stream(&directory, name, OFlags::NOFOLLOW);
            }
            FileType::Symlink if in_proc(&directory)? => {
                return stream(&directory, name, OFlags::empty());
            }
            // A link may lead to a device, as /dev/stderr does. Any other link is itself
            // replaced, so the file that it points to is never touched.
            FileType::Symlink => {
                let target = self.link(&entry, &stat, name)?;
                if let Ok(Destination::Stream(file)) = self.file(directory.try_clone()?, &target) {
                    return Ok(Destination::Stream(file));
                }
            }
            _ => return Err(io::Error::other("it is a block device or a socket")),
        }
        Ok(Destination::File { directory, name: name.into() })
    }

    fn directory(&mut self, mut at: OwnedFd, path: &Path) -> io::Result<OwnedFd> {
        for name in path {
            let entry = openat(&at, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?;
            let stat = fstat(&entry)?;
            at = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => entry,
                // Nobody plants these, and only the kernel knows where /proc/PID/root leads.
                FileType::Symlink if in_proc(&at)? => openat(&at, name, HANDLE, Mode::empty())?,
                FileType::Symlink => {
                    let target = self.link(&entry, &stat, name)?;
                    self.directory(at, &target)?
                }
                _ => return Err(Errno::NOTDIR.into()),
            };
        }
        Ok(at)
    }

    /// Reads the very link whose owner was checked, whatever has its name by now.
    fn link(&mut self, link: &OwnedFd, stat: &Stat, name: &OsStr) -> io::Result<PathBuf> {
        self.trust(stat, name, "symbolic link")?;
        self.links += 1;
        if self.links > MAX_LINKS {
            return Err(Errno::LOOP.into());
        }
        Ok(OsString::from_vec(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes()).into())
    }

    fn trust(&self, stat: &Stat, name: &OsStr, what: &str) -> io::Result<()> {
        if self.trusted_uids.contains(&stat.st_uid) {
            return Ok(());
        }
        let (name, uid) = (name.display(), stat.st_uid);
        Err(io::Error::other(format!("{name} is a {what} that another user (uid {uid}) made")))
    }
}

fn in_proc(directory: &OwnedFd) -> io::Result<bool> {
    Ok(fstatfs(directory)?.f_type == PROC_SUPER_MAGIC)
}

fn stream(directory: &OwnedFd, name: &OsStr, flags: OFlags) -> io::Result<Destination> {
    let flags = flags | OFlags::WRONLY | OFlags::APPEND | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(Destination::Stream(openat(directory, name, flags, Mode::empty())?.into()))
}
