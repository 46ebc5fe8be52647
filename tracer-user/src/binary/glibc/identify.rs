//! Matches functions against the table of signatures.

use super::signatures::{Clue, SIGNATURES};
use crate::binary::Binary;
use crate::binary::allocator::wrappers_by_number;
use crate::binary::code::{Abi, Body, Callee, Flow, Target};
use crate::binary::unwind::is_frameless;
use rustc_hash::{FxHashMap, FxHashSet};
use stalltrace_common::unwind::Arch;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

const MAX_STRING_COPIES: usize = 256;
/// No function of the table calls more, or has more callers.
const MAX_CANDIDATES: usize = 64;
const MAX_EXAMINED_BYTES: u64 = 4 << 20;

#[derive(Default)]
struct Facts {
    callees: BTreeSet<u64>,
    /// The callees that never return, which are not among the others.
    ends: BTreeSet<u64>,
    is_leaf: bool,
    futex_values: Vec<u64>,
}

struct Matcher<'a> {
    binary: &'a Binary,
    /// The functions that mention each string.
    mentions: FxHashMap<&'static str, BTreeSet<u64>>,
    facts: FxHashMap<u64, Option<Rc<Facts>>>,
    examined_bytes: u64,
    found: Vec<(&'static str, u64)>,
}

pub fn identify(binary: &Binary, is_static: bool) -> Vec<(Range<u64>, &'static str)> {
    let Some(mentions) = mentions(binary) else { return Vec::new() };
    let found = if is_static { wrappers_by_number(binary) } else { Vec::new() };
    let mut matcher =
        Matcher { binary, mentions, facts: FxHashMap::default(), examined_bytes: 0, found };
    for (name, clues) in SIGNATURES {
        if matcher.known(name).is_empty()
            && let Some(start) = matcher.only_match(clues)
        {
            matcher.found.push((name, start));
        }
    }
    // Past the limit, a rival candidate may have gone unexamined.
    let found = matcher.found.into_iter().filter(|_| matcher.examined_bytes <= MAX_EXAMINED_BYTES);
    found.filter_map(|(name, start)| Some((binary.extent_at(start)?, name))).collect()
}

fn mentions(binary: &Binary) -> Option<FxHashMap<&'static str, BTreeSet<u64>>> {
    let clues = SIGNATURES.iter().flat_map(|(_, clues)| *clues);
    let texts: BTreeSet<_> = clues
        .filter_map(|clue| match clue {
            Clue::Mentions(text) | Clue::Lacks(text) => Some(*text),
            _ => None,
        })
        .collect();
    let texts = Vec::from_iter(texts);
    let patterns: Vec<_> = texts.iter().map(|text| format!("{text}\0")).collect();
    let copies = binary.elf.find_all(&binary.elf.constant_ranges(), &patterns, MAX_STRING_COPIES);
    let addresses: FxHashSet<u64> = copies.iter().map(|(_, address)| *address).collect();
    let mut mentions: FxHashMap<_, BTreeSet<u64>> = FxHashMap::default();
    for body in binary.may_mention(&addresses)? {
        // A piece with a frame already on the stack is counted with the function that it is of.
        if !is_frameless(binary.arch(), binary.rule_at(body.start)) {
            continue;
        }
        let constants = binary.constants(&body);
        for (text, _) in copies.iter().filter(|(_, address)| constants.contains(address)) {
            mentions.entry(texts[*text]).or_default().insert(body.start);
        }
    }
    Some(mentions)
}

