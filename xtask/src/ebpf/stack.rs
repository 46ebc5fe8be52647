//! Each program's use of the stack, as the verifier of Linux 5.10 adds it up: the frames of the
//! deepest chain of calls, whether or not that chain can run.

use super::code::{self, Function};
use super::frame;
use anyhow::{Context, Result, ensure};
use std::cmp::Reverse;
use std::fmt;

const LIMIT_BYTES: u32 = 512;
const MOST_FRAMES: usize = 8;
/// Each frame is rounded up to a multiple of this, and an empty one takes as much.
const GRAIN_BYTES: u32 = 32;
/// With less, one more spilled register anywhere in the chain can make the kernel refuse it.
const SPARE_BYTES: u32 = 32;
const TABLE_COLUMNS: usize = 100;

#[derive(Clone)]
struct Frame {
    function: String,
    depth_bytes: u32,
}

impl Frame {
    fn rounded_bytes(&self) -> u32 {
        self.depth_bytes.max(1).next_multiple_of(GRAIN_BYTES)
    }
}

/// A function's frame, and then those of its deepest calls.
#[derive(Default)]
struct Chain(Vec<Frame>);

impl Chain {
    fn deepest(
        functions: &[Function],
        frames: &[Frame],
        at: usize,
        callers: usize,
    ) -> Result<Self> {
        let Function { name, callees, .. } = &functions[at];
        // This also ends a recursion, which the verifier refuses too.
        ensure!(callers < MOST_FRAMES, "calls of {name} nest more than {MOST_FRAMES} frames deep");
        let mut deepest = Self::default();
        for &callee in callees {
            let chain = Self::deepest(functions, frames, callee, callers + 1)?;
            if chain.bytes() > deepest.bytes() {
                deepest = chain;
            }
        }
        deepest.0.insert(0, frames[at].clone());
        Ok(deepest)
    }

    fn bytes(&self) -> u32 {
        self.0.iter().map(Frame::rounded_bytes).sum()
    }

    fn program(&self) -> &str {
        &self.0[0].function
    }

    /// Without the program's name, so that programs which are alike can share it.
    fn sum(&self) -> String {
        let calls = self.0[1..].iter().map(|f| format!(" + {} {}", f.function, f.rounded_bytes()));
        format!("{}{}", self.0[0].rounded_bytes(), calls.collect::<String>())
    }
}

/// The chains of an object's programs, the deepest first. It displays as a table.
pub struct StackUse(Vec<Chain>);

impl StackUse {
    pub fn of_object(object: &[u8]) -> Result<Self> {
        Self::of(&code::functions(object)?)
    }

    fn of(functions: &[Function]) -> Result<Self> {
        let frame = |Function { name, instructions, .. }: &Function| {
            let depth_bytes = frame::depth_bytes(instructions)
                .with_context(|| format!("cannot measure the frame of {name}"))?;
            Ok(Frame { function: name.clone(), depth_bytes })
        };
        let frames = functions.iter().map(frame).collect::<Result<Vec<_>>>()?;
        let programs = (0..functions.len()).filter(|&at| functions[at].is_program);
        let chains = programs.map(|at| Chain::deepest(functions, &frames, at, 0));
        let mut chains = chains.collect::<Result<Vec<_>>>()?;
        ensure!(!chains.is_empty(), "it has no programs");
        chains.sort_by_cached_key(|c| (Reverse(c.bytes()), c.sum(), c.program().to_owned()));
        Ok(Self(chains))
    }

    /// A sentence for each program with too little to spare. It has the frames before rounding,
    /// which show where a few bytes less would save many.
    pub fn shortages(&self) -> Vec<String> {
        let describe = |chain: &Chain| {
            let frames = chain.0.iter().map(|f| format!("{} {}", f.function, f.depth_bytes));
            format!(
                "{} uses {} bytes of stack, and must leave {SPARE_BYTES} of {LIMIT_BYTES}. \
                 Its frames, before each is rounded up to {GRAIN_BYTES}s: {}",
                chain.program(),
                chain.bytes(),
                frames.collect::<Vec<_>>().join(", ")
            )
        };
        self.0.iter().filter(|c| c.bytes() + SPARE_BYTES > LIMIT_BYTES).map(describe).collect()
    }
}

