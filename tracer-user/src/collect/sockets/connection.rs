//! What one reading of a socket says: whose it is, and who owes whom.

use crate::capture::EndKind;
use stalltrace_common::descriptors::{Descriptor, kind, state, watcher};
use std::net::{IpAddr, SocketAddr};

/// A tie between the clocks is settled by the last segment, unless that came this much later, as the
/// reply to a keepalive does.
const KEEPALIVE_NS: u64 = 500_000_000;
/// Until then no delayed acknowledgement has been sent, so the finer clock still dates the data.
const FRESH_NS: u64 = 30_000_000;

pub struct Connection<'a> {
    pub own: &'a Descriptor,
    pub tick_ns: u64,
}

impl Connection<'_> {
    pub fn kind(&self) -> EndKind {
        let Descriptor { kind, state, is_accepted, name, .. } = self.own;
        match *kind {
            kind::PIPE => EndKind::Pipe,
            kind::LOCKED_FILE => EndKind::FileLock,
            _ if *state == state::LISTENING || *is_accepted != 0 => EndKind::Listener,
            kind::UDP if !self.is_open() => EndKind::Listener,
            kind::UNIX | kind::UNIX_DATAGRAM if name[..2] == [0, 0] => EndKind::SocketPair,
            _ => EndKind::Peer,
        }
    }

    /// Whether it is a listener, or an open connection from a client or to a peer.
    pub fn has_address(&self) -> bool {
        match self.kind() {
            EndKind::Peer => self.is_open(),
            EndKind::Listener if self.has_datagrams() => false,
            EndKind::Listener => self.is_open() || self.own.state == state::LISTENING,
            _ => false,
        }
    }

    pub fn has_datagrams(&self) -> bool {
        matches!(self.own.kind, kind::UDP | kind::UNIX_DATAGRAM)
    }

    /// Less than a segment waits to be sent until as little has been acknowledged, which the other side delays.
    pub fn is_held_by_nagle(&self) -> bool {
        let Descriptor { queued: [_, unacknowledged], held_bytes, segment_bytes, .. } = *self.own;
        (1..segment_bytes).contains(&held_bytes)
            && (1..segment_bytes).contains(&unacknowledged.wrapping_sub(held_bytes))
    }

    pub fn is_open(&self) -> bool {
        matches!(self.own.state, state::ESTABLISHED | state::CONNECTING)
    }

    /// Of this end, or with 1 of the other.
    pub fn address(&self, end: usize) -> SocketAddr {
        let bytes = self.own.addresses[end];
        let ip = match self.own.is_ipv6 {
            0 => IpAddr::from([bytes[0], bytes[1], bytes[2], bytes[3]]),
            _ => IpAddr::from(bytes).to_canonical(),
        };
        SocketAddr::new(ip, self.own.ports[end])
    }

    /// That of the listener at either end.
    pub fn title(&self) -> String {
        if matches!(self.own.kind, kind::TCP | kind::UDP) {
            let address = self.address(usize::from(self.kind() == EndKind::Peer));
            return format!("{address}{}", if self.own.kind == kind::UDP { "/udp" } else { "" });
        }
        let name = String::from_utf8_lossy(&self.own.name);
        name.trim_end_matches('\0').replace('\0', "@")
    }

    /// The place in a descriptor's pairs of the side that asks: 0 for what we receive.
    pub fn asker(&self) -> usize {
        usize::from(self.kind() != EndKind::Listener)
    }

    pub fn data_age_ns(&self, direction: usize) -> u64 {
        match u64::from(self.own.data_ticks[direction]) * self.tick_ns {
            age_ns @ FRESH_NS.. => age_ns,
            _ => u64::from(self.own.silent_us) * 1000,
        }
    }

    /// Whether the last thing on it was a request.
    pub fn is_owed(&self) -> bool {
        let (own, asker) = (self.own, self.asker());
        if self.has_datagrams() {
            // Nothing tells requests from messages, but that a thread waits for the answer.
            return asker == 1 && own.kind == kind::UDP && own.watchers[0] == watcher::THREAD;
        } else if own.state == state::CONNECTING || own.queued[0] > 0 {
            return own.state == state::CONNECTING || (asker == 0 && self.is_open());
        } else if !self.is_open() {
            return false;
        }
        if own.kind == kind::UNIX {
            // It has no clocks, but tells who waits at each end.
            let [server, client] = [own.watchers[asker], own.watchers[1 - asker]];
            return match own.queued[1] {
                1.. => asker == 1,
                0 => {
                    server != watcher::THREAD
                        && (client == watcher::THREAD
                            || (client, server) == (watcher::EPOLL, watcher::NOBODY))
                }
            };
        }
        let [asked, answered] = [own.data_ticks[asker], own.data_ticks[1 - asker]];
        let quiet_ticks = u64::from(asked.saturating_sub(own.acknowledged_ticks));
        match () {
            () if own.segments[asker] == 0 => false,
            () if own.segments[1 - asker] == 0 || asked < answered => true,
            () if asked > answered || quiet_ticks * self.tick_ns > KEEPALIVE_NS => false,
            () => (own.ends_in_data != 0) == (asker == 0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For a client's connection and for a peer's, with the ticks since data came and went.
    fn owed(data_ticks: [u32; 2], ends_in_data: u8, acknowledged_ticks: u32) -> [bool; 2] {
        [1, 0].map(|is_accepted| {
            let (kind, state, segments) = (kind::TCP, state::ESTABLISHED, [1, 1]);
            let own = &Descriptor {
                kind,
                state,
                segments,
                is_accepted,
                data_ticks,
                ends_in_data,
                acknowledged_ticks,
                ..bytemuck::Zeroable::zeroed()
            };
            Connection { own, tick_ns: 4_000_000 }.is_owed()
        })
    }

    #[test]
    fn the_side_that_spoke_last_is_owed_and_the_last_segment_settles_a_tie() {
        assert_eq!(owed([5, 9], 0, 5), [true, false]);
        assert_eq!(owed([9, 5], 1, 5), [false, true]);
        assert_eq!(owed([5, 5], 1, 5), [true, false]);
        assert_eq!(owed([5, 5], 0, 5), [false, true]);
    }

    #[test]
    fn the_reply_to_a_keepalive_makes_no_debt() {
        assert_eq!(owed([9000, 9000], 0, 5), [false, false]);
    }
}
