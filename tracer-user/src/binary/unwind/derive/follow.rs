//! Follows every path through a stretch of code, to learn the frame at each instruction.

use super::boundaries::Boundaries;
use super::frame::Frame;
use crate::binary::code::{Abi, Flow, Instruction, Target};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// How often one function is tried again, each time with one more call known not to return.
const MAX_ATTEMPTS: usize = 8;
const MAX_STEPS_PER_INSTRUCTION: usize = 8;
const MAX_SWITCH_FRAMES: usize = 3;

/// Code that one function begins, and that other functions may share.
pub struct Stretch<'a> {
    code: &'a [Instruction],
    abi: &'a Abi,
    boundaries: &'a Boundaries,
    /// No stretch can use up the time of the others.
    steps_left: usize,
    /// Instructions that the call before them never returns to.
    cut_off: BTreeSet<usize>,
    pub frames: Vec<Option<Frame>>,
    pub functions: Vec<Range<u64>>,
}

/// What following the paths from one instruction has found.
#[derive(Default)]
struct Trail {
    frames: BTreeMap<usize, Frame>,
    /// A path returned with the stack in balance, or joined known code in agreement with it.
    is_confirmed: bool,
    switches: Vec<Frame>,
    /// The instructions that it reached by returning from a call.
    after_calls: BTreeSet<usize>,
    contradiction_at: Option<usize>,
}

impl<'a> Stretch<'a> {
    pub fn new(code: &'a [Instruction], abi: &'a Abi, boundaries: &'a Boundaries) -> Self {
        let steps_left = (code.len() + 16) * MAX_STEPS_PER_INSTRUCTION;
        let (cut_off, frames) = (BTreeSet::new(), vec![None; code.len()]);
        Stretch { code, abi, boundaries, steps_left, cut_off, frames, functions: Vec::new() }
    }

    /// Code that no known start leads to is a case of the last switch, or another function.
    /// Either guess is kept only if the code bears it out.
    pub fn explore(&mut self) {
        let mut switches: Vec<Frame> = Vec::new();
        let mut may_begin = true;
        for (index, instruction) in self.code.iter().enumerate() {
            let is_called = self.boundaries.called.contains(&instruction.address);
            if instruction.is_padding && !is_called {
                continue;
            }
            let is_pointed_to = self.boundaries.pointed_to.contains(&instruction.address);
            let is_new = (may_begin || is_pointed_to) && self.frames[index].is_none();
            may_begin = !instruction.falls_through() || matches!(instruction.flow, Flow::Call(_));
            if !is_new {
                continue;
            }
            let mut cases = switches.iter().filter_map(|frame| self.try_from(index, *frame));
            if let Some(case) = cases.find(|case| case.is_confirmed) {
                let end = self.accept(&case);
                self.functions.last_mut().into_iter().for_each(|last| last.end = last.end.max(end));
            } else if let Some(trail) = self.try_from(index, Frame::at_entry(self.abi))
                && (trail.is_confirmed || is_called || (is_pointed_to && switches.is_empty()))
            {
                let end = self.accept(&trail);
                self.functions.push(instruction.address..end);
                switches = trail.switches;
            }
        }
    }

    /// Returns where the trail's code ends.
    fn accept(&mut self, trail: &Trail) -> u64 {
        trail.frames.iter().for_each(|(index, frame)| self.frames[*index] = Some(*frame));
        trail.frames.last_key_value().map_or(0, |(index, _)| self.code[*index].end())
    }

    /// A contradiction usually means that a path ran on after a call that never returns.
    fn try_from(&mut self, start: usize, frame: Frame) -> Option<Trail> {
        let mut cuts = Vec::new();
        for _ in 0..MAX_ATTEMPTS {
            let trail = self.follow(start, frame);
            let Some(at) = trail.contradiction_at else { return Some(trail) };
            let mut begins_function = |index: &usize| {
                let fresh = self.follow(*index, Frame::at_entry(self.abi));
                fresh.is_confirmed && fresh.contradiction_at.is_none()
            };
            let culprit = trail.after_calls.get(&at).copied();
            let Some(cut) =
                culprit.or_else(|| trail.after_calls.iter().copied().find(&mut begins_function))
            else {
                break;
            };
            self.cut_off.insert(cut);
            cuts.push(cut);
        }
        self.cut_off.retain(|cut| !cuts.contains(cut));
        None
    }

    fn follow(&mut self, start: usize, frame: Frame) -> Trail {
        let mut trail = Trail::default();
        trail.frames.insert(start, frame);
        let mut pending = BTreeSet::from([start]);
        while let Some(index) = pending.pop_first() {
            let outcome = self.steps_left.checked_sub(1).ok_or(index).and_then(|left| {
                self.steps_left = left;
                self.step(index, &mut trail, &mut pending)
            });
            if let Err(at) = outcome {
                trail.contradiction_at = Some(at);
                break;
            }
        }
        trail
    }

    /// An error holds the instruction at which the paths contradict each other.
    fn step(
        &self,
        index: usize,
        trail: &mut Trail,
        pending: &mut BTreeSet<usize>,
    ) -> Result<(), usize> {
        let instruction = &self.code[index];
        let frame = trail.frames[&index].after(instruction, self.abi);
        let balance = frame.is_balanced(self.abi);
        let mut next = [None, None];
        let mut leaves = instruction.flow == Flow::Return;
        match instruction.flow {
            Flow::Invalid => return Err(index),
            Flow::Jump(Target::Computed)
                if trail.switches.len() < MAX_SWITCH_FRAMES && !trail.switches.contains(&frame) =>
            {
                trail.switches.push(frame);
            }
            Flow::Call(_) => {
                next[0] = self
                    .boundaries
                    .return_point(self.code, index)
                    .filter(|next| !self.cut_off.contains(next));
                trail.after_calls.extend(next[0]);
            }
            _ if instruction.falls_through() => {
                next[0] = Some(index + 1).filter(|next| *next < self.code.len())
            }
            _ => {}
        }
        if let Some(target) = instruction.jump_target() {
            match self.code.binary_search_by_key(&target, |instruction| instruction.address) {
                Ok(target) => next[1] = Some(target),
                Err(_) => leaves = self.boundaries.is_function(target),
            }
        }
        if leaves && balance == Some(false) {
            return Err(index);
        }
        // A computed jump after a frame was built and taken down again is a tail call.
        leaves |= instruction.flow == Flow::Jump(Target::Computed) && !trail.after_calls.is_empty();
        trail.is_confirmed |= leaves && balance == Some(true);
        for next in next.into_iter().flatten() {
            if let Some(known) = self.frames[next] {
                known.meet(frame).ok_or(next)?;
                trail.is_confirmed |= balance.is_some() && known.is_balanced(self.abi).is_some();
                continue;
            }
            let old = trail.frames.get(&next).copied();
            let new = old.map_or(Some(frame), |old| old.meet(frame)).ok_or(next)?;
            if old != Some(new) {
                trail.frames.insert(next, new);
                pending.insert(next);
            }
        }
        Ok(())
    }
}
