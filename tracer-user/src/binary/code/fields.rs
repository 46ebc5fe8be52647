//! The variables and fields that a short function touches. A server has no types that we can read,
//! but its accessors give the offsets away.
//!
//! The instructions are read in the order of their addresses and no branch is followed, so a caller
//! must check what it learns here.

use super::{Abi, Effect, Flow, Instruction, Register};
use crate::binary::Binary;
use crate::binary::elf::SlotTarget;

const MOST_INSTRUCTIONS: usize = 400;
const MOST_STEPS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Root {
    /// The address 0 of the file.
    File,
    FirstArgument,
    ThreadPointer,
}

/// An address: the root plus the first offset, then the word there plus the second, and so on.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub root: Root,
    pub offsets: Vec<i64>,
}

impl Field {
    fn at(root: Root, offset: i64) -> Field {
        Field { root, offsets: vec![offset] }
    }

    fn plus(mut self, more: i64) -> Field {
        self.offsets.last_mut().into_iter().for_each(|last| *last = last.wrapping_add(more));
        self
    }

    /// Its offsets, if it starts at this root and has so many.
    pub fn from<const N: usize>(&self, root: Root) -> Option<[u64; N]> {
        let offsets: [i64; N] = self.offsets[..].try_into().ok()?;
        (self.root == root).then(|| offsets.map(|offset| offset as u64))
    }
}

pub struct Touch {
    pub field: Field,
    pub writes: bool,
    pub masks_with: Option<u32>,
}

struct Registers([Option<Field>; 32]);

impl Registers {
    fn sum(&self, base: Option<Register>, offset: i64) -> Option<Field> {
        match base {
            Some(base) => Some(self.0[usize::from(base)].clone()?.plus(offset)),
            None => Some(Field::at(Root::File, offset)),
        }
    }
}

impl Binary {
    /// What an exported function reads and writes, in order.
    pub fn touches(&self, function: &str) -> Vec<Touch> {
        self.follow(function).0
    }

    /// The address that it returns.
    pub fn returned(&self, function: &str) -> Option<Field> {
        self.follow(function).1
    }

    fn follow(&self, function: &str) -> (Vec<Touch>, Option<Field>) {
        let body = self.symbol_address(function).and_then(|start| self.body(start.0));
        let code = body.as_ref().map_or(&[][..], |body| body.from(body.start));
        let (abi, mut registers) = (Abi::of(self.arch()), Registers(Default::default()));
        registers.0[usize::from(abi.arguments[0])] = Some(Field::at(Root::FirstArgument, 0));
        let (mut touches, mut returned) = (Vec::new(), None);
        for instruction in code.iter().take(MOST_INSTRUCTIONS) {
            if instruction.flow == Flow::Return {
                // Both architectures return a value in their register 0.
                returned.get_or_insert(registers.0[0].clone());
            }
            touches.extend(self.step(instruction, abi, &mut registers));
        }
        (touches, returned.flatten())
    }

    fn step(&self, step: &Instruction, abi: &Abi, registers: &mut Registers) -> Option<Touch> {
        let touched = step.operand.and_then(|operand| {
            let mut field = registers.sum(operand.base, operand.offset.into())?;
            if operand.is_thread_local {
                field.root = Root::ThreadPointer;
            }
            Some((operand, field))
        });
        let sum = step.effects().find_map(|effect| match effect {
            Effect::Set { to, from, plus } => Some((to, registers.sum(from, plus))),
            _ => None,
        });
        let is_call = matches!(step.flow, Flow::Call(_));
        let lost = step.writes() | if is_call { abi.scratch } else { 0 };
        (0..32).filter(|at| lost >> at & 1 == 1).for_each(|at| registers.0[at] = None);
        let loaded = touched.as_ref().and_then(|(of, field)| Some((of.to?, self.word_at(field))));
        for (register, value) in sum.into_iter().chain(loaded) {
            registers.0[usize::from(register)] = value;
        }
        let (operand, field) = touched.filter(|(_, field)| !self.is_plumbing(field))?;
        Some(Touch { field, writes: operand.writes, masks_with: step.masks_with })
    }

    fn word_at(&self, field: &Field) -> Option<Field> {
        if let Some(variable) = self.variable_behind(field) {
            return Some(Field::at(Root::File, variable as i64));
        }
        let mut loaded = field.clone();
        loaded.offsets.extend((field.from(Root::ThreadPointer) != Some([0])).then_some(0));
        Some(loaded).filter(|loaded| loaded.offsets.len() <= MOST_STEPS)
    }

    /// A read that only finds the thread pointer, or a variable's address.
    fn is_plumbing(&self, field: &Field) -> bool {
        field.from(Root::ThreadPointer) == Some([0]) || self.variable_behind(field).is_some()
    }

    /// For a slot of the global offset table.
    fn variable_behind(&self, field: &Field) -> Option<u64> {
        let [slot] = field.from(Root::File)?;
        self.elf.section(".got").filter(|table| table.addresses().contains(&slot))?;
        match self.elf.slot_target(slot) {
            Some(SlotTarget::Symbol(name)) => Some(self.symbol_address(&name)?.0),
            _ => self.elf.pointer_at(slot),
        }
    }
}
