//! Who holds a mutex at this moment, by the field in which glibc keeps that.

use crate::collect::cache::Cache;
use crate::process::{Process, Serial, memory, procfs};
use stalltrace_common::records::Thread;

/// From the word that its waiters sleep on.
pub const OWNER_OFFSET: u64 = 8;
const MOST_IDS_CACHED: usize = 100_000;

#[derive(Default)]
pub struct MutexOwners {
    /// What threads are called in their own pid namespaces, and so in that field.
    own_ids: Cache<(Serial, u32), u32, MOST_IDS_CACHED>,
}

impl MutexOwners {
    /// The owner of the mutex that a thread waits for. Another kind of lock may give any thread.
    pub fn read(&mut self, waiter: &Thread, process: &Process) -> Option<u32> {
        let owner: u32 = memory::read(waiter.who.tid, waiter.class.object + OWNER_OFFSET)?;
        let ids = &mut self.own_ids.entries;
        let mut own_id = |tid| *ids.get_or_insert((process.serial, tid), || procfs::own_id(tid));
        match own_id(waiter.who.tid) == waiter.who.tid {
            true => process.live_threads.get(&owner).copied(),
            false => process.live_threads.iter().copied().find(|tid| own_id(*tid) == owner),
        }
    }
}
