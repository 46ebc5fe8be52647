//! The map operations that aya lacks, or offers only to one thread.

use super::check;
use bytemuck::Pod;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const CREATE: u32 = 0;
const LOOKUP: u32 = 1;
const UPDATE: u32 = 2;
const DELETE: u32 = 3;
const LOOKUP_BATCH: u32 = 24;
const LOOKUP_AND_DELETE_BATCH: u32 = 25;
const BATCH_ENTRIES: usize = 256;

#[repr(C)]
struct ElementRequest {
    map: u64,
    key: usize,
    value: usize,
    flags: u64,
}

#[repr(C)]
struct BatchRequest {
    from: usize,
    next: usize,
    keys: usize,
    values: usize,
    count: u32,
    map: u32,
    flags: [u64; 2],
}

/// # Safety
/// The request must suit the command, and its pointers the map.
unsafe fn bpf<T>(command: u32, request: &mut T) -> io::Result<i64> {
    // SAFETY: the caller vouches for it.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, request as *mut T, size_of::<T>()) })
}

/// An array of one value, which can be mapped into memory.
pub fn create_shared_value(bytes: usize) -> io::Result<OwnedFd> {
    const ARRAY: u32 = 2;
    const MMAPABLE: u32 = 1 << 10;
    // The type, the sizes of key and value, the number of entries, and the flags.
    let mut request = [ARRAY, 4, bytes as u32, 1, MMAPABLE];
    // SAFETY: the request holds no pointers, and its result is a descriptor that nobody owns.
    unsafe { Ok(OwnedFd::from_raw_fd(bpf(CREATE, &mut request)? as i32)) }
}

pub struct HashMap<K, V> {
    fd: OwnedFd,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> HashMap<K, V> {
    pub fn new(map: &aya::maps::MapData) -> anyhow::Result<Self> {
        let info = map.info()?;
        let sizes = (info.key_size() as usize, info.value_size() as usize);
        anyhow::ensure!(
            sizes == (size_of::<K>(), size_of::<V>()),
            "the kernel programs are out of date: run `cargo xtask build-ebpf`"
        );
        let fd = std::os::fd::AsFd::as_fd(map.fd()).try_clone_to_owned()?;
        Ok(HashMap { fd, types: PhantomData })
    }

    fn element(&self, command: u32, key: &K, value: Option<&mut V>) -> io::Result<i64> {
        let mut request = ElementRequest {
            map: self.fd.as_raw_fd() as u64,
            key: key as *const K as usize,
            value: value.map_or(0, |value| value as *mut V as usize),
            flags: 0,
        };
        // SAFETY: `new` checked the sizes of keys and values.
        unsafe { bpf(command, &mut request) }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::zeroed();
        self.element(LOOKUP, key, Some(&mut value)).ok().map(|_| value)
    }

    pub fn insert(&self, key: &K, mut value: V) -> io::Result<()> {
        self.element(UPDATE, key, Some(&mut value)).map(drop)
    }

    pub fn remove(&self, key: &K) {
        // An absent key is the only error, and as good as a removal.
        let _ = self.element(DELETE, key, None);
    }

    pub fn for_each(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.batches(LOOKUP_BATCH, visit)
    }

    pub fn drain(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.batches(LOOKUP_AND_DELETE_BATCH, visit)
    }

    fn batches(&self, command: u32, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let mut keys = vec![K::zeroed(); BATCH_ENTRIES];
        let mut values = vec![V::zeroed(); BATCH_ENTRIES];
        let (mut position, mut started) = (0u64, false);
        loop {
            let next = &raw mut position as usize;
            let mut request = BatchRequest {
                from: if started { next } else { 0 },
                next,
                keys: keys.as_mut_ptr() as usize,
                values: values.as_mut_ptr() as usize,
                count: BATCH_ENTRIES as u32,
                map: self.fd.as_raw_fd() as u32,
                flags: [0; 2],
            };
            // SAFETY: both buffers have room for `count` entries of the map's sizes.
            let done = match unsafe { bpf(command, &mut request) } {
                Ok(_) => false,
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                Err(error) => return Err(error),
            };
            keys.iter().zip(&values).take(request.count as usize).for_each(|(k, v)| visit(k, v));
            if done {
                return Ok(());
            }
            started = true;
        }
    }
}
