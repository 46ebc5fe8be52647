//! How far below its frame pointer one function reaches.
//!
//! The verifier takes the lowest byte that a load, a store or a helper touches, through r10 or any
//! pointer made from it. It skips branches that it proves dead, which differ from kernel to kernel.
//! Here every branch counts.

use super::code::{Instruction, opcode};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

const FRAME_POINTER: u8 = 10;
/// No kernel accepts a frame nearly this large, so a loop that gets here has no bound that we can see.
const FARTHEST_BYTES: i64 = 4096;

/// The low three bits of an opcode.
mod class {
    pub const LOAD: u8 = 1;
    pub const STORE_CONSTANT: u8 = 2;
    pub const STORE: u8 = 3;
    pub const JUMP: u8 = 5;
    pub const JUMP_32: u8 = 6;
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Register(u8),
    /// A word of the frame, by its offset.
    Spill(i64),
}

/// The places that may point into the frame, each with the lowest offset that it may have.
#[derive(Clone)]
struct Pointers(BTreeMap<Place, i64>);

impl Pointers {
    fn register(&self, number: u8) -> Option<i64> {
        self.0.get(&Place::Register(number)).copied()
    }

    fn set(&mut self, place: Place, offset: Option<i64>) {
        match offset {
            Some(offset) => self.0.insert(place, offset),
            None => self.0.remove(&place),
        };
    }

    /// Takes in what another path knows. True if that was news.
    fn join(&mut self, other: &Self) -> bool {
        let mut has_changed = false;
        for (&place, &offset) in &other.0 {
            if self.0.get(&place).is_none_or(|&known| offset < known) {
                self.0.insert(place, offset);
                has_changed = true;
            }
        }
        has_changed
    }

    /// Runs one instruction, and gives the lowest offset that it touches.
    fn step(&mut self, instruction: Instruction) -> Result<Option<i64>> {
        let (destination, source) =
            (self.register(instruction.destination), self.register(instruction.source));
        let address = |base: Option<i64>| Some(base? + i64::from(instruction.offset));
        let constant = i64::from(instruction.constant);
        let mut touched = None;
        let result = match (instruction.opcode, instruction.opcode & 7) {
            (opcode::CALL, _) => {
                // A callee is taken to use a buffer from its pointer upwards.
                let touched = (1..=5).filter_map(|argument| self.register(argument)).min();
                (0..=5).for_each(|clobbered| self.set(Place::Register(clobbered), None));
                return Ok(touched);
            }
            (code, class::STORE | class::STORE_CONSTANT) => {
                if let Some(offset) = address(destination) {
                    self.set(Place::Spill(offset), source.filter(|_| code == opcode::STORE_WORD));
                }
                return Ok(address(destination));
            }
            (0, _) | (_, class::JUMP | class::JUMP_32) => return Ok(None),
            (code, class::LOAD) => {
                touched = address(source);
                let word = touched.filter(|_| code == opcode::LOAD_WORD);
                word.and_then(|offset| self.0.get(&Place::Spill(offset)).copied())
            }
            (opcode::MOVE, _) => source,
            (opcode::ADD_CONSTANT, _) => destination.map(|offset| offset + constant),
            (opcode::SUBTRACT_CONSTANT, _) => destination.map(|offset| offset - constant),
            // The other term is an index into an array, and so not negative.
            (opcode::ADD, _) => destination.or(source),
            (opcode::SUBTRACT, _) => {
                let is_bounded = destination.is_none() || source.is_some();
                ensure!(is_bounded, "it subtracts a variable from a pointer to the stack");
                None
            }
            _ => None,
        };
        let is_bounded = result.is_none_or(|offset| offset >= -FARTHEST_BYTES);
        ensure!(is_bounded, "it moves a pointer down the stack without a known end");
        self.set(Place::Register(instruction.destination), result);
        Ok(touched)
    }
}

/// Where control may go, counted from the next instruction.
fn successors(instruction: Instruction) -> Vec<isize> {
    match (instruction.opcode, instruction.opcode & 7) {
        (opcode::EXIT, _) => vec![],
        (opcode::CALL, _) => vec![0],
        (opcode::JUMP, _) => vec![instruction.offset.into()],
        (opcode::LONG_JUMP, _) => vec![instruction.constant as isize],
        (_, class::JUMP | class::JUMP_32) => vec![0, instruction.offset.into()],
        _ => vec![0],
    }
}

