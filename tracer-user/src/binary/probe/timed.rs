//! The probes that time a function from its entry to its exit.

use super::TimedFunction;
use crate::binary::code::{Body, Flow, Instruction, Target};
use crate::binary::{Binary, ElfAddress};

impl Binary {
    /// `None` for a function that may loop back to its entry, or leave in a way that no probe
    /// can tell from staying. Only the last step of a wrapper may be left to a tail call.
    pub(in crate::binary) fn timed(&self, name: &'static str, start: u64) -> Option<TimedFunction> {
        let body = self.body(start).filter(|body| !body.is_jump_target(start))?;
        let entry = self.entry_site(&body, start, 3)?;
        let is_wrapper = body.instructions.iter().any(|i| i.flow == Flow::SystemCall);
        let mut exits = Vec::new();
        for instruction in &body.instructions {
            let is_jump = matches!(instruction.flow, Flow::Jump(Target::Direct(_)));
            match self.tail_target(&body, instruction) {
                Some(_) if is_jump && is_wrapper => exits.push(instruction),
                Some(_) => return None,
                None if instruction.flow == Flow::Return => exits.push(instruction),
                None => {}
            }
        }
        let exits = cheaper_exits(&body, &exits).unwrap_or(exits);
        let exits: Vec<_> = exits.into_iter().map(|exit| self.site(exit)).collect::<Option<_>>()?;
        let is_sound = !exits.is_empty() && exits.iter().all(|exit| exit.address != entry.address);
        is_sound.then_some(TimedFunction { name, start: ElfAddress(start), entry, exits })
    }
}

/// The emulated instruction after a wrapper's system call, in place of the exits behind it.
fn cheaper_exits<'a>(body: &'a Body, exits: &[&'a Instruction]) -> Option<Vec<&'a Instruction>> {
    let call = body.instructions.iter().find(|instruction| instruction.flow == Flow::SystemCall)?;
    let after = body.straight_from(call.end()).find(|instruction| instruction.emulated)?;
    let around =
        body.reached_from([body.start], |instruction| instruction.address == after.address);
    let behind = body.reached_from(after.successors(), |_| false);
    let is_in = |reached: &[bool], i: &Instruction| {
        body.index_of(i.address).is_some_and(|index| reached[index])
    };
    let others: Vec<_> = exits
        .iter()
        .copied()
        .filter(|exit| exit.address != after.address && is_in(&around, exit))
        .collect();
    let works_on = |i: &Instruction| i.flow == Flow::SystemCall && is_in(&behind, i);
    let is_final = !body.instructions.iter().any(works_on)
        && !is_in(&behind, after)
        && !others.iter().any(|exit| is_in(&behind, exit));
    is_final.then(|| [after].into_iter().chain(others).collect())
}
