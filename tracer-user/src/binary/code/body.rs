//! The instructions of one function, with the pieces that the compiler moved out of it.

use super::{Flow, Instruction, Target, decode};
use crate::binary::Binary;
use crate::binary::unwind::is_frameless;
use stalltrace_common::rule::RuleKind;
use std::ops::Range;

const MAX_BODY_BYTES: u64 = 256 << 10;
const MAX_FRAMELESS_PART_BYTES: u64 = 1024;
const MAX_PARTS: usize = 64;
/// How many different places outside itself a function may jump to.
const MAX_OUTSIDE_TARGETS: usize = 256;

pub struct Body {
    pub start: u64,
    /// The first is the one that is entered.
    pub parts: Vec<Range<u64>>,
    /// Sorted by address.
    pub instructions: Vec<Instruction>,
}

impl Body {
    pub fn index_of(&self, address: u64) -> Option<usize> {
        self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }

    pub fn contains(&self, address: u64) -> bool {
        self.parts.iter().any(|part| part.contains(&address))
    }

    pub fn size_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.end - part.start).sum()
    }

    pub fn is_jump_target(&self, address: u64) -> bool {
        self.instructions.iter().any(|instruction| instruction.jump_target() == Some(address))
    }

    /// The instructions from `address` on, in the order of the file.
    pub fn from(&self, address: u64) -> &[Instruction] {
        self.index_of(address).map_or(&[], |index| &self.instructions[index..])
    }

    /// Which instructions some path from `starts` reaches.
    pub fn reached_from(
        &self,
        starts: impl IntoIterator<Item = u64>,
        stops: impl Fn(&Instruction) -> bool,
    ) -> Vec<bool> {
        let mut reached = vec![false; self.instructions.len()];
        let mut pending: Vec<u64> = starts.into_iter().collect();
        while let Some(address) = pending.pop() {
            if let Some(index) = self.index_of(address)
                && !std::mem::replace(&mut reached[index], true)
                && !stops(&self.instructions[index])
            {
                pending.extend(self.instructions[index].successors());
            }
        }
        reached
    }

    /// Data among the code would put the sweep out of step, and jumps inside its instructions.
    fn is_consistent(&self) -> bool {
        let targets = self.instructions.iter().filter_map(Instruction::jump_target);
        let mut inside = targets.filter(|target| self.contains(*target));
        inside.all(|target| self.index_of(target).is_some())
    }

    /// Only a switch or an exception leads to code that no jump names. Elsewhere it may be data.
    fn drop_unreachable(&mut self) {
        let hides_paths =
            |i: &Instruction| matches!(i.flow, Flow::Jump(Target::Computed) | Flow::Call(_));
        let reached = self.reached_from([self.start], |_| false);
        if !self.instructions.iter().zip(&reached).any(|(i, reached)| *reached && hides_paths(i)) {
            let mut reached = reached.into_iter();
            self.instructions.retain(|_| reached.next() == Some(true));
        }
    }
}

impl Binary {
    /// The function that starts at `start`. `None` unless all of it decodes without doubt.
    pub fn body(&self, start: u64) -> Option<Body> {
        let first = self.extent_at(start).filter(|extent| extent.start == start)?;
        let mut body = Body { start, instructions: self.sweep(&first)?, parts: vec![first] };
        let mut tail_calls = Vec::new();
        let mut next = 0;
        while let Some(instruction) = body.instructions.get(next) {
            next += 1;
            let Some(target) = instruction.jump_target() else { continue };
            if body.contains(target) || tail_calls.contains(&target) {
                continue;
            }
            match self.cold_part(&body, target) {
                Some(part)
                    if body.parts.len() < MAX_PARTS && body.size_bytes() < MAX_BODY_BYTES =>
                {
                    body.instructions.extend(self.sweep(&part)?);
                    body.parts.push(part);
                }
                None if tail_calls.len() < MAX_OUTSIDE_TARGETS => tail_calls.push(target),
                _ => return None,
            }
        }
        body.instructions.sort_by_key(|instruction| instruction.address);
        body.drop_unreachable();
        let mut all = body.instructions.iter();
        let is_sound = all.all(|instruction| instruction.flow != Flow::Invalid)
            && body.instructions.is_sorted_by(|a, b| a.end() <= b.address)
            && body.is_consistent();
        is_sound.then_some(body)
    }

    fn sweep(&self, range: &Range<u64>) -> Option<Vec<Instruction>> {
        let size_bytes = range.end - range.start;
        if size_bytes > MAX_BODY_BYTES || !self.elf.is_code(range.start) {
            return None;
        }
        let bytes = self.elf.read_at(range.start, size_bytes)?;
        (bytes.len() as u64 == size_bytes)
            .then(|| decode(self.arch(), &bytes, range.start).collect())
    }

    /// The piece of `body` that a jump to `target` enters, unless the jump is a tail call.
    fn cold_part(&self, body: &Body, target: u64) -> Option<Range<u64>> {
        if self.is_in_plt(target) {
            return None;
        }
        let part = self.extent_at(target)?;
        if self.go_function(target).is_some() {
            return None;
        }
        if self.unwind().rejoin_address(target).is_some() {
            return Some(part);
        }
        if let Some(symbol) = self.symbols().function_starting_at(part.start) {
            return self.symbols().is_cold_part(symbol).then_some(part);
        }
        let rule = self.rule_at(target);
        let has_frame =
            !is_frameless(self.arch(), rule) && !rule.is(RuleKind::Gap) && !rule.is(RuleKind::Root);
        let jumps_back = || {
            let is_small = part.end - part.start <= MAX_FRAMELESS_PART_BYTES;
            let instructions = is_small.then(|| self.sweep(&part)).flatten().unwrap_or_default();
            let mut targets = instructions.iter().filter_map(Instruction::jump_target);
            targets.any(|target| target != body.start && body.contains(target))
        };
        (has_frame || target != part.start || jumps_back()).then_some(part)
    }
}
