//! The cheapest place at which to see each call of a function.

use super::ProbeSite;
use crate::binary::Binary;
use crate::binary::code::{Abi, Body, Flow, Instruction};
use stalltrace_common::rule::RuleKind;

const MAX_INSTRUCTIONS_BEFORE_SITE: usize = 32;
const MAX_INSTRUCTIONS_BEFORE_TRAP_TIMER: usize = 8;

impl Body {
    /// The instructions that run once each time that the one at `address` does, that one first.
    pub(in crate::binary) fn straight_from(
        &self,
        address: u64,
    ) -> impl Iterator<Item = &Instruction> {
        let mut goes_on = true;
        self.from(address).iter().take_while(move |instruction| {
            let is_reached = goes_on
                && (instruction.address == address || !self.is_jump_target(instruction.address));
            goes_on = instruction.flow == Flow::Next;
            is_reached
        })
    }
}

impl Binary {
    /// The first emulated instruction from `start` on at which that many arguments are still
    /// intact, or else the one at `start`.
    pub(in crate::binary) fn entry_site(
        &self,
        body: &Body,
        start: u64,
        arguments: usize,
    ) -> Option<ProbeSite> {
        let needed = Abi::of(self.arch()).argument_mask(arguments);
        let is_usable = |instruction: &Instruction| {
            instruction.emulated
                && instruction.flow != Flow::Return
                && self.unwinds_as_well(instruction.address, start)
        };
        let mut straight = body.straight_from(start).take(MAX_INSTRUCTIONS_BEFORE_SITE);
        let last = straight
            .find(|instruction| is_usable(instruction) || instruction.writes() & needed != 0);
        self.site(last.filter(|last| is_usable(last)).or(body.from(start).first())?)
    }

    /// A frame that is being realigned has no rule for a few instructions.
    fn unwinds_as_well(&self, address: u64, start: u64) -> bool {
        let has_rule = |address| {
            let rule = self.rule_at(address);
            !rule.is(RuleKind::Gap) && !rule.is(RuleKind::Unsupported)
        };
        has_rule(address) || !has_rule(start)
    }

    /// A second emulated instruction that always runs just after `site`, and only then.
    pub(in crate::binary) fn trap_timer_site(
        &self,
        body: &Body,
        site: &ProbeSite,
    ) -> Option<ProbeSite> {
        let mut following =
            body.straight_from(site.address.0).skip(1).take(MAX_INSTRUCTIONS_BEFORE_TRAP_TIMER);
        // A return may carry a probe of its own.
        let trap_timer = following.find(|next| {
            next.emulated && matches!(next.flow, Flow::Next | Flow::Branch(_) | Flow::Call(_))
        });
        self.site(trap_timer.filter(|_| site.emulated)?)
    }
}
