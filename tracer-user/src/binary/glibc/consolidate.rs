//! `malloc_consolidate`, and what each call of it means.

use super::Glibc;
use crate::binary::code::{Body, Instruction};
use crate::binary::{Binary, Consolidate, ElfAddress};
use crate::capture::Trigger;

const NAME: &str = "malloc_consolidate";
const FIRST_WITHOUT_FASTBINS: u32 = 43;
const FASTBIN_MESSAGES: [&str; 3] = [
    super::signatures::CONSOLIDATE_MESSAGE,
    "malloc(): memory corruption (fast)",
    "double free or corruption (fasttop)",
];

impl Glibc {
    pub fn consolidate(&self, binary: &Binary) -> Consolidate {
        let Some(start) = binary.start_of(NAME) else { return self.why_not(binary) };
        let Some(function) = binary.timed(NAME, start) else {
            return Consolidate::NotFound(format!(
                "its code in {} cannot be probed safely",
                binary.name()
            ));
        };
        let callers = binary.callers_of(start);
        let triggers = callers.iter().flat_map(|caller| triggers(binary, caller, start)).collect();
        Consolidate::Found { function, triggers }
    }

    fn why_not(&self, binary: &Binary) -> Consolidate {
        let has_fastbins = self.minor_version.map_or_else(
            || !binary.elf.find_all(&binary.elf.constant_ranges(), &FASTBIN_MESSAGES, 1).is_empty(),
            |minor| minor < FIRST_WITHOUT_FASTBINS,
        );
        match has_fastbins {
            false => Consolidate::NotApplicable("glibc has no fastbins from 2.43 on".into()),
            true => Consolidate::NotFound(format!(
                "{} has no symbol for it, and not exactly one function there has its error message",
                binary.name()
            )),
        }
    }
}

fn triggers(binary: &Binary, caller: &Body, start: u64) -> Vec<(ElfAddress, Trigger)> {
    const MAX_CALLS: usize = 8;
    let calls: Vec<&Instruction> = binary.calls_of(caller, start).take(MAX_CALLS).collect();
    let name = binary.function_at(ElfAddress(caller.start)).and_then(|function| function.name);
    let is_in_loop = |call: &Instruction| {
        let reached =
            caller.reached_from([call.end()], |instruction| binary.never_returns(instruction));
        caller.index_of(call.address).is_some_and(|index| reached[index])
    };
    let looping = || calls.iter().filter(|call| is_in_loop(call)).count();
    let trigger = |call: &Instruction| match name.unwrap_or_default() {
        // It tries again after the top chunk has proved too small, and only then.
        "_int_malloc" if calls.len() == 2 && looping() == 1 => match is_in_loop(call) {
            true => Trigger::TopExhausted,
            false => Trigger::LargeRequest,
        },
        "_int_free" | "_int_free_merge_chunk" | "_int_free_maybe_consolidate" => Trigger::LargeFree,
        "malloc_trim" | "mtrim" => Trigger::MallocTrim,
        "mallopt" => Trigger::Mallopt,
        _ => Trigger::Unknown,
    };
    calls.iter().map(|call| (ElfAddress(call.end()), trigger(call))).collect()
}