pub fn depth_bytes(instructions: &[Instruction]) -> Result<u32> {
    let entry = Pointers([(Place::Register(FRAME_POINTER), 0)].into());
    let mut before = BTreeMap::from([(0, entry)]);
    let (mut pending, mut lowest) = (vec![0_usize], 0);
    while let Some(at) = pending.pop() {
        let instruction = *instructions.get(at).context("it jumps or runs out of its code")?;
        let mut pointers = before[&at].clone();
        lowest = lowest.min(pointers.step(instruction)?.unwrap_or(0));
        for distance in successors(instruction) {
            let next = at.wrapping_add_signed(distance + 1);
            let is_new = !before.contains_key(&next);
            if before.entry(next).or_insert_with(|| pointers.clone()).join(&pointers) || is_new {
                pending.push(next);
            }
        }
    }
    Ok(lowest.unsigned_abs().try_into()?)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    const JUMP_IF_ZERO: u8 = 0x15;
    const MOVE_CONSTANT: u8 = 0xb7;

    fn op(opcode: u8, destination: u8, source: u8, offset: i16, constant: i32) -> Instruction {
        Instruction { opcode, destination, source, offset, constant }
    }

    pub fn store(base: u8, offset: i16) -> Instruction {
        op(opcode::STORE_WORD, base, 0, offset, 0)
    }

    pub fn exit() -> Instruction {
        op(opcode::EXIT, 0, 0, 0, 0)
    }

    fn add(register: u8, constant: i32) -> Instruction {
        op(opcode::ADD_CONSTANT, register, 0, 0, constant)
    }

    fn frame_pointer_into(register: u8) -> Instruction {
        op(opcode::MOVE, register, FRAME_POINTER, 0, 0)
    }

    fn call_helper() -> Instruction {
        op(opcode::CALL, 0, 0, 0, 1)
    }

    fn depth(body: &[Instruction]) -> Result<u32> {
        depth_bytes(&[body, &[exit()]].concat())
    }

    #[test]
    fn the_lowest_access_through_the_frame_pointer_counts() {
        assert_eq!(depth(&[]).unwrap(), 0);
        assert_eq!(depth(&[store(10, -8), store(10, -40), store(1, -80)]).unwrap(), 40);
        assert_eq!(depth(&[op(opcode::LOAD_WORD, 1, 10, -24, 0)]).unwrap(), 24);
    }

    #[test]
    fn a_buffer_that_only_a_helper_writes_counts() {
        assert_eq!(depth(&[frame_pointer_into(1), add(1, -128), call_helper()]).unwrap(), 128);
    }

    #[test]
    fn a_pointer_is_followed_through_an_index_and_a_spill() {
        let body = [
            frame_pointer_into(1),
            add(1, -64),
            op(opcode::ADD, 2, 1, 0, 0),
            op(opcode::STORE_WORD, 10, 2, -8, 0),
            call_helper(),
            op(opcode::LOAD_WORD, 3, 10, -8, 0),
            store(3, -16),
        ];
        assert_eq!(depth(&body).unwrap(), 80);
    }

    #[test]
    fn a_register_that_is_overwritten_is_no_pointer() {
        let overwritten = op(MOVE_CONSTANT, 6, 0, 0, 0);
        assert_eq!(depth(&[frame_pointer_into(6), overwritten, store(6, -64)]).unwrap(), 0);
        assert_eq!(depth(&[frame_pointer_into(1), call_helper(), store(1, -64)]).unwrap(), 0);
        assert_eq!(depth(&[frame_pointer_into(6), call_helper(), store(6, -64)]).unwrap(), 64);
    }

    #[test]
    fn the_lower_of_two_paths_counts() {
        for (skipped, expected) in [(-32, 104), (32, 72)] {
            let skip = op(JUMP_IF_ZERO, 2, 0, 1, 0);
            let body = [frame_pointer_into(1), add(1, -64), skip, add(1, skipped), store(1, -8)];
            assert_eq!(depth(&body).unwrap(), expected);
        }
    }

    #[test]
    fn a_depth_without_a_known_bound_is_an_error() {
        let walk = |step| {
            let again = op(JUMP_IF_ZERO, 2, 0, -3, 0);
            depth(&[frame_pointer_into(1), add(1, -64), store(1, 0), add(1, step), again])
        };
        assert_eq!(walk(8).unwrap(), 64);
        assert!(walk(-8).is_err());
        assert!(depth(&[frame_pointer_into(1), op(opcode::SUBTRACT, 1, 2, 0, 0)]).is_err());
        assert!(depth(&[op(opcode::JUMP, 0, 0, 5, 0)]).is_err());
    }
}
