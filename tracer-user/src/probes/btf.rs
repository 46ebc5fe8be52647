//! The few offsets and ids that we need from the running kernel's BTF.

use anyhow::{Context, Result};
use bytes::Buf;
use rustc_hash::FxHashMap;
use stalltrace_common::control::KernelLayout;
use std::ffi::CStr;

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;

/// The types that our programs are checked against, and that of a helper which came with Linux 5.15.
const WANTED: [&str; 4] =
    ["btf_trace_sched_switch", "btf_trace_sched_waking", "bpf_iter_task", "btf_bpf_task_pt_regs"];

/// Distributions backport these, so each is known by a member that came with it and not by a version.
const FEATURES: [(&str, &str); 3] = [
    ("BPF's ring buffer", "bpf_ringbuf.mask"),
    ("BPF's global functions", "bpf_prog_aux.func_info_aux"),
    ("BPF's typed tracepoints", "bpf_prog_aux.attach_btf_id"),
];

pub struct KernelTypes {
    ids: FxHashMap<&'static str, u32>,
    /// A program may add to a hash map that was not allocated in full, wherever it runs. From Linux 6.1.
    pub can_grow_maps: bool,
}

impl KernelTypes {
    pub fn id(&self, name: &str) -> Result<u32> {
        self.ids.get(name).copied().with_context(|| format!("the kernel's BTF lacks {name}"))
    }
}

struct Type<'a> {
    name: u32,
    kind: u32,
    /// The type that a typedef or a qualifier stands for.
    target: u32,
    has_bitfields: bool,
    members: &'a [u8],
}

impl<'a> Type<'a> {
    /// Takes one from the front. `None` for a kind that is newer than this code, whose size is unknown.
    fn take(rest: &mut &'a [u8]) -> Option<Type<'a>> {
        let mut head = rest.split_off(..12)?;
        let (name, info, target) = (head.get_u32_ne(), head.get_u32_ne(), head.get_u32_ne());
        let (kind, count) = (info >> 24 & 0x7f, info as usize & 0xff_ffff);
        let extra_bytes = match kind {
            1 | 14 | 17 => 4,
            3 => 12,
            STRUCT | UNION | 15 | 19 => 12 * count,
            6 | 13 => 8 * count,
            2 | 7..=12 | 16 | 18 => 0,
            _ => return None,
        };
        let members = rest.split_off(..extra_bytes)?;
        Some(Type { name, kind, target, has_bitfields: info >> 31 != 0, members })
    }
}

struct Btf<'a> {
    types: &'a [u8],
    /// Where each type begins, by its id less one.
    starts: Vec<u32>,
    strings: &'a [u8],
    /// For each name, the id of the first structure that has it.
    structures: FxHashMap<&'a [u8], u32>,
    wanted: FxHashMap<&'static str, u32>,
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Btf<'a>> {
        let mut header = bytes.get(..24)?;
        (header.get_u16_ne() == MAGIC).then(|| header.advance(2))?;
        let body = bytes.get(header.get_u32_ne() as usize..)?;
        let mut section =
            || body.get(header.get_u32_ne() as usize..)?.get(..header.get_u32_ne() as usize);
        let (types, strings) = (section()?, section()?);
        let (starts, structures, wanted) = Default::default();
        let (mut btf, mut rest) = (Btf { types, starts, strings, structures, wanted }, types);
        while let (start, Some(own)) = (types.len() - rest.len(), Type::take(&mut rest)) {
            btf.starts.push(start as u32);
            let id = btf.starts.len() as u32;
            if own.kind == STRUCT {
                let name = CStr::from_bytes_until_nul(strings.get(own.name as usize..)?).ok()?;
                btf.structures.entry(name.to_bytes()).or_insert(id);
            } else if matches!(own.kind, TYPEDEF | FUNCTION)
                && let Some(name) = WANTED.into_iter().find(|name| btf.is_named(own.name, name))
            {
                btf.wanted.insert(name, id);
            }
        }
        Some(btf)
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let text = self.strings.get(offset as usize..).unwrap_or_default();
        text.get(name.len()) == Some(&0) && text.starts_with(name.as_bytes())
    }

    fn composite(&self, id: u32) -> Option<Type<'a>> {
        let start = *self.starts.get((id as usize).checked_sub(1)?)?;
        let found = Type::take(&mut &self.types[start as usize..])?;
        match found.kind {
            STRUCT | UNION => Some(found),
            TYPEDEF..=11 => self.composite(found.target),
            _ => None,
        }
    }

    /// A member's offset and type. It may lie inside unnamed structures and unions.
    fn member(&self, parent: &Type, name: &str) -> Option<(u64, u32)> {
        parent.members.chunks_exact(12).find_map(|mut member| {
            let (own_name, id, bits) =
                (member.get_u32_ne(), member.get_u32_ne(), member.get_u32_ne());
            let offset = u64::from(if parent.has_bitfields { bits & 0xff_ffff } else { bits }) / 8;
            if own_name != 0 {
                return self.is_named(own_name, name).then_some((offset, id));
            }
            self.member(&self.composite(id)?, name).map(|(inner, id)| (offset + inner, id))
        })
    }

    /// The offset of a path such as `task_struct.se.cfs_rq`.
    fn offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.');
        let root = names.next()?;
        let mut parent = self.structures.get(root.as_bytes()).and_then(|id| self.composite(*id));
        names.try_fold(0, |sum, name| {
            let (offset, id) = self.member(parent.as_ref()?, name)?;
            parent = self.composite(id);
            Some(sum + offset)
        })
    }
}

