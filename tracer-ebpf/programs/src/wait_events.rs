//! Reads the wait event that a server publishes.

use crate::task::{Ids, user};
use crate::walk::mix;
use core::hint::cold_path;
use stalltrace_common::control::Control;
use stalltrace_common::records::Thread;

/// A guess is checked one time in this many, and made only where stacks are rarer than that.
const CHECKED_GUESSES: u64 = 16;

/// Reading the word is a quarter of a switch's cost, and most waits are the usual one, for the
/// client's next query. That has a descriptor and a depth of stack which no lock shares, so it is
/// guessed from them. If any other wait is ever found with both, the guessing ends.
#[inline(always)]
pub fn event(
    control: &mut Control,
    ids: Ids,
    thread: &mut Thread,
    descriptor: u64,
    now_ns: u64,
) -> Option<u32> {
    let place = mix(thread.registers.sp ^ u64::from(thread.class.call) << 48, descriptor);
    let looks_usual = place == thread.usual_event_registers;
    if looks_usual
        && thread.odds > CHECKED_GUESSES
        && control.guessed_wrong == 0
        && mix(0, now_ns) > u64::MAX / CHECKED_GUESSES
    {
        return Some(thread.usual_event);
    }
    let event = read(ids, thread)?;
    if event == thread.usual_event {
        thread.usual_event_registers = place;
    } else if looks_usual {
        control.guessed_wrong = 1;
    }
    Some(event)
}

/// A server moves the word only as it starts and ends, where it leaves a 0 behind or blocks in
/// other calls, so this is mostly one read.
#[inline(always)]
fn read(ids: Ids, thread: &mut Thread) -> Option<u32> {
    let read = |at| user::<u32>(at).filter(|event| *event != 0);
    if thread.wait_event_call == thread.class.call
        && let Some(event) = read(thread.wait_event_at)
    {
        return Some(event);
    }
    cold_path();
    let events = Some(ids.process()?.wait_events).filter(|events| events.pointer != 0)?;
    (thread.usual_event, thread.lock_classes) = (events.usual, events.lock_classes);
    (thread.wait_event_at, thread.wait_event_call) = (user(events.pointer)?, thread.class.call);
    read(thread.wait_event_at)
}
