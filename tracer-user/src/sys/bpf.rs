//! The operations on maps. `link.rs` has those on programs.

use super::{check, new_fd};
use aya_obj::generated::{BPF_F_RDONLY_PROG, bpf_attr, bpf_cmd, bpf_map_type};
use bytemuck::Pod;
use std::ffi::c_char;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

const BATCH_ENTRIES: usize = 256;

/// The kernel refuses a request unless all that its command does not use is zero.
pub(super) fn empty_request() -> bpf_attr {
    // SAFETY: every member of the union holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// The request must suit the command, and its pointers the map.
pub(super) unsafe fn bpf(command: bpf_cmd, request: &mut bpf_attr) -> io::Result<i64> {
    let (command, request) = (command as u32, std::ptr::from_mut(request));
    // SAFETY: the caller vouches for it.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, request, size_of::<bpf_attr>()) })
}

pub struct MapDefinition<'a> {
    pub name: &'a str,
    pub kind: u32,
    pub key_bytes: u32,
    pub value_bytes: u32,
    pub entries: u32,
    pub flags: u32,
}

/// As much of a name as the kernel keeps for a map or a program.
pub(super) fn object_name(name: &str) -> [c_char; 16] {
    let mut bytes = name.bytes().take(15);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

pub fn create_map(map: &MapDefinition) -> io::Result<OwnedFd> {
    let mut request = empty_request();
    // SAFETY: every member of the union holds only integers.
    let new = unsafe { &mut request.__bindgen_anon_1 };
    (new.map_name, new.map_type, new.map_flags) = (object_name(map.name), map.kind, map.flags);
    (new.key_size, new.value_size, new.max_entries) = (map.key_bytes, map.value_bytes, map.entries);
    // SAFETY: the request holds no pointers.
    new_fd(unsafe { bpf(bpf_cmd::BPF_MAP_CREATE, &mut request) }?)
}

/// An array of one value that nobody can change, so that the verifier takes it for constants.
pub fn create_constants(name: &str, value: &[u8]) -> io::Result<OwnedFd> {
    let (kind, flags) = (bpf_map_type::BPF_MAP_TYPE_ARRAY as u32, BPF_F_RDONLY_PROG);
    let value_bytes = value.len() as u32;
    let map =
        create_map(&MapDefinition { name, kind, key_bytes: 4, value_bytes, entries: 1, flags })?;
    let (mut request, key) = (empty_request(), 0u32);
    request.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    let mut freeze = request;
    request.__bindgen_anon_2.key = &raw const key as u64;
    request.__bindgen_anon_2.__bindgen_anon_1.value = value.as_ptr() as u64;
    // SAFETY: the key and the value have the sizes that the map was just made with.
    unsafe {
        bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut request)?;
        bpf(bpf_cmd::BPF_MAP_FREEZE, &mut freeze)?;
    }
    Ok(map)
}

/// Runs a raw tracepoint's program here and now, and gives its result.
pub fn run(program: BorrowedFd, arguments: &[u64]) -> io::Result<u32> {
    let mut request = empty_request();
    request.test.prog_fd = program.as_raw_fd() as u32;
    request.test.ctx_in = arguments.as_ptr() as u64;
    request.test.ctx_size_in = size_of_val(arguments) as u32;
    // SAFETY: the one pointer is to as many bytes as the request says, and `test` is the member in use.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut request).map(|_| request.test.retval) }
}

pub struct HashMap<K, V> {
    fd: OwnedFd,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> HashMap<K, V> {
    pub fn new(map: BorrowedFd) -> anyhow::Result<Self> {
        let info = aya::maps::MapData::from_fd(map.try_clone_to_owned()?)?.info()?;
        let sizes = (info.key_size() as usize, info.value_size() as usize);
        anyhow::ensure!(
            sizes == (size_of::<K>(), size_of::<V>()),
            "the kernel programs are out of date: run `cargo xtask build-ebpf`"
        );
        Ok(HashMap { fd: map.try_clone_to_owned()?, types: PhantomData })
    }

    fn element(&self, command: bpf_cmd, key: &K, value: Option<&mut V>) -> io::Result<i64> {
        let mut request = empty_request();
        request.__bindgen_anon_2.map_fd = self.fd.as_raw_fd() as u32;
        request.__bindgen_anon_2.key = key as *const K as u64;
        request.__bindgen_anon_2.__bindgen_anon_1.value =
            value.map_or(0, |value| value as *mut V as u64);
        // SAFETY: `new` checked the sizes of keys and values.
        unsafe { bpf(command, &mut request) }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut value = V::zeroed();
        self.element(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, Some(&mut value)).ok().map(|_| value)
    }

    pub fn insert(&self, key: &K, mut value: V) -> io::Result<()> {
        self.element(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, Some(&mut value)).map(drop)
    }

    pub fn remove(&self, key: &K) {
        // An absent key is the only error, and as good as a removal.
        let _ = self.element(bpf_cmd::BPF_MAP_DELETE_ELEM, key, None);
    }

    pub fn for_each(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.batches(bpf_cmd::BPF_MAP_LOOKUP_BATCH, visit)
    }

    pub fn drain(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.batches(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_BATCH, visit)
    }

    fn batches(&self, command: bpf_cmd, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let mut keys = vec![K::zeroed(); BATCH_ENTRIES];
        let mut values = vec![V::zeroed(); BATCH_ENTRIES];
        let (mut position, mut started) = (0u64, false);
        loop {
            let next = &raw mut position as u64;
            let mut request = empty_request();
            request.batch.in_batch = if started { next } else { 0 };
            request.batch.out_batch = next;
            request.batch.keys = keys.as_mut_ptr() as u64;
            request.batch.values = values.as_mut_ptr() as u64;
            request.batch.count = BATCH_ENTRIES as u32;
            request.batch.map_fd = self.fd.as_raw_fd() as u32;
            // SAFETY: both buffers have room for `count` entries of the map's sizes.
            let done = match unsafe { bpf(command, &mut request) } {
                Ok(_) => false,
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                Err(error) => return Err(error),
            };
            // SAFETY: `batch` is the member that was written, here and by the kernel.
            let count = unsafe { request.batch.count };
            keys.iter().zip(&values).take(count as usize).for_each(|(k, v)| visit(k, v));
            if done {
                return Ok(());
            }
            started = true;
        }
    }
}