impl fmt::Display for StackUse {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "used spare  programs: own frame + deepest calls")?;
        for alike in self.0.chunk_by(|a, b| a.sum() == b.sum()) {
            let used = alike[0].bytes();
            let mut line = format!("{used:4} {:5} ", i64::from(LIMIT_BYTES) - i64::from(used));
            let indent = line.len();
            let mut pieces: Vec<_> = alike.iter().map(|chain| chain.program().to_owned()).collect();
            pieces[alike.len() - 1].push(':');
            pieces.push(alike[0].sum());
            for piece in pieces {
                if line.len() + piece.len() >= TABLE_COLUMNS {
                    writeln!(out, "{line}")?;
                    line = " ".repeat(indent);
                }
                line = format!("{line} {piece}");
            }
            writeln!(out, "{line}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::frame::tests::{exit, store};
    use super::*;
    use crate::arch::Arch;

    /// Functions by name, depth and callees. Those whose names begin with `on_` are programs.
    fn measure(functions: &[(&str, i16, &[usize])]) -> Result<StackUse> {
        let function = |&(name, depth_bytes, callees): &(&str, i16, &[usize])| Function {
            name: name.to_owned(),
            is_program: name.starts_with("on_"),
            instructions: vec![store(10, -depth_bytes), exit()],
            callees: callees.to_vec(),
        };
        StackUse::of(&functions.iter().map(function).collect::<Vec<_>>())
    }

    #[test]
    fn the_deepest_chain_is_chosen_after_rounding() {
        let stack = measure(&[
            ("on_exit", 8, &[]),
            ("on_wake", 40, &[3, 4]),
            ("on_fork", 64, &[4]),
            ("wide", 64, &[]),
            ("empty", 0, &[5]),
            ("leaf", 33, &[]),
        ]);
        let table = "used spare  programs: own frame + deepest calls\n \
             160   352  on_fork on_wake: 64 + empty 32 + leaf 64\n  \
              32   480  on_exit: 32\n";
        assert_eq!(stack.unwrap().to_string(), table);
    }

    #[test]
    fn a_program_must_leave_32_bytes() {
        let shortages = |leaf_bytes| {
            measure(&[("on_wake", 216, &[1]), ("leaf", leaf_bytes, &[])]).unwrap().shortages()
        };
        assert!(shortages(256).is_empty());
        for (leaf_bytes, used) in [(257, 512), (320, 544)] {
            let [shortage] = &shortages(leaf_bytes)[..] else { panic!("{used} bytes pass") };
            assert!(shortage.starts_with(&format!("on_wake uses {used} bytes")), "{shortage}");
            assert!(shortage.ends_with(&format!("on_wake 216, leaf {leaf_bytes}")), "{shortage}");
        }
    }

    #[test]
    fn a_ninth_frame_and_a_recursion_are_errors() {
        let nested = |frames: usize| {
            let next: Vec<_> = (1..frames).collect();
            let callers = next.chunks(1).map(|callee| ("on_wake", 8, callee));
            measure(&callers.chain([("leaf", 8, &[][..])]).collect::<Vec<_>>())
        };
        assert!(nested(8).is_ok());
        assert!(nested(9).is_err());
        assert!(measure(&[("on_wake", 8, &[1]), ("again", 8, &[1])]).is_err());
    }

    #[test]
    fn an_object_without_programs_is_an_error() {
        assert!(measure(&[("leaf", 8, &[])]).is_err());
        assert!(StackUse::of_object(b"not an object").is_err());
    }

    #[test]
    fn calls_are_followed_in_the_committed_objects() {
        for arch in Arch::ALL {
            let object = std::fs::read(crate::ebpf::committed(arch)).unwrap();
            let StackUse(chains) = StackUse::of_object(&object).unwrap();
            let chain = chains.iter().find(|chain| chain.program() == "sample").unwrap();
            let functions: Vec<_> = chain.0.iter().map(|frame| &frame.function).collect();
            assert_eq!(functions[..4], ["sample", "walk_stack", "walk_batch", "walk_frames"]);
            assert!(chains.iter().all(|chain| chain.program() != "walk_stack"));
        }
    }
}
