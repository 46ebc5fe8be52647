//! Reads a process's sockets, pipes and locked files when userspace asks. It is attached to nothing
//! and takes no lock, so the target never waits for it. What is freed meanwhile gives a wrong reading.
//! aya's macro for such a program would drop its result.

use crate::arch;
use crate::lifecycle::argument;
use crate::maps::{self, DESCRIPTORS, element, offset};
use crate::task::{Ids, Task, kernel, upid};
use aya_ebpf::helpers::generated::{bpf_jiffies64, bpf_probe_read_kernel};
use aya_ebpf::programs::RawTracePointContext;
use stalltrace_common::descriptors::{BLOCK, Descriptor, NAME_BYTES, kind, state, watcher};

const TYPE_MASK: u16 = 0o17_0000;
const FIFO: u16 = 0o01_0000;
const REGULAR: u16 = 0o10_0000;
const SOCKET: u16 = 0o14_0000;
const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_DGRAM: u16 = 2;
const SOCK_STREAM: u16 = 1;
const IPPROTO_TCP: u16 = 6;
const F_WRLCK: u8 = 1;
/// No list is followed further.
const MOST_LINKS: u32 = 16;

/// Copies the arguments of a thread's system call into its record. Its own argument is the thread's ids.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn read_arguments(context: *mut u64) -> u32 {
    let context = RawTracePointContext::new(context.cast());
    let Some(thread) = Ids::from_word(argument(&context, 0)).watched_thread() else { return 0 };
    for (own, register) in thread.arguments.iter_mut().zip(arch::CALL_ARGUMENTS) {
        *own = kernel(thread.registers_at + 8 * register as u64);
    }
    1
}

/// Its arguments are a thread's ids and the number of a block. It fills [`DESCRIPTORS`], and gives their
/// count in the low byte, under the next block that has an open descriptor, or 0.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn read_descriptors(context: *mut u64) -> u32 {
    let context = RawTracePointContext::new(context.cast());
    let Some(thread) = Ids::from_word(argument(&context, 0)).watched_thread() else { return 0 };
    let block = argument(&context, 1);
    let task = Task(thread.task);
    if task.ids().tid != thread.who.tid {
        return 0;
    }
    let table: u64 = kernel(kernel::<u64>(task.0 + offset!(task_files)) + offset!(files_table));
    let count = read_block(table, block as u32, thread.who.pid);
    next_block(table, block as u32 + 1) << 8 | count
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn next_block(table: u64, from: u32) -> u32 {
    let blocks = kernel::<u32>(table + offset!(table_length)) / BLOCK as u32;
    let open: u64 = kernel(table + offset!(table_open));
    let mut block = from;
    for _ in 0..BLOCK {
        if block >= blocks {
            return 0;
        } else if kernel::<u64>(open + 8 * u64::from(block)) != 0 {
            break;
        }
        block += 1;
    }
    block
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_block(table: u64, block: u32, pid: u32) -> u32 {
    let files: u64 = kernel(table + offset!(table_files));
    let mut count = 0;
    for place in 0..BLOCK as u32 {
        let number = block * BLOCK as u32 + place;
        count += read_descriptor(kernel(files + 8 * u64::from(number)), number, count, pid);
    }
    count
}

/// 1 if it is of a kind that is wanted, and has filled its slot.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_descriptor(file: u64, number: u32, slot: u32, pid: u32) -> u32 {
    let Some(own) = element(&DESCRIPTORS, slot).filter(|_| file != 0) else { return 0 };
    let inode: u64 = kernel(file + offset!(file_inode));
    let words = core::ptr::from_mut(own).cast::<u64>();
    for word in 0..size_of::<Descriptor>() / 8 {
        // SAFETY: the word is inside the record, which holds only integers.
        unsafe { words.add(word).write_volatile(0) };
    }
    match kernel::<u16>(inode + offset!(inode_mode)) & TYPE_MASK {
        FIFO => own.kind = kind::PIPE,
        SOCKET => read_socket(own, kernel(file + offset!(file_socket))),
        // A lock has its holder's pid as the first namespace knows it.
        REGULAR if offset!(has_host_pids) != 0 && offset!(inode_locks) != 0 => {
            let locks: u64 = kernel(inode + offset!(inode_locks));
            if locks != 0 {
                let holder = lock_holder(locks + offset!(locks_flock), pid)
                    .max(lock_holder(locks + offset!(locks_posix), pid));
                (own.other_pid, own.is_exclusive) = (holder as u32, (holder >> 32) as u8);
                own.kind = if holder == 0 { 0 } else { kind::LOCKED_FILE };
            }
        }
        _ => {}
    }
    if own.kind == 0 {
        return 0;
    }
    (own.number, own.inodes[0]) = (number, kernel(inode + offset!(inode_number)));
    1
}

