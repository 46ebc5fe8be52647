//! What code without a table tells about where its functions begin and end.

use crate::binary::code::{Abi, Effect, Flow, Instruction, Target, Values};
use rustc_hash::FxHashSet;
use std::ops::Range;

const MAX_PADDING_INSTRUCTIONS: usize = 16;
const MAX_LOOP_BYTES: u64 = 4096;
const FUNCTION_ALIGNMENT_BYTES: u64 = 16;
/// How long a chain of calls that ends in a fatal one is followed.
const MAX_FATAL_DEPTH: usize = 4;

#[derive(Default)]
pub struct Boundaries {
    /// Certain starts: symbols, and the targets of calls.
    pub called: FxHashSet<u64>,
    /// Likely starts: the code that some instruction takes the address of.
    pub pointed_to: FxHashSet<u64>,
    /// The targets of branches and of short jumps back, which lie inside functions.
    labels: FxHashSet<u64>,
    /// Functions that never return.
    fatal: FxHashSet<u64>,
    /// The starts of the functions that have a table, sorted.
    tabled: Vec<u64>,
    plt: Vec<Range<u64>>,
}

impl Boundaries {
    pub fn new(tabled: Vec<u64>, plt: &[Range<u64>]) -> Boundaries {
        Boundaries { tabled, plt: plt.into(), ..Boundaries::default() }
    }

    pub fn is_function(&self, address: u64) -> bool {
        self.called.contains(&address)
            || self.tabled.binary_search(&address).is_ok()
            || self.plt.iter().any(|plt| plt.contains(&address))
    }

    pub fn note_references(&mut self, code: &[Instruction], abi: &Abi) {
        let mut values = Values::UNKNOWN;
        for instruction in code {
            values = values.after(instruction, abi);
            match (instruction.flow, instruction.effects().next()) {
                (Flow::Call(Target::Direct(start)), _) => self.called.extend([start]),
                (Flow::Branch(head), _) => self.labels.extend([head]),
                (Flow::Jump(Target::Direct(head)), _)
                    if instruction.address.wrapping_sub(head) < MAX_LOOP_BYTES =>
                {
                    self.labels.extend([head])
                }
                // A whole page is only the first half of an arm64 address.
                (_, Some(Effect::Set { to, .. })) => {
                    self.pointed_to
                        .extend(values.constant(to).filter(|address| address & 0xfff != 0));
                }
                _ => {}
            }
        }
    }

    pub fn note_fatal(&mut self, stretches: &[&[Instruction]]) {
        for _ in 0..MAX_FATAL_DEPTH {
            let fatal = stretches.iter().filter(|code| self.has_no_way_out(code));
            let starts: Vec<u64> = fatal.map(|code| code[0].address).collect();
            self.fatal.extend(starts);
        }
    }

    /// Of the first function in `code`, which ends where nothing leads further.
    fn has_no_way_out(&self, code: &[Instruction]) -> bool {
        let mut furthest = 0;
        for (index, instruction) in code.iter().enumerate() {
            let goes_on = match (instruction.flow, instruction.jump_target()) {
                (_, Some(target)) if target >= code[0].address => {
                    furthest = furthest.max(target);
                    instruction.falls_through()
                }
                (Flow::Call(_), _) => self.return_point(code, index).is_some(),
                (Flow::Next | Flow::SystemCall, _) => true,
                (Flow::Stop, _) => false,
                _ => return false,
            };
            if !goes_on && furthest <= instruction.address {
                return true;
            }
        }
        false
    }

    /// The first real instruction after a call, unless the call seems not to return.
    pub fn return_point(&self, code: &[Instruction], call: usize) -> Option<usize> {
        if matches!(code[call].flow, Flow::Call(Target::Direct(to)) if self.fatal.contains(&to)) {
            return None;
        }
        let mut following = (call + 1..code.len()).take(MAX_PADDING_INSTRUCTIONS);
        let next = following.find(|next| !code[*next].is_padding)?;
        let address = code[next].address;
        // A compiler aligns only what is jumped to, and functions.
        let is_aligned = next > call + 1 && address.is_multiple_of(FUNCTION_ALIGNMENT_BYTES);
        let begins_function =
            self.pointed_to.contains(&address) || (is_aligned && !self.labels.contains(&address));
        (!begins_function).then_some(next)
    }
}
