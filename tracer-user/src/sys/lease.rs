//! A lease on a file: whoever opens it for writing waits until the lease is dropped.

use super::{check, path_of};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

const F_SETSIG: i32 = 10;

pub struct Lease(File);

impl Lease {
    /// Fails if the file is open for writing, or its filesystem has no leases.
    pub fn on(file: &File) -> io::Result<Lease> {
        let lease = Lease(File::open(path_of(file))?);
        // The usual signal would kill us, and this one is ignored.
        lease.control(F_SETSIG, libc::SIGURG)?;
        lease.control(libc::F_SETLEASE, libc::F_RDLCK)?;
        Ok(lease)
    }

    pub fn has_waiting_writer(&self) -> bool {
        self.control(libc::F_GETLEASE, 0).is_ok_and(|kind| kind != i64::from(libc::F_RDLCK))
    }

    fn control(&self, command: i32, argument: i32) -> io::Result<i64> {
        // SAFETY: these commands take no pointer.
        check(unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) })
    }
}
