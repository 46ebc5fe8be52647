//! Numbers the endpoints, and finds out whose they are.

use super::connection::Connection;
use crate::capture::{EndKind, Endpoint, Owner, ProcessId};
use crate::collect::output::Output;
use crate::observation::Observation;
use crate::process::owners::{self, Opened};
use crate::process::procfs;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use stalltrace_common::descriptors::{Descriptor, kind};

/// Past this many, the newcomers of one service and kind are one.
const MOST_ENDPOINTS: usize = 256;
const OTHERS: &str = "other addresses";
/// So many of an endpoint's connections are looked up, and as many owners kept.
const MOST_OWNERS: usize = 64;

pub struct Known {
    pub listed: Endpoint,
    /// The number of the service that has it.
    pub service: u32,
    /// For each of `listed.owners`, the waiting that was seen to be for it.
    owners_ns: Vec<u64>,
    /// The waiting for it since the last review: of requests, and of threads.
    pub waited_ns: [u64; 2],
    /// Some of its connections that were owed at the last census, each with its process.
    pub owed: Vec<(u32, Descriptor)>,
    /// A process of a listener whose clients have waited since the last review.
    pub unaccepted_by: Option<u32>,
}

#[derive(Default)]
pub struct Endpoints {
    pub all: Vec<Known>,
    ids: FxHashMap<(u32, EndKind, String), u32>,
}

impl Endpoints {
    pub fn id(
        &mut self,
        (process, service): (ProcessId, u32),
        kind: EndKind,
        address: String,
        out: &mut Output,
    ) -> u32 {
        let mut key = (service, kind, address);
        if self.all.len() >= MOST_ENDPOINTS && !self.ids.contains_key(&key) {
            key.2 = OTHERS.into();
        }
        *self.ids.entry(key).or_insert_with_key(|(.., address)| {
            let listed =
                Endpoint { process, kind, address: address.clone(), ..Endpoint::default() };
            out.push(Observation::Endpoint(self.all.len() as u32, listed.clone()));
            self.all.push(Known {
                listed,
                service,
                owners_ns: Vec::new(),
                waited_ns: [0; 2],
                owed: Vec::new(),
                unaccepted_by: None,
            });
            self.all.len() as u32 - 1
        })
    }

    /// That of the listener which accepted a connection. It may listen on all addresses.
    pub fn listener(&self, service: u32, connection: &Connection) -> Option<u32> {
        let port = connection.own.ports[0];
        let titles = [connection.title(), format!("0.0.0.0:{port}"), format!("[::]:{port}")];
        titles
            .into_iter()
            .find_map(|title| self.ids.get(&(service, EndKind::Listener, title)).copied())
    }

    /// Notes that a process was at the other end for some waiting.
    pub fn credit(&mut self, id: u32, owner: Owner, ns: u64, out: &mut Output) {
        let Known { listed, owners_ns, .. } = &mut self.all[id as usize];
        let place = listed.owners.iter().position(|known| known.pid == owner.pid);
        let mut place = place.unwrap_or_else(|| {
            listed.owners.truncate(MOST_OWNERS - 1);
            owners_ns.truncate(MOST_OWNERS - 1);
            listed.owners.push(owner);
            owners_ns.push(0);
            owners_ns.len() - 1
        });
        let is_new = owners_ns[place] == 0;
        owners_ns[place] += ns.max(1);
        let before = place;
        while place > 0 && owners_ns[place] > owners_ns[place - 1] {
            owners_ns.swap(place, place - 1);
            listed.owners.swap(place, place - 1);
            place -= 1;
        }
        if is_new || place != before {
            out.push(Observation::Endpoint(id, listed.clone()));
        }
    }

    pub fn check_file_limits(&mut self, out: &mut Output) {
        for (Known { listed, unaccepted_by, .. }, id) in self.all.iter_mut().zip(0..) {
            let pid = unaccepted_by.take().filter(|_| listed.file_limit.is_none());
            if let Some(limit) = pid.and_then(owners::reached_file_limit) {
                listed.file_limit = Some(limit);
                out.push(Observation::Endpoint(id, listed.clone()));
            }
        }
    }

    /// Searches the host for the processes that serve a peer's connections.
    pub fn find_owners(&mut self, id: u32, out: &mut Output) {
        let Known { listed, owed, .. } = &mut self.all[id as usize];
        let Some(&(pid, first)) = owed.first().filter(|_| listed.address != OTHERS) else { return };
        let address = |own, end| Connection { own, tick_ns: 0 }.address(end);
        let far = match first.kind {
            kind::UNIX | kind::UNIX_DATAGRAM => owed
                .iter()
                .map(|(_, own)| own.inodes[1])
                .filter(|inode| *inode != 0)
                .map(Opened::Socket)
                .collect(),
            _ => {
                let near = owed.iter().map(|(_, own)| address(own, 0)).collect_vec();
                owners::far_sockets(pid, (&near, address(&first, 1)), first.kind == kind::UDP)
            }
        };
        if matches!(first.kind, kind::TCP | kind::UDP)
            && far.is_empty()
            && !address(&first, 1).ip().is_loopback()
        {
            listed.is_remote = true;
            return out.push(Observation::Endpoint(id, listed.clone()));
        }
        let mut found = owners::holders(&far, procfs::pids());
        found.sort_by_key(|(own, _)| far.iter().position(|wanted| wanted == own));
        // A connection that nobody has accepted has only its listener's maker.
        let maker = Some(first.other_pid).filter(|pid| *pid != 0 && found.is_empty());
        for owner in found.into_iter().map(|(_, pid)| pid).chain(maker).filter_map(owner) {
            self.credit(id, owner, 1, out);
        }
    }
}

impl Known {
    pub fn note_owed(&mut self, pid: u32, descriptor: &Descriptor) {
        if self.listed.kind == EndKind::Peer
            && self.listed.owners.is_empty()
            && self.owed.len() < MOST_OWNERS
        {
            self.owed.push((pid, *descriptor));
        }
    }
}

pub fn owner(pid: u32) -> Option<Owner> {
    Some(Owner { pid, name: procfs::thread_name(pid, pid)? })
}