impl Matcher<'_> {
    fn known(&self, names: &str) -> Vec<u64> {
        let start_of = |name| {
            let found =
                self.found.iter().find(|(found, _)| *found == name).map(|(_, start)| *start);
            found.or_else(|| self.binary.symbol_address(name).map(|address| address.0))
        };
        names.split('|').filter_map(start_of).collect()
    }

    fn is_named(&self, start: u64) -> bool {
        self.binary.symbols().function_around(start).is_some()
            || self.found.iter().any(|(_, found)| *found == start)
    }

    fn only_match(&mut self, clues: &[Clue]) -> Option<u64> {
        let candidates = self.candidates(*clues.first()?);
        // A message in several functions means that its own was inlined, or is not unique.
        let limit = if matches!(clues[0], Clue::Mentions(_)) { 1 } else { MAX_CANDIDATES };
        (candidates.len() <= limit).then_some(())?;
        let unnamed: Vec<u64> =
            candidates.into_iter().filter(|start| !self.is_named(*start)).collect();
        let mut matches =
            unnamed.into_iter().filter(|start| clues.iter().all(|clue| self.fits(*start, *clue)));
        matches.next().filter(|_| matches.next().is_none())
    }

    fn candidates(&mut self, clue: Clue) -> BTreeSet<u64> {
        match clue {
            Clue::Mentions(text) => self.mentions.get(text).cloned().unwrap_or_default(),
            Clue::CalledBy(names) => {
                let callers = self.known(names).into_iter().filter_map(|caller| self.facts(caller));
                callers.flat_map(|facts| facts.callees.clone()).collect()
            }
            Clue::Ends(names) => {
                let callers = self.known(names).into_iter().filter_map(|caller| self.facts(caller));
                callers.flat_map(|facts| facts.ends.clone()).collect()
            }
            Clue::Calls(names) => {
                let callers =
                    self.known(names).into_iter().flat_map(|callee| self.binary.callers_of(callee));
                callers.map(|body| body.start).collect()
            }
            _ => BTreeSet::new(),
        }
    }

    fn fits(&mut self, start: u64, clue: Clue) -> bool {
        let Some(facts) = self.facts(start) else { return false };
        let calls_any = |starts: &[u64]| starts.iter().any(|callee| facts.callees.contains(callee));
        match clue {
            Clue::Mentions(_) | Clue::CalledBy(_) | Clue::Ends(_) => {
                self.candidates(clue).contains(&start)
            }
            Clue::Lacks(text) => !self.fits(start, Clue::Mentions(text)),
            Clue::Calls(names) => calls_any(&self.known(names)),
            Clue::Avoids(names) => !self.known(names).is_empty() && !calls_any(&self.known(names)),
            Clue::NotCalledBy(names) => {
                !self.known(names).is_empty() && !self.fits(start, Clue::CalledBy(names))
            }
            Clue::Leaf(is_leaf) => facts.is_leaf == is_leaf,
            Clue::Futex(value) => facts.futex_values == [value],
        }
    }

    fn facts(&mut self, start: u64) -> Option<Rc<Facts>> {
        let examine = || {
            let body =
                self.binary.body(start).filter(|_| self.examined_bytes <= MAX_EXAMINED_BYTES)?;
            self.examined_bytes += body.size_bytes();
            Some(Rc::new(examine(self.binary, &body)))
        };
        self.facts.entry(start).or_insert_with(examine).clone()
    }
}

fn examine(binary: &Binary, body: &Body) -> Facts {
    let mut facts = Facts { is_leaf: true, ..Facts::default() };
    for callee in binary.callees(body) {
        facts.is_leaf &= matches!(callee, Callee::Local(start) if is_atomic_helper(binary, start));
        if let Callee::Local(start) = callee {
            facts.callees.insert(start);
        }
    }
    for instruction in
        body.instructions.iter().filter(|instruction| binary.never_returns(instruction))
    {
        if let Flow::Call(Target::Direct(start)) = instruction.flow {
            facts.ends.insert(start);
        }
    }
    if body.instructions.iter().any(|instruction| instruction.flow == Flow::SystemCall) {
        let abi = Abi::of(binary.arch());
        let futex = if binary.arch() == Arch::X86_64 { 202 } else { 98 };
        let calls = binary.values(body).filter(|(instruction, before)| {
            instruction.flow == Flow::SystemCall
                && before.constant(abi.system_call_number) == Some(futex)
        });
        facts.futex_values =
            calls.map(|(_, before)| before.constant(abi.arguments[2]).unwrap_or(0)).collect();
        facts.futex_values.dedup();
    }
    facts
}

/// On arm64, gcc turns an atomic instruction into a call of a helper that picks one by CPU.
fn is_atomic_helper(binary: &Binary, start: u64) -> bool {
    const MAX_HELPER_BYTES: u64 = 64;
    let is_short =
        binary.extent_at(start).is_some_and(|extent| extent.end - extent.start <= MAX_HELPER_BYTES);
    let is_plain = |body: Body| {
        body.instructions
            .iter()
            .all(|i| matches!(i.flow, Flow::Next | Flow::Branch(_) | Flow::Return))
    };
    binary.arch() == Arch::Arm64 && is_short && binary.body(start).is_some_and(is_plain)
}
