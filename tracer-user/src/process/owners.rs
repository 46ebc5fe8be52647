//! Which processes of this host have the other end of a socket or a pipe.

use super::procfs;
use crate::sys;
use itertools::Itertools;
use proc_files::net::TcpState;
use proc_files::process::LimitValue;
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

/// A search gives up after this much CPU time.
const LONGEST_SEARCH_NS: u64 = 200_000_000;

/// An open file that is sought.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Opened {
    Socket(u64),
    Pipe { inode: u64, for_writing: bool },
}

impl Opened {
    fn at(entry: &std::fs::DirEntry, seeks_pipes: bool) -> Option<Opened> {
        let link = std::fs::read_link(entry.path()).ok()?;
        if let Some(inode) = link.to_str()?.strip_prefix("socket:[") {
            return inode.trim_end_matches(']').parse().ok().map(Opened::Socket);
        }
        seeks_pipes.then_some(())?;
        // A pipe may have a name. A server of files that has hung is not asked about the others.
        let file =
            statx(CWD, entry.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO)
                .ok()?;
        let inode = (FileType::from_raw_mode(file.stx_mode.into()) == FileType::Fifo)
            .then_some(file.stx_ino)?;
        // The link's mode is that of its descriptor.
        let for_writing = entry.metadata().ok()?.permissions().mode() & 0o400 == 0;
        Some(Opened::Pipe { inode, for_writing })
    }
}

/// For each that is found, the first of these processes that has it.
pub fn holders(wanted: &[Opened], pids: impl IntoIterator<Item = u32>) -> Vec<(Opened, u32)> {
    let until_ns = sys::thread_cpu_ns() + LONGEST_SEARCH_NS;
    let pids = pids.into_iter().take_while(|_| sys::thread_cpu_ns() < until_ns);
    let seeks_pipes = wanted.iter().any(|own| matches!(own, Opened::Pipe { .. }));
    let open = pids.filter(|pid| *pid != std::process::id()).flat_map(|pid| {
        let entries = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        entries.filter_map(move |entry| Some((Opened::at(&entry, seeks_pipes)?, pid)))
    });
    let found = open.filter(|(own, _)| wanted.contains(own)).unique_by(|(own, _)| *own);
    found.take(wanted.len()).collect()
}

/// The sockets at the far end of some of a process's connections to one address, and then their listeners.
/// None are found if that is on another host.
pub fn far_sockets(
    pid: u32,
    (near, far): (&[SocketAddr], SocketAddr),
    has_datagrams: bool,
) -> Vec<Opened> {
    let plain = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let is_own_address = far.ip().is_loopback() || near.iter().any(|own| own.ip() == far.ip());
    let namespace = |pid: &u32| Some(std::fs::metadata(format!("/proc/{pid}/ns/net")).ok()?.ino());
    let others = if is_own_address { Vec::new() } else { procfs::pids() };
    let until_ns = sys::thread_cpu_ns() + LONGEST_SEARCH_NS;
    let search = |pid: u32| {
        let process = proc_files::process::Process::new(pid as i32).ok()?;
        // Each with its two addresses, whether it takes what anybody sends, and its inode.
        let all: Vec<(SocketAddr, SocketAddr, bool, u64)> = if has_datagrams {
            let all = [process.udp(), process.udp6()].into_iter().flatten().flatten();
            all.map(|own| (plain(own.local_address), plain(own.remote_address), true, own.inode))
                .collect()
        } else {
            let all = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
            all.map(|own| {
                (
                    plain(own.local_address),
                    plain(own.remote_address),
                    own.state == TcpState::Listen,
                    own.inode,
                )
            })
            .collect()
        };
        // A translation of addresses on the way may have changed ours, or theirs, but seldom both.
        // One port of ours may also be that of connections to other addresses, live or closed.
        let is_anothers = |local: &SocketAddr, remote: &SocketAddr| {
            *local != far && all.iter().any(|other| (other.0, other.1) == (*remote, *local))
        };
        let ours = all.iter().filter(|(local, remote, _, inode)| {
            near.contains(remote) && *inode != 0 && !is_anothers(local, remote)
        });
        let theirs = all.iter().filter(|(local, ..)| *local == far);
        let port = theirs.chain(ours.clone()).map(|(local, ..)| local.port()).next();
        let port = port.or(is_own_address.then_some(far.port()))?;
        let listeners = all.iter().filter(|(local, _, listens, _)| {
            *listens && (local.ip().is_unspecified() || local.ip() == far.ip())
        });
        let found =
            ours.chain(listeners).filter(|(local, .., inode)| local.port() == port && *inode != 0);
        Some(found.map(|(.., inode)| Opened::Socket(*inode)).collect())
    };
    let namespaces = [pid].into_iter().chain(others).unique_by(namespace);
    namespaces.take_while(|_| sys::thread_cpu_ns() < until_ns).find_map(search).unwrap_or_default()
}

/// Descriptors are given out from the lowest up, so a process that has the last few has all.
pub fn reached_file_limit(pid: u32) -> Option<u64> {
    let limits = proc_files::process::Process::new(pid as i32).ok()?.limits().ok()?;
    let LimitValue::Value(limit) = limits.max_open_files.soft_limit else { return None };
    let is_open = |number| std::fs::symlink_metadata(format!("/proc/{pid}/fd/{number}")).is_ok();
    (limit.saturating_sub(4)..limit).all(is_open).then_some(limit)
}

/// The processes that were forked from the same `exec` as this one, parents first.
pub fn service_of(pid: u32) -> Vec<u32> {
    let start = |pid: u32| procfs::stat(pid).map(|stat| stat.stack_start);
    let own = start(pid);
    let first = procfs::lineage(pid).take_while(|other| start(*other) == own).last();
    let mut all = procfs::with_descendants(&[first.unwrap_or(pid)]);
    all.retain(|other| start(*other) == own);
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::net::{AddressFamily, SocketType, bind, connect, socket, sockopt};
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn a_port_that_two_connections_share_leads_to_the_right_end_of_each() {
        let mut near: SocketAddr = "127.0.0.1:0".parse().unwrap();
        let links = [(); 2].map(|()| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let own = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
            sockopt::set_socket_reuseaddr(&own, true).unwrap();
            bind(&own, &near).unwrap();
            connect(&own, &listener.local_addr().unwrap()).unwrap();
            let own = TcpStream::from(own);
            near = own.local_addr().unwrap();
            (own, listener.accept().unwrap().0)
        });
        for (own, accepted) in &links {
            let found = far_sockets(std::process::id(), (&[near], own.peer_addr().unwrap()), false);
            assert!(found == [Opened::Socket(rustix::fs::fstat(accepted).unwrap().st_ino)]);
        }
    }
}
