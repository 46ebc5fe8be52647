//! Which file a system call is for. It is found while the call runs, since the descriptor may stand
//! for another file by the time that userspace could look.

use crate::arch;
use crate::maps::{EVENTS, offset};
use crate::output;
use crate::task::{Task, kernel};
use crate::walk::{self, mix};
use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use stalltrace_common::events::{FileName, NAME_BYTES, kind};
use stalltrace_common::records::{DESCRIPTOR_MASK, WaitClass};

const TYPE_MASK: u16 = 0o17_0000;
const DIRECTORY: u16 = 0o04_0000;
const BLOCK_DEVICE: u16 = 0o06_0000;
const REGULAR: u16 = 0o10_0000;

/// The file's id, or 0 if the call is not for one that is stored.
#[inline(always)]
pub fn of_call(task: Task, call: u32, descriptor: u64) -> u64 {
    if arch::is_file_call(call) { file_id(task.0, descriptor as u32) } else { 0 }
}

/// Whether [`add_to`] has anything to add.
#[inline(always)]
pub fn may_have_file(class: &WaitClass) -> bool {
    class.has(WaitClass::UNINTERRUPTIBLE) || class.call == arch::FLOCK || class.call == arch::FCNTL
}

/// Adds its file to an uninterruptible wait, or to a wait for a file's lock.
#[inline(always)]
pub fn add_to(class: &mut WaitClass, task: Task, descriptor: u64) {
    let is_lock = !class.has(WaitClass::UNINTERRUPTIBLE);
    if is_lock || arch::is_file_call(class.call) {
        class.object = file_id(task.0, descriptor as u32);
    }
    if is_lock {
        class.object |= descriptor & DESCRIPTOR_MASK;
    } else if class.object != 0 {
        class.flags |= WaitClass::FILE;
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn file_id(task: u64, descriptor: u32) -> u64 {
    let table: u64 = kernel(kernel::<u64>(task + offset!(task_files)) + offset!(files_table));
    if descriptor >= kernel(table + offset!(table_length)) {
        return 0;
    }
    let file: u64 = kernel(kernel::<u64>(table + offset!(table_files)) + 8 * u64::from(descriptor));
    let inode: u64 = kernel(file + offset!(file_inode));
    if !matches!(
        kernel::<u16>(inode + offset!(inode_mode)) & TYPE_MASK,
        REGULAR | DIRECTORY | BLOCK_DEVICE
    ) {
        return 0;
    }
    let dentry: u64 = kernel(file + offset!(file_dentry));
    let links = u64::from(kernel::<u32>(inode + offset!(inode_links)));
    // Inodes are reused at once, so the name is part of the id.
    let named = mix(links, kernel(dentry + offset!(dentry_name_hash)));
    let id = mix(named, kernel(inode + offset!(inode_number))) & !DESCRIPTOR_MASK;

    let Some(seen) = walk::seen(id).filter(|seen| **seen != id) else { return id };
    let Some(mut entry) = EVENTS.reserve::<FileName>(0) else { return id };
    let (event, directory) = (entry.as_mut_ptr(), kernel(dentry + offset!(dentry_parent)));
    // SAFETY: the pointer is to the reserved event, and the helper checks its source.
    unsafe {
        ((*event).kind, (*event).id, (*event).links) = (kind::FILE_NAME, id, links);
        for (place, dentry) in [dentry, directory].into_iter().enumerate() {
            let name: u64 = kernel(dentry + offset!(dentry_name));
            bpf_probe_read_kernel_str(
                (&raw mut (*event).names[place]).cast(),
                NAME_BYTES as u32,
                name as _,
            );
        }
    }
    entry.submit(output::wake_flag());
    *seen = id;
    id
}
