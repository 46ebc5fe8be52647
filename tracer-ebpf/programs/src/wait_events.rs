//! Reads the wait event that a server publishes.

use crate::task::{Ids, user};
use core::hint::cold_path;
use stalltrace_common::records::Thread;

/// A server moves the word only as it starts and ends, where it leaves a 0 behind or blocks in
/// other calls, so this is mostly one read.
#[inline(always)]
pub fn event(ids: Ids, thread: &mut Thread) -> Option<u32> {
    let read = |at| user::<u32>(at).filter(|event| *event != 0);
    if thread.wait_event_call == thread.class.call
        && let Some(event) = read(thread.wait_event_at)
    {
        return Some(event);
    }
    cold_path();
    let events = Some(ids.process()?.wait_events).filter(|events| events.pointer != 0)?;
    thread.lock_classes = events.lock_classes;
    thread.wait_event_at = user::<u64>(events.pointer)? + u64::from(events.offset);
    thread.wait_event_call = thread.class.call;
    read(thread.wait_event_at)
}
