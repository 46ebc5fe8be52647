//! Loading and attaching programs in the ways that aya lacks. A link lasts until it is dropped.

use super::bpf::{bpf, empty_request};
use super::new_fd;
use aya_obj::Function;
use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_prog_type};
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// Attaches a typed program to the tracepoint that it was loaded for.
pub fn to_tracepoint(program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut request = empty_request();
    request.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: the request holds no pointers.
    new_fd(unsafe { bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut request) }?)
}

pub struct TaskIterator(OwnedFd);

impl TaskIterator {
    /// Over all tasks, or from Linux 6.1 over those of one process.
    pub fn new(program: BorrowedFd, pid: Option<u32>) -> io::Result<TaskIterator> {
        // A `bpf_iter_link_info`: a thread, and a process.
        let scope = [0, pid.unwrap_or(0)];
        let mut request = empty_request();
        request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        request.link_create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
        request.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info = scope.as_ptr() as u64;
        request.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len =
            size_of_val(&scope) as u32;
        // SAFETY: the scope is as long as the request says.
        new_fd(unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut request) }?).map(TaskIterator)
    }

    /// Runs the program on each task.
    pub fn run(&self) -> io::Result<()> {
        let mut request = empty_request();
        request.iter_create.link_fd = self.0.as_raw_fd() as u32;
        // SAFETY: the request holds no pointers.
        let mut tasks =
            File::from(new_fd(unsafe { bpf(bpf_cmd::BPF_ITER_CREATE, &mut request) }?)?);
        loop {
            match tasks.read(&mut [0; 8]) {
                // The kernel gives up its turn after a million tasks that print nothing.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.map(drop),
            }
        }
    }
}

pub fn load_types(types: &[u8]) -> io::Result<OwnedFd> {
    let mut request = empty_request();
    request.__bindgen_anon_7.btf = types.as_ptr() as u64;
    request.__bindgen_anon_7.btf_size = types.len() as u32;
    // SAFETY: the types are as long as the request says.
    new_fd(unsafe { bpf(bpf_cmd::BPF_BTF_LOAD, &mut request) }?)
}

/// Loads a program for [`to_uprobes`]. Its maps and calls must have been resolved.
pub fn load_for_uprobes(code: &Function, license: &CStr, types: BorrowedFd) -> io::Result<OwnedFd> {
    let functions = code.func_info.func_info_bytes();
    let mut request = empty_request();
    // SAFETY: every member of the union holds only integers.
    let load = unsafe { &mut request.__bindgen_anon_3 };
    load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
    load.expected_attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
    (load.insns, load.insn_cnt) =
        (code.instructions.as_ptr() as u64, code.instructions.len() as u32);
    (load.license, load.prog_btf_fd) = (license.as_ptr() as u64, types.as_raw_fd() as u32);
    (load.func_info, load.func_info_cnt) = (functions.as_ptr() as u64, code.func_info.len() as u32);
    load.func_info_rec_size = code.func_info_rec_size as u32;
    // SAFETY: each buffer is as long as the request says.
    new_fd(unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut request) }?)
}

/// The number by which another process can open a program.
pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // The head of a `bpf_prog_info`: its type, and its id.
    let mut info = [0u32; 2];
    let mut request = empty_request();
    request.info.bpf_fd = program.as_raw_fd() as u32;
    request.info.info = info.as_mut_ptr() as u64;
    request.info.info_len = size_of_val(&info) as u32;
    // SAFETY: the buffer is as long as the request says.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut request) }.map(|_| info[1])
}

/// Sets breakpoints at offsets of a file, in one process or with 0 in all. The program is
/// given `cookie` at each. Needs Linux 6.6.
pub fn to_uprobes(
    (program_id, cookie): (u32, u64),
    path: &CStr,
    offsets: &[u64],
    pid: u32,
) -> io::Result<OwnedFd> {
    let mut request = empty_request();
    request.__bindgen_anon_6.__bindgen_anon_1.prog_id = program_id;
    // SAFETY: the request holds no pointers.
    let program = new_fd(unsafe { bpf(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut request) }?)?;
    let mut request = empty_request();
    request.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    request.link_create.attach_type = bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u32;
    // SAFETY: every member of the union holds only integers.
    let sites = unsafe { &mut request.link_create.__bindgen_anon_3.uprobe_multi };
    (sites.path, sites.pid) = (path.as_ptr() as u64, pid);
    (sites.offsets, sites.cnt) = (offsets.as_ptr() as u64, offsets.len() as u32);
    let cookies = vec![cookie; offsets.len()];
    sites.cookies = cookies.as_ptr() as u64;
    // SAFETY: the path ends in a 0, and the offsets and cookies are as many as the request says.
    new_fd(unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut request) }?)
}
