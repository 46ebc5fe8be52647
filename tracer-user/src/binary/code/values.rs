//! What is known of the registers at each instruction of a function, on every path to it.

use super::{Abi, Body, Effect, Flow, Instruction, Register};

/// Beyond this, nothing is known. It bounds the memory that one function takes.
const MAX_INSTRUCTIONS: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value {
    Unknown,
    Constant(u64),
    /// The word that was at this address.
    LoadedFrom(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Values([Value; 32]);

impl Values {
    pub const UNKNOWN: Values = Values([Value::Unknown; 32]);

    pub fn get(&self, register: Register) -> Value {
        self.0[usize::from(register)]
    }

    pub fn constant(&self, register: Register) -> Option<u64> {
        match self.get(register) {
            Value::Constant(value) => Some(value),
            _ => None,
        }
    }

    fn sum(&self, register: Option<Register>, plus: i64) -> Option<u64> {
        Some(
            register.map_or(Some(0), |register| self.constant(register))?.wrapping_add_signed(plus),
        )
    }

    pub fn after(mut self, instruction: &Instruction, abi: &Abi) -> Values {
        for effect in instruction.effects() {
            let (to, value) = match effect {
                Effect::Set { to, from: Some(from), plus: 0 } => (to, Some(self.get(from))),
                Effect::Set { to, from, plus } => (to, self.sum(from, plus).map(Value::Constant)),
                Effect::Load { to, base, offset } => {
                    (to, self.sum(base, offset).map(Value::LoadedFrom))
                }
                Effect::Store { .. } => continue,
            };
            self.0[usize::from(to)] = value.unwrap_or(Value::Unknown);
        }
        let is_call = matches!(instruction.flow, Flow::Call(_));
        let mut lost = instruction.clobbers | if is_call { abi.scratch } else { 0 };
        while lost != 0 {
            self.0[lost.trailing_zeros() as usize] = Value::Unknown;
            lost &= lost - 1;
        }
        self
    }

    /// Keeps what both agree on, and says whether that is less than before.
    fn meet(&mut self, other: &Values) -> bool {
        let mut changed = false;
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            if mine != theirs && *mine != Value::Unknown {
                (*mine, changed) = (Value::Unknown, true);
            }
        }
        changed
    }
}

impl Body {
    /// Each instruction, with the registers as they are before it. No path goes on after a
    /// call that `never_returns`.
    pub fn values(
        &self,
        abi: &Abi,
        never_returns: impl Fn(&Instruction) -> bool,
    ) -> impl Iterator<Item = (&Instruction, Values)> {
        let all = &self.instructions;
        let mut before = vec![None; if all.len() > MAX_INSTRUCTIONS { 0 } else { all.len() }];
        // The entry comes first. What it does not reach is a case of a switch, or a handler.
        for seed in self.index_of(self.start).into_iter().chain(0..all.len()) {
            if !matches!(before.get(seed), Some(None))
                || (all[seed].is_padding && all[seed].address != self.start)
            {
                continue;
            }
            before[seed] = Some(Values::UNKNOWN);
            let mut pending = std::collections::BTreeSet::from([seed]);
            while let Some(index) = pending.pop_first() {
                let instruction = &all[index];
                if matches!(instruction.flow, Flow::Call(_)) && never_returns(instruction) {
                    continue;
                }
                let after = before[index].unwrap_or(Values::UNKNOWN).after(instruction, abi);
                for next in instruction.successors().filter_map(|address| self.index_of(address)) {
                    let is_new = before[next].is_none();
                    if before[next].get_or_insert(after).meet(&after) || is_new {
                        pending.insert(next);
                    }
                }
            }
        }
        let known = before.into_iter().chain(std::iter::repeat(None));
        all.iter().zip(known.map(|values| values.unwrap_or(Values::UNKNOWN)))
    }
}
