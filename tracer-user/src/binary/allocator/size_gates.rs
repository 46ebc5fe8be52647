//! Finds the places in `malloc` that large requests pass and most small ones do not, where a probe is
//! cheap enough to stand. Only on x86-64.
//!
//! Every allocator compares the size with the bounds of its classes. So `malloc` is run on paper for a
//! ladder of sizes at once, with all memory unknown. A branch that parts the sizes leads to a gate.

use crate::binary::code::{Abi, Register, decode};
use crate::binary::{Binary, ElfAddress, ProbeSite};
use iced_x86::{self as iced, ConditionCode, Decoder, FlowControl, Mnemonic, OpAccess, OpKind};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use stalltrace_common::records;
use stalltrace_common::unwind::Arch;

const SIZES: usize = 9;
/// The ladder doubles from here. No size on it is round, and each is aligned.
const LEAST_BYTES: u64 = 1456;
/// For each gate, the rungs at which it may begin.
const RUNGS: [std::ops::Range<usize>; 2] = [0..4, 4..8];
const MOST_STATES: usize = 20_000;
const MOST_EXCESS_BYTES: u64 = 32;
const LONGEST_INSTRUCTION_BYTES: u64 = 15;
/// A size is passed on as one of the first so many.
const ARGUMENTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SizeGate {
    /// A request of this size or more passes at most one of the sites.
    pub least_bytes: u64,
    pub sites: Vec<ProbeSite>,
    /// At each of them, this holds the size and so much more.
    pub register: Register,
    pub excess_bytes: u64,
}

impl SizeGate {
    pub fn record(&self) -> records::SizeGate {
        /// The order of x86-64's saved registers, by their numbers in the encoding.
        const SAVED: [u16; 16] = [10, 11, 12, 5, 19, 4, 13, 14, 9, 8, 7, 6, 3, 2, 1, 0];
        let site = |index: usize| self.sites[index % self.sites.len()].address.0;
        records::SizeGate {
            least_bytes: self.least_bytes as u32,
            register: SAVED[usize::from(self.register)],
            excess_bytes: self.excess_bytes as u16,
            sites: std::array::from_fn(|i| (site(i) & records::SizeGate::SITE_MASK) as u16),
        }
    }
}

/// What something is for each size.
type Values = [u64; SIZES];
/// An index into [`Run::values`].
type Known = Option<u16>;

#[derive(Clone, Copy, PartialEq)]
struct State {
    address: u64,
    /// A bit for each size that can come this way.
    sizes: u16,
    registers: [Known; 16],
    /// What the flags compare.
    compared: Option<[u16; 2]>,
    /// For each rung, where a branch sent it and all above after parting them from those below.
    parted_at: [Option<std::num::NonZeroU32>; SIZES],
    /// It has come through a call. That may not return, and then this is another path's code.
    is_doubtful: bool,
}

impl State {
    fn has_largest(&self) -> bool {
        self.sizes >> (SIZES - 1) == 1
    }

    fn meet(self, other: State) -> State {
        let registers = std::array::from_fn(|at| {
            self.registers[at].filter(|own| Some(*own) == other.registers[at])
        });
        let compared = self.compared.filter(|own| Some(*own) == other.compared);
        State { sizes: self.sizes | other.sizes, registers, compared, ..self }
    }

    /// It forgets the registers that have no bit in the mask.
    fn keeping(self, mask: u32) -> State {
        let kept = |own: usize| self.registers[own].filter(|_| mask >> own & 1 == 1);
        State { registers: std::array::from_fn(kept), ..self }
    }

    fn at(self, address: u64) -> State {
        State { address, ..self }
    }
}

struct Run {
    values: Vec<Values>,
    info: iced::InstructionInfoFactory,
}

impl Run {
    fn intern(&mut self, values: Values) -> u16 {
        let known = self.values.iter().position(|own| *own == values);
        known.unwrap_or_else(|| {
            self.values.push(values);
            self.values.len() - 1
        }) as u16
    }

    fn register(&self, state: &State, register: iced::Register) -> Option<Values> {
        let known = (register.is_gpr64() || register.is_gpr32()).then(|| number(register))?;
        let values = self.values[usize::from(state.registers[known]?)];
        Some(values.map(|value| if register.is_gpr32() { value as u32 as u64 } else { value }))
    }

    fn operand(&self, state: &State, step: &iced::Instruction, index: u32) -> Option<Values> {
        match (index < step.op_count()).then(|| step.op_kind(index))? {
            OpKind::Register => self.register(state, step.op_register(index)),
            _ => Some([step.try_immediate(index).ok()?; SIZES]),
        }
    }

