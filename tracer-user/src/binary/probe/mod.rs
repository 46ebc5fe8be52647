//! Where uprobes can go. A probe inside an instruction corrupts the target, so every site is
//! an instruction of a function that decoded from its first byte to its last.

mod calls;
mod entry;
mod exits;
mod timed;

pub use calls::CallProbes;

use super::code::{Flow, Instruction, Target};
use super::{Binary, ElfAddress, FileOffset};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProbeSite {
    pub address: ElfAddress,
    pub offset: FileOffset,
    /// The kernel emulates the instruction, which costs a fraction of single-stepping it.
    pub emulated: bool,
    /// Where the thread goes on after the instruction. Empty for a return.
    pub resumes_at: Vec<ElfAddress>,
    /// Only among [`Binary::exits`]: the site is a tail jump to `memset` or `memcpy`, as at the
    /// end of `calloc`. The result is then in the first argument's register.
    pub result_in_first_argument: bool,
}

/// Every call passes `entry` once, with its first three arguments intact, and then one exit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TimedFunction {
    pub name: &'static str,
    pub start: ElfAddress,
    pub entry: ProbeSite,
    pub exits: Vec<ProbeSite>,
}

impl Binary {
    pub(in crate::binary) fn site(&self, instruction: &Instruction) -> Option<ProbeSite> {
        let resumes_at = match instruction.flow {
            Flow::Call(Target::Direct(callee)) => vec![ElfAddress(callee)],
            Flow::Call(_) => Vec::new(),
            _ => instruction.successors().map(ElfAddress).collect(),
        };
        instruction.probeable.then_some(ProbeSite {
            address: ElfAddress(instruction.address),
            offset: FileOffset(self.elf.offset_of(instruction.address)?),
            emulated: instruction.emulated,
            resumes_at,
            result_in_first_argument: false,
        })
    }
}