/// The pid of another process in a list of locks, under a 1 if its lock is for writing. Those come first.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn lock_holder(list: u64, pid: u32) -> u64 {
    let (mut link, mut found) = (list, 0);
    for _ in 0..MOST_LINKS {
        link = kernel(link);
        if link == list {
            break;
        }
        found = maps::opaque(found).max(other_holder(link - offset!(lock_link), pid));
    }
    found
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn other_holder(lock: u64, pid: u32) -> u64 {
    let holder: i32 = kernel(lock + offset!(lock_pid));
    let is_exclusive = kernel::<u8>(lock + offset!(lock_type)) == F_WRLCK;
    if holder <= 0 || holder as u32 == pid {
        0
    } else {
        u64::from(is_exclusive) << 32 | holder as u64
    }
}

#[inline(always)]
fn read_socket(own: &mut Descriptor, socket: u64) {
    let sock: u64 = kernel(socket + offset!(socket_sock));
    let sort: u16 = kernel(sock + offset!(sock_type));
    let is_tcp = sort == SOCK_STREAM && kernel::<u16>(sock + offset!(sock_protocol)) == IPPROTO_TCP;
    own.state = kernel(sock + offset!(sock_state));
    own.watchers[0] = watcher_of(socket) as u8;
    match kernel::<u16>(sock + offset!(sock_family)) {
        AF_UNIX if offset!(unix_peer) != 0 => {
            own.kind = if sort == SOCK_DGRAM { kind::UNIX_DATAGRAM } else { kind::UNIX };
            read_unix(own, sock)
        }
        family @ (AF_INET | AF_INET6) if is_tcp || sort == SOCK_DGRAM => {
            own.kind = if is_tcp { kind::TCP } else { kind::UDP };
            read_addresses(own, sock, family == AF_INET6);
            if is_tcp {
                read_tcp(own, sock)
            }
        }
        _ => {}
    }
}

/// An epoll's entry in the queue names no task. A thread joins at the head, or if it is to be woken
/// alone, at the tail.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn watcher_of(socket: u64) -> u32 {
    let queue = socket + offset!(socket_waiters);
    let [head, tail]: [u64; 2] = kernel(queue);
    let to_task = offset!(waiter_task).wrapping_sub(offset!(waiter_link));
    u32::from(if head == queue || head == 0 {
        watcher::NOBODY
    } else if kernel::<u64>(head.wrapping_add(to_task)) | kernel::<u64>(tail.wrapping_add(to_task))
        == 0
    {
        watcher::EPOLL
    } else {
        watcher::THREAD
    })
}

#[inline(always)]
fn copy(into: *mut u8, bytes: usize, from: u64) {
    // SAFETY: the verifier checks the destination, and the helper the source.
    unsafe { bpf_probe_read_kernel(into.cast(), bytes as u32, from as _) };
}

#[inline(always)]
fn read_addresses(own: &mut Descriptor, sock: u64, is_ipv6: bool) {
    own.is_ipv6 = is_ipv6.into();
    if is_ipv6 {
        copy(own.addresses[0].as_mut_ptr(), 16, sock + offset!(sock_local6));
        copy(own.addresses[1].as_mut_ptr(), 16, sock + offset!(sock_remote6));
    } else {
        copy(own.addresses[0].as_mut_ptr(), 4, sock + offset!(sock_local));
        copy(own.addresses[1].as_mut_ptr(), 4, sock + offset!(sock_remote));
    }
    own.ports[0] = kernel(sock + offset!(sock_local_port));
    own.ports[1] = u16::from_be(kernel(sock + offset!(sock_remote_port)));
}

