//! Where InnoDB waits for a row or a table. Stripped servers export none of its functions, but
//! it tells the thread pool of each such wait, through a function that they do export.

use crate::binary::code::{Abi, Body, Callee, Flow, Instruction};
use crate::binary::{Binary, ElfAddress};

const ROW_LOCK: u64 = 3;
const TABLE_LOCK: u64 = 6;
/// Up to version 10.5 it sleeps on an event, whose functions lie between it and the condition.
const EVENT_DEPTH: u32 = 3;

/// `None` if the file is not a server's.
pub fn find(binary: &Binary) -> Option<Vec<ElfAddress>> {
    let ElfAddress(begin) = binary.symbol_address("thd_wait_begin")?;
    let kind_register = Abi::of(binary.arch()).arguments[1];
    let waits_for_a_row = |body: &Body| {
        let calls: Vec<u64> = binary.calls_of(body, begin).map(|call| call.address).collect();
        let with_kind =
            binary.values(body).filter(|(call, _)| calls.binary_search(&call.address).is_ok());
        // InnoDB chooses between the two kinds at run time. Every other caller has a constant.
        let mut locks =
            with_kind.filter_map(|(call, before)| match before.constant(kind_register) {
                None => Some((call, 0)),
                Some(ROW_LOCK | TABLE_LOCK) => Some((call, EVENT_DEPTH)),
                Some(_) => None,
            });
        locks.next().is_some_and(|(call, depth)| sleeps_after(binary, body, call, depth))
    };
    let callers = binary.callers_of(begin);
    Some(
        callers
            .iter()
            .filter(|body| waits_for_a_row(body))
            .map(|body| ElfAddress(body.start))
            .collect(),
    )
}

fn sleeps_after(binary: &Binary, body: &Body, call: &Instruction, depth: u32) -> bool {
    let reached = body.reached_from([call.end()], |instruction| binary.never_returns(instruction));
    body.instructions.iter().zip(reached).any(|(instruction, is_reached)| match instruction.flow {
        Flow::Call(target) if is_reached => sleeps(binary, binary.callee(target), depth),
        _ => false,
    })
}

/// Whether it is a sleep on a condition, or leads to one through `depth` functions at most.
fn sleeps(binary: &Binary, callee: Callee, depth: u32) -> bool {
    let is_sleep = |name: &str| matches!(name, "pthread_cond_wait" | "pthread_cond_timedwait");
    match callee {
        Callee::Named(name) => is_sleep(&name),
        Callee::Local(start) => {
            let leads =
                |body: Body| binary.callees(&body).any(|next| sleeps(binary, next, depth - 1));
            binary.function_at(ElfAddress(start)).and_then(|f| f.name).is_some_and(is_sleep)
                || (depth > 0 && binary.body(start).is_some_and(leads))
        }
        _ => false,
    }
}