pub fn read(bytes: &[u8]) -> Result<(KernelLayout, KernelTypes)> {
    let btf = Btf::parse(bytes).context("the kernel's BTF is damaged")?;
    let can_grow_maps = btf.offset("bpf_htab.ma").is_some();
    Ok((layout(&btf)?, KernelTypes { ids: btf.wanted, can_grow_maps }))
}

fn layout(btf: &Btf) -> Result<KernelLayout> {
    for (feature, sign) in FEATURES {
        anyhow::ensure!(
            btf.offset(sign).is_some(),
            "it lacks {feature}, which Linux has from 5.10 on. Trace on a host with a newer kernel; \
             `report` works anywhere"
        );
    }
    // Members that were renamed, or differ between architectures, have each name listed.
    let any = |paths: &[&str]| paths.iter().find_map(|path| btf.offset(path));
    let needed = |paths: &[&str]| any(paths).with_context(|| format!("its BTF lacks {}", paths[0]));
    let optional = |paths: &[&str]| any(paths).unwrap_or(0);
    let task_pid = needed(&["task_struct.pid"])?;
    anyhow::ensure!(needed(&["task_struct.tgid"])? == task_pid + 4, "its structures are shuffled");
    let (sched_info, on_cpu) = (any(&["task_struct.sched_info"]), any(&["task_struct.on_cpu"]));
    // Later kernels have put more between the members, so the second pair is found on its own.
    let is_as_we_read_it = on_cpu.is_some() && any(&["sched_info.run_delay"]) == Some(8);
    Ok(KernelLayout {
        task_arrived: optional(&["task_struct.sched_info.last_arrival"]),
        task_state: needed(&["task_struct.__state", "task_struct.state"])?,
        task_flags: needed(&["task_struct.flags"])?,
        task_stack: needed(&["task_struct.stack"])?,
        task_pid,
        task_thread_pid: needed(&["task_struct.thread_pid"])?,
        task_group_leader: needed(&["task_struct.group_leader"])?,
        task_thread_pointer: needed(&[
            "task_struct.thread.fsbase",
            "task_struct.thread.uw.tp_value",
        ])?,
        task_comm: needed(&["task_struct.comm"])?,
        task_sleeps: needed(&["task_struct.nvcsw"])?,
        task_reads: optional(&["task_struct.ioac.syscr"]),
        task_ran: needed(&["task_struct.se.sum_exec_runtime"])?,
        task_ran_before: needed(&["task_struct.se.prev_sum_exec_runtime"])?,
        task_sched_info: sched_info.filter(|_| is_as_we_read_it).unwrap_or(0),
        task_on_cpu: on_cpu.unwrap_or(0),
        task_debugs: needed(&["task_struct.ptraced"])?,
        task_debugged_link: needed(&["task_struct.ptrace_entry"])?,
        task_files: needed(&["task_struct.files"])?,
        files_table: needed(&["files_struct.fdt"])?,
        table_length: needed(&["fdtable.max_fds"])?,
        table_files: needed(&["fdtable.fd"])?,
        file_inode: needed(&["file.f_inode"])?,
        file_dentry: needed(&["file.f_path.dentry"])?,
        inode_mode: needed(&["inode.i_mode"])?,
        inode_number: needed(&["inode.i_ino"])?,
        inode_links: needed(&["inode.i_nlink"])?,
        dentry_parent: needed(&["dentry.d_parent"])?,
        dentry_name: needed(&["dentry.d_name.name"])?,
        dentry_name_hash: needed(&["dentry.d_name.hash_len"])?,
        task_cfs_rq: optional(&["task_struct.se.cfs_rq"]),
        cfs_rq_throttle_count: optional(&["cfs_rq.throttle_count"]),
        cfs_rq_throttled_time: optional(&[
            "cfs_rq.throttled_clock_pelt_time",
            "cfs_rq.throttled_clock_task_time",
        ]),
        pid_level: needed(&["pid.level"])?,
        pid_numbers: needed(&["pid.numbers"])?,
        table_open: optional(&["fdtable.open_fds"]),
        file_socket: optional(&["file.private_data"]),
        inode_locks: optional(&["inode.i_flctx"]),
        locks_flock: optional(&["file_lock_context.flc_flock"]),
        locks_posix: optional(&["file_lock_context.flc_posix"]),
        lock_link: optional(&["file_lock_core.flc_list", "file_lock.fl_list"]),
        lock_type: optional(&["file_lock_core.flc_type", "file_lock.fl_type"]),
        lock_pid: optional(&["file_lock_core.flc_pid", "file_lock.fl_pid"]),
        socket_sock: optional(&["socket.sk"]),
        socket_file: optional(&["socket.file"]),
        socket_waiters: optional(&["socket.wq.wait.head"]),
        waiter_link: optional(&["wait_queue_entry.entry"]),
        waiter_task: optional(&["wait_queue_entry.private"]),
        sock_socket: optional(&["sock.sk_socket"]),
        sock_references: optional(&["sock_common.skc_refcnt"]),
        sock_family: optional(&["sock_common.skc_family"]),
        sock_state: optional(&["sock_common.skc_state"]),
        sock_type: optional(&["sock.sk_type"]),
        sock_protocol: optional(&["sock.sk_protocol"]),
        sock_local: optional(&["sock_common.skc_rcv_saddr"]),
        sock_remote: optional(&["sock_common.skc_daddr"]),
        sock_local6: optional(&["sock_common.skc_v6_rcv_saddr"]),
        sock_remote6: optional(&["sock_common.skc_v6_daddr"]),
        sock_local_port: optional(&["sock_common.skc_num"]),
        sock_remote_port: optional(&["sock_common.skc_dport"]),
        sock_backlog: optional(&["sock.sk_ack_backlog"]),
        sock_backlog_limit: optional(&["sock.sk_max_ack_backlog"]),
        sock_queue: optional(&["sock.sk_receive_queue"]),
        sock_queue_length: optional(&["sock.sk_receive_queue.qlen"]),
        sock_peer_pid: optional(&["sock.sk_peer_pid"]),
        buffer_length: optional(&["sk_buff.len"]),
        unix_peer: optional(&["unix_sock.peer"]),
        unix_address: optional(&["unix_sock.addr"]),
        address_users: optional(&["unix_address.refcnt"]),
        address_length: optional(&["unix_address.len"]),
        address_name: optional(&["unix_address.name"]),
        tcp_received: optional(&["tcp_sock.rcv_nxt"]),
        tcp_sent: optional(&["tcp_sock.snd_nxt"]),
        tcp_segment_bytes: optional(&["tcp_sock.mss_cache"]),
        tcp_read: optional(&["tcp_sock.copied_seq"]),
        tcp_written: optional(&["tcp_sock.write_seq"]),
        tcp_acknowledged: optional(&["tcp_sock.snd_una"]),
        tcp_last_segment: optional(&["tcp_sock.snd_wl1"]),
        tcp_segments_in: optional(&["tcp_sock.data_segs_in"]),
        tcp_segments_out: optional(&["tcp_sock.data_segs_out"]),
        tcp_received_at: optional(&["inet_connection_sock.icsk_ack.lrcvtime"]),
        tcp_sent_at: optional(&["tcp_sock.lsndtime"]),
        tcp_acknowledged_at: optional(&["tcp_sock.rcv_tstamp"]),
        tcp_active_at: optional(&["tcp_sock.tcp_mstamp"]),
        tcp_round_trip: optional(&["tcp_sock.rtt_min.s"]),
        tcp_retransmissions: optional(&["tcp_sock.total_retrans"]),
        sock_drops: optional(&["sock.sk_drops"]),
        has_task_pt_regs: btf.wanted.contains_key("btf_bpf_task_pt_regs").into(),
        has_host_pids: 0,
        is_verbose: 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_copy_of_this_kernels_btf_is_an_error() {
        let bytes = std::fs::read("/sys/kernel/btf/vmlinux").unwrap();
        let (whole, _) = read(&bytes).unwrap();
        assert!(whole.task_state < whole.task_pid && whole.task_pid < whole.task_thread_pointer);
        for length in [0, 23, 24, 4096, bytes.len() - 1] {
            assert!(read(&bytes[..length]).is_err());
        }
    }
}
