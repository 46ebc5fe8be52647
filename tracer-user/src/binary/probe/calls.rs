//! The probes that show each call and return of any function.

use super::ProbeSite;
use crate::binary::code::{Body, Flow, Target};
use crate::binary::{Binary, ElfAddress};

/// How far into a Go function its checks for stack space reach.
const GO_PROLOGUE_INSTRUCTIONS: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallProbes {
    /// In a function of one instruction, this is also its return or its tail jump.
    pub entry: ProbeSite,
    pub returns: Vec<ProbeSite>,
    /// The unconditional jumps that leave the function.
    pub tail_jumps: Vec<ProbeSite>,
}

impl Binary {
    /// `None` if the function does not decode without doubt, or if no instruction of it runs
    /// exactly once for each call.
    pub fn call_probes(&self, start: ElfAddress) -> Option<CallProbes> {
        let body = self.body(start.0)?;
        let first = match body.is_jump_target(start.0) {
            false => start.0,
            true if self.go_function(start.0).is_some() => after_stack_check(&body)?,
            true => return None,
        };
        let entry = self.entry_site(&body, first, 0)?;
        let (mut returns, mut tail_jumps) = (Vec::new(), Vec::new());
        for instruction in &body.instructions {
            match instruction.flow {
                Flow::Return => returns.push(self.site(instruction)?),
                // A computed jump may be a switch. If it does leave, the end is inferred.
                Flow::Jump(Target::Direct(_) | Target::Slot(_))
                    if self.tail_target(&body, instruction).is_some() =>
                {
                    tail_jumps.push(self.site(instruction)?);
                }
                _ => {}
            }
        }
        // Where it can be helped, no instruction carries two probes.
        let is_shared = tail_jumps.contains(&entry);
        let entry = if is_shared { self.site(body.from(first).first()?)? } else { entry };
        Some(CallProbes { entry, returns, tail_jumps })
    }
}

/// A Go function that lacks stack space, or is asked to yield, calls the runtime and then
/// starts again. Only what follows that check runs once.
fn after_stack_check(body: &Body) -> Option<u64> {
    let restarts = |address| {
        let mut rest = body.from(address).iter();
        let leaving = rest.find(|i| !matches!(i.flow, Flow::Next | Flow::Call(_)));
        leaving.is_some_and(|i| i.flow == Flow::Jump(Target::Direct(body.start)))
    };
    let prologue = body.from(body.start).iter().take(GO_PROLOGUE_INSTRUCTIONS);
    let check = prologue.rev().find(|i| matches!(i.flow, Flow::Branch(to) if restarts(to)))?;
    let runs_again = body.is_jump_target(check.end())
        || body.reached_from([check.end()], |i| matches!(i.flow, Flow::Call(_)))
            [body.index_of(body.start)?];
    (!runs_again).then(|| check.end())
}
