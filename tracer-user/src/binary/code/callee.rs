//! Where calls and jumps out of a function lead.

use super::{Abi, Body, Flow, Instruction, Target, Value, Values, decode};
use crate::binary::Binary;
use crate::binary::elf::SlotTarget;
use crate::binary::unwind::is_frameless;
use stalltrace_common::rule::RuleKind;
use std::sync::PoisonError;

const MAX_STUB_BYTES: u64 = 24;
/// Functions that never return are short: they report, and abort.
const MAX_FATAL_BYTES: u64 = 1024;
const FATAL_IMPORTS: [&str; 8] = [
    "abort",
    "exit",
    "_exit",
    "__assert_fail",
    "__stack_chk_fail",
    "__cxa_throw",
    "_Unwind_Resume",
    "_ZSt9terminatev",
];

/// What a call or a jump leads to, past any PLT stub.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Callee {
    Local(u64),
    /// In another file, or chosen at load time.
    Named(String),
    /// Chosen at load time, under a name that the file no longer has.
    Resolved,
    Unknown,
}

impl Binary {
    /// Where `instruction` goes, if it is a jump out of `body`.
    pub(in crate::binary) fn tail_target(
        &self,
        body: &Body,
        instruction: &Instruction,
    ) -> Option<Target> {
        match instruction.flow {
            Flow::Branch(to) | Flow::Jump(Target::Direct(to)) => {
                (!body.contains(to)).then_some(Target::Direct(to))
            }
            // With a frame still on the stack it is a switch. Without one it may be either.
            Flow::Jump(Target::Computed) => {
                let rule = self.rule_at(instruction.address);
                (is_frameless(self.arch(), rule) || rule.is(RuleKind::Gap))
                    .then_some(Target::Computed)
            }
            Flow::Jump(slot) => Some(slot),
            _ => None,
        }
    }

    /// What `body` calls or jumps to, once for each place that does.
    pub fn callees(&self, body: &Body) -> impl Iterator<Item = Callee> {
        let targets = body.instructions.iter().filter_map(|instruction| match instruction.flow {
            Flow::Call(_) if self.never_returns(instruction) => None,
            Flow::Call(target) => Some(target),
            _ => self.tail_target(body, instruction),
        });
        targets.map(|target| self.callee(target))
    }

    /// The function of another file that the call at an address in a stack goes to.
    pub fn import_called_at(&self, address: u64) -> Option<String> {
        // The address is the call's last byte. It has one of these lengths, on either architecture.
        [5, 6, 4].into_iter().find_map(|bytes| {
            let start = (address + 1).checked_sub(bytes)?;
            let call = decode(self.arch(), &self.elf.read_at(start, bytes)?, start).next()?;
            let Flow::Call(target) = call.flow else { return None };
            let Callee::Named(name) = self.callee(target) else { return None };
            (call.end() == address + 1).then_some(name)
        })
    }

    /// Whether `instruction` calls a function that has no way out.
    pub fn never_returns(&self, instruction: &Instruction) -> bool {
        let Flow::Call(target) = instruction.flow else { return false };
        let mut fatal = self.fatal.lock().unwrap_or_else(PoisonError::into_inner);
        *fatal.entry(target).or_insert_with(|| match self.callee(target) {
            Callee::Local(start) => self.has_no_way_out(start),
            Callee::Named(name) => FATAL_IMPORTS.contains(&name.as_str()),
            _ => false,
        })
    }

    fn has_no_way_out(&self, start: u64) -> bool {
        let Some(extent) = self.extent_at(start).filter(|extent| extent.start == start) else {
            return false;
        };
        let is_short = extent.end - start <= MAX_FATAL_BYTES;
        let Some(bytes) = is_short.then(|| self.elf.read_at(start, extent.end - start)).flatten()
        else {
            return false;
        };
        !decode(self.arch(), &bytes, start).any(|instruction| match instruction.flow {
            Flow::Branch(to) | Flow::Jump(Target::Direct(to)) => !extent.contains(&to),
            Flow::Return | Flow::Jump(_) => true,
            // The entry of `clone` ends before its system call.
            Flow::Next => !instruction.is_padding && instruction.end() == extent.end,
            _ => false,
        })
    }

    pub(in crate::binary) fn is_in_plt(&self, address: u64) -> bool {
        self.plt_ranges().iter().any(|range| range.contains(&address))
    }

    /// Takes a name that the file defines itself to mean that definition.
    pub fn callee(&self, target: Target) -> Callee {
        let slot = match target {
            Target::Direct(address) if !self.is_in_plt(address) => return Callee::Local(address),
            Target::Direct(stub) => self.slot_of_stub(stub),
            Target::Slot(slot) => Some(slot),
            Target::Computed => None,
        };
        let symbols = self.symbols();
        match slot.and_then(|slot| self.elf.slot_target(slot)) {
            Some(SlotTarget::Symbol(name)) => match symbols.named(&name) {
                Some(symbol) if !symbol.is_resolver => Callee::Local(symbol.address),
                _ => Callee::Named(name),
            },
            Some(SlotTarget::Resolver(address)) => symbols
                .function_starting_at(address)
                .map_or(Callee::Resolved, |symbol| Callee::Named(symbols.name(symbol).into())),
            // A pointer in writable data starts out as an address too, but may change.
            Some(SlotTarget::Address(address)) if slot.is_some_and(|slot| self.is_in_got(slot)) => {
                Callee::Local(address)
            }
            _ => Callee::Unknown,
        }
    }

    fn is_in_got(&self, address: u64) -> bool {
        self.elf.section(".got").is_some_and(|section| section.addresses().contains(&address))
    }

    fn slot_of_stub(&self, stub: u64) -> Option<u64> {
        /// Where an arm64 stub keeps its target.
        const X17: u8 = 17;
        let bytes = self.elf.read_at(stub, MAX_STUB_BYTES)?;
        let mut values = Values::UNKNOWN;
        for instruction in decode(self.arch(), &bytes, stub) {
            match (instruction.flow, values.get(X17)) {
                (Flow::Next, _) => values = values.after(&instruction, Abi::of(self.arch())),
                (Flow::Jump(Target::Slot(slot)), _) => return Some(slot),
                (Flow::Jump(Target::Computed), Value::LoadedFrom(slot)) => return Some(slot),
                _ => break,
            }
        }
        None
    }
}