    /// A bit for each size for which a condition on unsigned numbers holds.
    fn holds(&self, state: &State, step: &iced::Instruction) -> Option<u16> {
        let [left, right] = state.compared?.map(|known| self.values[usize::from(known)]);
        let test: fn(&u64, &u64) -> bool = match step.condition_code() {
            ConditionCode::a => u64::gt,
            ConditionCode::ae => u64::ge,
            ConditionCode::b => u64::lt,
            ConditionCode::be => u64::le,
            _ => return None,
        };
        Some((0..SIZES).map(|size| u16::from(test(&left[size], &right[size])) << size).sum())
    }

    /// Applies an instruction that goes on to the next. What it does not know, it forgets.
    fn apply(&mut self, state: &mut State, step: &iced::Instruction) {
        let [first, second] = [0, 1].map(|index| self.operand(state, step, index));
        let both = |join: fn(u64, u64) -> u64| {
            first.zip(second).map(|(a, b)| std::array::from_fn(|size| join(a[size], b[size])))
        };
        let result = match step.mnemonic() {
            Mnemonic::Mov => second.filter(|_| step.op1_kind() == OpKind::Register),
            Mnemonic::Lea if step.memory_index() == iced::Register::None => {
                let base = self.register(state, step.memory_base());
                base.map(|base| base.map(|own| own.wrapping_add(step.memory_displacement64())))
            }
            Mnemonic::Add => both(u64::wrapping_add),
            Mnemonic::Sub => both(u64::wrapping_sub),
            Mnemonic::And => both(|a, b| a & b),
            Mnemonic::Shr => both(|a, b| a >> (b % 64)),
            Mnemonic::Cmova | Mnemonic::Cmovae | Mnemonic::Cmovb | Mnemonic::Cmovbe => {
                match self.holds(state, step).map(|sizes| sizes & state.sizes) {
                    Some(0) => first,
                    Some(sizes) if sizes == state.sizes => second,
                    _ => None,
                }
            }
            _ => None,
        };
        if step.rflags_modified() != 0 {
            let compared = first.zip(second).filter(|_| step.mnemonic() == Mnemonic::Cmp);
            state.compared = compared.map(|(a, b)| [self.intern(a), self.intern(b)]);
        }
        for used in self.info.info(step).used_registers() {
            if used.register().is_gpr()
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
            {
                state.registers[number(used.register())] = None;
            }
        }
        let to = step.op0_register();
        if let Some(result) = result.filter(|_| to.is_gpr64() || to.is_gpr32()) {
            let result = result.map(|own| if to.is_gpr32() { own as u32 as u64 } else { own });
            state.registers[number(to)] = Some(self.intern(result));
        }
    }

    fn successors(&mut self, mut state: State, step: &iced::Instruction) -> Vec<State> {
        let target = (step.op0_kind() == OpKind::NearBranch64).then(|| step.near_branch64());
        state.address = step.next_ip();
        let (abi, taken) = (Abi::of(Arch::X86_64), |address| state.at(address));
        let called = state.keeping(abi.argument_mask(ARGUMENTS));
        match step.flow_control() {
            FlowControl::Next => {
                self.apply(&mut state, step);
                vec![state]
            }
            FlowControl::UnconditionalBranch => target.map(taken).into_iter().collect(),
            FlowControl::ConditionalBranch => {
                let holds = self.holds(&state, step);
                let ways = [(target, holds), (Some(state.address), holds.map(|sizes| !sizes))];
                let way = |(address, sizes): (Option<u64>, Option<u16>)| {
                    let mut next = state.at(address?);
                    next.sizes &= sizes.unwrap_or(!0);
                    let rung = next.sizes.trailing_zeros() as usize;
                    if next.sizes != state.sizes && next.has_largest() {
                        next.parted_at[rung] = std::num::NonZeroU32::new(next.address as u32);
                    }
                    (next.sizes != 0).then_some(next)
                };
                ways.into_iter().filter_map(way).collect()
            }
            // A function that is given the size does the rest of the work.
            FlowControl::Call if called.registers.iter().any(Option::is_some) => {
                target.map(|address| called.at(address)).into_iter().collect()
            }
            // It goes on only to show whether it would pass a second gate.
            FlowControl::Call | FlowControl::IndirectCall
                if state.has_largest() && state.parted_at != [None; SIZES] =>
            {
                vec![State { compared: None, is_doubtful: true, ..state.keeping(!abi.scratch) }]
            }
            _ => Vec::new(),
        }
    }
}

