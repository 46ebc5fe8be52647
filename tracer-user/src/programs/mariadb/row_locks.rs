//! Where InnoDB waits for a row or a table. Stripped servers export none of its functions, but
//! it tells the thread pool of each such wait, through a function that they do export.

use crate::binary::code::{Abi, Body, Callee, Flow, Instruction};
use crate::binary::{Binary, ElfAddress};

const ROW_LOCK: u64 = 3;
const TABLE_LOCK: u64 = 6;

/// `None` if the file is not a server's.
pub fn find(binary: &Binary) -> Option<Vec<ElfAddress>> {
    let ElfAddress(begin) = binary.symbol_address("thd_wait_begin")?;
    let kind_register = Abi::of(binary.arch()).arguments[1];
    let waits_for_a_row = |body: &Body| {
        let calls: Vec<u64> = binary.calls_of(body, begin).map(|call| call.address).collect();
        let with_kind =
            binary.values(body).filter(|(call, _)| calls.binary_search(&call.address).is_ok());
        // InnoDB chooses between the two kinds at run time. Every other caller has a constant.
        let mut locks = with_kind.filter(|(_, before)| {
            matches!(before.constant(kind_register), None | Some(ROW_LOCK | TABLE_LOCK))
        });
        locks.next().is_some_and(|(call, _)| sleeps_after(binary, body, call))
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

fn sleeps_after(binary: &Binary, body: &Body, call: &Instruction) -> bool {
    let reached = body.reached_from([call.end()], |instruction| binary.never_returns(instruction));
    let is_sleep = |name: &str| matches!(name, "pthread_cond_wait" | "pthread_cond_timedwait");
    body.instructions.iter().zip(reached).any(|(instruction, is_reached)| match instruction.flow {
        Flow::Call(target) if is_reached => match binary.callee(target) {
            Callee::Named(name) => is_sleep(&name),
            Callee::Local(start) => {
                binary.function_at(ElfAddress(start)).and_then(|f| f.name).is_some_and(is_sleep)
            }
            _ => false,
        },
        _ => false,
    })
}
