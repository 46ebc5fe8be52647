//! What a PostgreSQL backend says that it waits for.

use crate::task::{Ids, user};
use crate::walk::mix;
use core::hint::cold_path;
use stalltrace_common::control::Control;
use stalltrace_common::records::{CLIENT_READ, Thread};

/// A guess is checked one time in this many, and made only where stacks are rarer than that.
const CHECKED_GUESSES: u64 = 16;

/// Reading the word is a quarter of a switch's cost, and most waits are for the client's next
/// query. That has an epoll descriptor which no lock shares, and a depth of stack of its own. If
/// any other wait is ever found with both, the guessing ends.
#[inline(always)]
pub fn event(
    control: &mut Control,
    ids: Ids,
    thread: &mut Thread,
    descriptor: u64,
    now_ns: u64,
) -> Option<u32> {
    let place = mix(thread.registers.sp ^ u64::from(thread.class.call) << 48, descriptor);
    let looks_like_read = place == thread.client_read_place;
    if looks_like_read
        && thread.odds > CHECKED_GUESSES
        && control.guessed_wrong == 0
        && mix(0, now_ns) > u64::MAX / CHECKED_GUESSES
    {
        return Some(CLIENT_READ);
    }
    let event = read(ids, thread)?;
    if event == CLIENT_READ {
        thread.client_read_place = place;
    } else if looks_like_read {
        control.guessed_wrong = 1;
    }
    Some(event)
}

/// A backend moves the word only as it starts and ends, where it leaves a 0 behind or blocks in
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
    let pointer = Some(ids.process()?.wait_event_pointer).filter(|at| *at != 0)?;
    (thread.wait_event_at, thread.wait_event_call) = (user(pointer)?, thread.class.call);
    read(thread.wait_event_at)
}
