//! Memory that is shared with the kernel.

use bytemuck::Pod;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

pub struct SharedMemory {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: no reference into the memory is handed out, except to atomics.
unsafe impl Send for SharedMemory {}
// SAFETY: as above. The kernel changes the memory at any time, so threads add no new hazard.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub fn map(fd: BorrowedFd, bytes: usize) -> io::Result<SharedMemory> {
        SharedMemory::map_from(fd, 0, bytes)
    }

    /// Maps only the pages that this writes to, and only meanwhile.
    pub fn write_once<T: Pod>(fd: BorrowedFd, offset: usize, values: &[T]) -> io::Result<()> {
        let within = offset % super::page_bytes();
        let pages = SharedMemory::map_from(fd, offset - within, within + size_of_val(values))?;
        pages.write(within, values);
        Ok(())
    }

    fn map_from(fd: BorrowedFd, offset: usize, bytes: usize) -> io::Result<SharedMemory> {
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks a free range.
        let start = unsafe { mmap(anywhere, bytes, access, MapFlags::SHARED, fd, offset as u64) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(SharedMemory { start, bytes })
    }

    fn range(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "outside shared memory");
        self.start.as_ptr().wrapping_add(offset)
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8), "a misaligned word");
        // SAFETY: it is in range and aligned, and mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.range(offset, 8).cast()) }
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: it is aligned to a page, and mapped for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes / 8) }
    }

    pub fn read_into<T: Pod>(&self, offset: usize, into: &mut [T]) {
        let into: &mut [u8] = bytemuck::cast_slice_mut(into);
        // SAFETY: it is in range, and any bytes are a valid `T`.
        unsafe { self.range(offset, into.len()).copy_to(into.as_mut_ptr(), into.len()) };
    }

    pub fn read<T: Pod>(&self, offset: usize) -> T {
        let mut value = [T::zeroed()];
        self.read_into(offset, &mut value);
        value[0]
    }

    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        // SAFETY: it is in range, and `values` cannot lie inside it.
        unsafe { self.range(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing borrows from it now.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}
