//! Loading and attaching programs. A link lasts until it is dropped.

use super::bpf::{bpf, empty_request, object_name};
use super::new_fd;
use aya_obj::Function;
use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_prog_type};
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// A typed program takes no name, and goes to the tracepoint that it was loaded for.
pub fn to_tracepoint(program: BorrowedFd, name: Option<&CStr>) -> io::Result<OwnedFd> {
    let mut request = empty_request();
    request.raw_tracepoint.name = name.map_or(0, |name| name.as_ptr() as u64);
    request.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: the name ends in a 0.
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

/// What a program will be attached to, which the verifier must know.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Attachment {
    RawTracepoint,
    PerfEvent,
    /// By a perf event.
    Uprobe,
    /// By [`to_uprobes`].
    UprobeLink,
    /// These have the id of their type in the kernel's BTF.
    TypedTracepoint(u32),
    Iterator(u32),
}

/// Loads a program whose maps and calls have been resolved. The verifier writes into `log`, if that has room.
pub fn load(
    (name, code): (&str, &Function),
    attachment: Attachment,
    (license, types): (&CStr, BorrowedFd),
    log: &mut [u8],
) -> io::Result<OwnedFd> {
    use bpf_attach_type::{BPF_TRACE_ITER, BPF_TRACE_RAW_TP, BPF_TRACE_UPROBE_MULTI};
    use bpf_prog_type::*;
    const PATHS_AND_STATISTICS: u32 = 1 | 4;
    let (kind, attach_type, type_id) = match attachment {
        Attachment::RawTracepoint => (BPF_PROG_TYPE_RAW_TRACEPOINT, 0, 0),
        Attachment::PerfEvent => (BPF_PROG_TYPE_PERF_EVENT, 0, 0),
        Attachment::Uprobe => (BPF_PROG_TYPE_KPROBE, 0, 0),
        Attachment::UprobeLink => (BPF_PROG_TYPE_KPROBE, BPF_TRACE_UPROBE_MULTI as u32, 0),
        Attachment::TypedTracepoint(id) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_RAW_TP as u32, id),
        Attachment::Iterator(id) => (BPF_PROG_TYPE_TRACING, BPF_TRACE_ITER as u32, id),
    };
    let functions = code.func_info.func_info_bytes();
    let mut request = empty_request();
    // SAFETY: every member of the union holds only integers.
    let load = unsafe { &mut request.__bindgen_anon_3 };
    (load.prog_name, load.prog_type) = (object_name(name), kind as u32);
    (load.expected_attach_type, load.attach_btf_id) = (attach_type, type_id);
    (load.insns, load.insn_cnt) =
        (code.instructions.as_ptr() as u64, code.instructions.len() as u32);
    (load.license, load.prog_btf_fd) = (license.as_ptr() as u64, types.as_raw_fd() as u32);
    (load.func_info, load.func_info_cnt) = (functions.as_ptr() as u64, code.func_info.len() as u32);
    load.func_info_rec_size = code.func_info_rec_size as u32;
    if !log.is_empty() {
        (load.log_buf, load.log_size) = (log.as_mut_ptr() as u64, log.len() as u32);
        load.log_level = PATHS_AND_STATISTICS;
    }
    loop {
        // SAFETY: each buffer is as long as the request says.
        match unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut request) } {
            // The verifier gives up when a signal comes.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return new_fd(result?),
        }
    }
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