fn number(register: iced::Register) -> usize {
    register.full_register().number()
}

fn ladder() -> Values {
    std::array::from_fn(|rung| LEAST_BYTES << rung)
}

impl Binary {
    /// The gates for large and for huge requests to the `malloc` that begins at `start`.
    pub(super) fn find_size_gates(&self, start: ElfAddress) -> [Option<SizeGate>; 2] {
        let mut run = Run { values: vec![ladder()], info: iced::InstructionInfoFactory::new() };
        let states = (self.arch() == Arch::X86_64).then(|| self.explore(&mut run, start.0));
        let states = states.flatten().unwrap_or_default();
        RUNGS.map(|rungs| rungs.rev().find_map(|rung| self.gate(&run, &states, rung)))
    }

    /// The states that a call can be in, unless they are too many. The paths of the largest size stay apart
    /// by where they were parted. Otherwise those that meet keep what they agree on.
    fn explore(&self, run: &mut Run, address: u64) -> Option<Vec<State>> {
        let first = usize::from(Abi::of(Arch::X86_64).arguments[0]);
        let registers = std::array::from_fn(|own| (own == first).then_some(0));
        let (sizes, parted_at) = ((1 << SIZES) - 1, [None; SIZES]);
        let mut pending = vec![State {
            address,
            sizes,
            registers,
            compared: None,
            parted_at,
            is_doubtful: false,
        }];
        let (mut states, mut code) = (FxHashMap::<_, State>::default(), FxHashMap::default());
        while let Some(new) = pending.pop().filter(|_| states.len() < MOST_STATES) {
            let key = (new.address, new.is_doubtful, new.has_largest().then_some(new.parted_at));
            let state = states.get(&key).map_or(new, |old| old.meet(new));
            if states.insert(key, state) != Some(state) {
                let step = code.entry(state.address).or_insert_with(|| self.step_at(state.address));
                pending.extend(step.iter().flat_map(|step| run.successors(state, step)));
            }
        }
        (states.len() < MOST_STATES).then(|| states.into_values().collect())
    }

    /// `None` for a call that never returns.
    fn step_at(&self, address: u64) -> Option<iced::Instruction> {
        let bytes = self.elf.read_at(address, LONGEST_INSTRUCTION_BYTES)?;
        let step = Decoder::with_ip(64, &bytes, address, iced::DecoderOptions::NONE).decode();
        let is_fatal = step.flow_control() == FlowControl::Call
            && self.never_returns(&decode(Arch::X86_64, &bytes, address).next()?);
        (!is_fatal).then_some(step)
    }

    fn gate(&self, run: &Run, states: &[State], rung: usize) -> Option<SizeGate> {
        let is_start = |state: &&State| {
            !state.is_doubtful
                && state.has_largest()
                && state.parted_at[rung].is_some_and(|at| at.get() == state.address as u32)
        };
        let (mut sites, mut arrivals) = (Vec::new(), Vec::new());
        for start in states.iter().filter(is_start).map(|state| state.address).sorted().dedup() {
            let body = self.body(self.extent_at(start)?.start)?;
            let site = self.site(body.straight_from(start).find(|own| own.emulated)?)?;
            let here = states.iter().filter(|state| state.address == site.address.0);
            let has_passed_another = |state: &State| {
                state.has_largest()
                    && state.parted_at[rung].is_some_and(|at| at.get() != start as u32)
            };
            if !here.clone().any(has_passed_another) {
                arrivals.extend(here.filter(|state| !state.is_doubtful));
                sites.push(site);
            }
        }
        // Small requests may come to a site too, so the register must hold the size for all.
        let excess = |register: usize| {
            let excess = |state: &&State| {
                let values = run.values[usize::from(state.registers[register]?)];
                values.iter().zip(ladder()).map(|(a, b)| a.wrapping_sub(b)).all_equal_value().ok()
            };
            let bytes = arrivals.iter().map(excess).all_equal_value().ok()??;
            (bytes <= MOST_EXCESS_BYTES).then_some((bytes, register as Register))
        };
        let (excess_bytes, register) = (0..16).filter_map(excess).min()?;
        (sites.len() <= records::SizeGate::MOST_SITES).then(|| SizeGate {
            least_bytes: ladder()[rung],
            sites,
            register,
            excess_bytes,
        })
    }
}