#[inline(always)]
fn read_tcp(own: &mut Descriptor, sock: u64) {
    let word = |at: u64| kernel::<u32>(sock + at);
    let backlog_limit = word(offset!(sock_backlog_limit));
    if own.state == state::LISTENING {
        own.queued = [word(offset!(sock_backlog)), backlog_limit];
        own.retransmissions = word(offset!(sock_drops));
        return;
    }
    // It begins as a copy of its listener.
    own.is_accepted = (backlog_limit != 0).into();
    let received = word(offset!(tcp_received));
    own.queued[0] = received.wrapping_sub(word(offset!(tcp_read)));
    own.queued[1] = word(offset!(tcp_written)).wrapping_sub(word(offset!(tcp_acknowledged)));
    own.held_bytes = word(offset!(tcp_written)).wrapping_sub(word(offset!(tcp_sent)));
    own.segment_bytes = word(offset!(tcp_segment_bytes));
    own.ends_in_data = (word(offset!(tcp_last_segment)) != received && own.queued[1] == 0).into();
    own.segments = [word(offset!(tcp_segments_in)), word(offset!(tcp_segments_out))];
    own.data_ticks = [word(offset!(tcp_received_at)), word(offset!(tcp_sent_at))];
    own.acknowledged_ticks = word(offset!(tcp_acknowledged_at));
    let active_us: u64 = kernel(sock + offset!(tcp_active_at));
    // The clocks are read last, so that no stamp is later.
    // SAFETY: the helper takes no arguments.
    let ticks = unsafe { bpf_jiffies64() } as u32;
    own.data_ticks = [ticks.wrapping_sub(own.data_ticks[0]), ticks.wrapping_sub(own.data_ticks[1])];
    own.acknowledged_ticks = ticks.wrapping_sub(own.acknowledged_ticks);
    own.silent_us = (maps::now_ns() / 1000).saturating_sub(active_us).min(u32::MAX.into()) as u32;
    // The least of late, since a smoothed one has the other side's delayed acknowledgements in it.
    own.round_trip_us = word(offset!(tcp_round_trip) + 4);
    own.retransmissions = word(offset!(tcp_retransmissions));
}

#[inline(always)]
fn read_unix(own: &mut Descriptor, sock: u64) {
    let mut address: u64 = kernel(sock + offset!(unix_address));
    if own.state == state::LISTENING {
        own.queued[0] = kernel(sock + offset!(sock_queue_length));
        own.queued[1] = kernel(sock + offset!(sock_backlog_limit));
    } else {
        let peer: u64 = kernel(sock + offset!(unix_peer));
        let (socket, theirs): (u64, u64) =
            (kernel(peer + offset!(sock_socket)), kernel(peer + offset!(unix_address)));
        // An accepted socket shares its listener's name.
        if address != 0 && (theirs == 0 || kernel::<u32>(address + offset!(address_users)) > 1) {
            own.is_accepted = 1;
        } else {
            address = theirs;
        }
        own.queued = [queued_bytes(sock), queued_bytes(peer)];
        own.watchers[1] = watcher_of(socket) as u8;
        let inode: u64 = kernel(kernel::<u64>(socket + offset!(socket_file)) + offset!(file_inode));
        own.inodes[1] = kernel(inode + offset!(inode_number));
        let control = maps::control();
        let [number, namespace]: [u64; 2] =
            kernel(upid(kernel(sock + offset!(sock_peer_pid)), control.namespace_level));
        own.other_pid = if namespace == control.namespace { number as u32 } else { 0 };
        if own.kind == kind::UNIX_DATAGRAM {
            // Older kernels do not mark one that is connected.
            own.state = if peer == 0 { state::CLOSE_WAIT } else { state::ESTABLISHED };
        } else if socket == 0 && kernel::<u32>(peer + offset!(sock_references)) <= 1 {
            // Only we still refer to the other end. One that waits to be accepted has no socket either.
            own.state = state::CLOSE_WAIT;
        }
    }
    // The name follows the number of its family.
    let length = kernel::<u32>(address + offset!(address_length)).wrapping_sub(2);
    let length = maps::opaque(length.into()) as usize;
    if length <= NAME_BYTES {
        copy(own.name.as_mut_ptr(), length, address + offset!(address_name) + 2);
    }
}

/// Of a long queue, the first buffers stand for the rest.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn queued_bytes(sock: u64) -> u32 {
    let length: u32 = kernel(sock + offset!(sock_queue_length));
    let (mut buffer, mut bytes, mut read) = (sock + offset!(sock_queue), 0, 0);
    while read < MOST_LINKS && u64::from(read) < maps::opaque(length.into()) {
        buffer = kernel(buffer);
        bytes += u64::from(kernel::<u32>(buffer + offset!(buffer_length)));
        read += 1;
    }
    (bytes * u64::from(length)).checked_div(read.into()).unwrap_or(0) as u32
}
