//! Machine code of either architecture, reduced to what the analyses need.

mod arm64;
mod body;
mod callee;
mod fields;
mod search;
mod values;
mod x86;

pub use body::Body;
pub use callee::Callee;
pub use fields::Root;
pub use values::{Value, Values};

use stalltrace_common::unwind::Arch;

/// A general register by its number in the encoding. arm64's stack pointer is 31.
pub type Register = u8;

/// Where a thread goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// To the target or to the next instruction.
    Branch(u64),
    Jump(Target),
    Call(Target),
    Return,
    SystemCall,
    /// A deliberate trap.
    Stop,
    Invalid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Direct(u64),
    /// Through the pointer at this address.
    Slot(u64),
    Computed,
}

/// One step of what an instruction does. A missing register counts as 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Set { to: Register, from: Option<Register>, plus: i64 },
    Load { to: Register, base: Option<Register>, offset: i64 },
    Store { from: Register, base: Register, offset: i64 },
}

/// A read or a write of any width, at a fixed distance from a register or from 0.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub base: Option<Register>,
    pub offset: i32,
    pub writes: bool,
    /// It counts from the thread pointer, which is itself the word at 0 there.
    pub is_thread_local: bool,
    /// The register that it is copied to.
    pub to: Option<Register>,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: u64,
    pub size_bytes: u8,
    pub flow: Flow,
    /// Every supported kernel emulates it under a uprobe, and does not single-step it.
    pub emulated: bool,
    /// The kernel accepts a uprobe on it, and runs it correctly.
    pub probeable: bool,
    pub is_padding: bool,
    /// Only on x86-64.
    pub is_atomic: bool,
    /// The constant that it compares a register with.
    pub compares_with: Option<u32>,
    /// The constant that it ands with. Only on x86-64.
    pub masks_with: Option<u32>,
    pub operand: Option<Operand>,
    /// In order.
    effects: [Option<Effect>; 3],
    /// One bit for each register that it changes in a way that `effects` does not describe.
    pub clobbers: u32,
}

impl Instruction {
    fn new(address: u64, size_bytes: u8) -> Instruction {
        Instruction {
            address,
            size_bytes,
            flow: Flow::Next,
            emulated: false,
            probeable: true,
            is_padding: false,
            is_atomic: false,
            compares_with: None,
            masks_with: None,
            operand: None,
            effects: [None; 3],
            clobbers: 0,
        }
    }

    fn push(&mut self, effect: Effect) {
        if let Some(free) = self.effects.iter_mut().find(|slot| slot.is_none()) {
            *free = Some(effect);
        }
    }

    pub fn effects(&self) -> impl Iterator<Item = Effect> {
        self.effects.into_iter().flatten()
    }

    pub fn end(&self) -> u64 {
        self.address + u64::from(self.size_bytes)
    }

    /// One bit for each register that it changes.
    pub fn writes(&self) -> u32 {
        self.effects().fold(self.clobbers, |mask, effect| match effect {
            Effect::Set { to, .. } | Effect::Load { to, .. } => mask | 1 << to,
            Effect::Store { .. } => mask,
        })
    }

    pub fn falls_through(&self) -> bool {
        matches!(self.flow, Flow::Next | Flow::Branch(_) | Flow::Call(_) | Flow::SystemCall)
    }

    /// The target of a direct jump or branch.
    pub fn jump_target(&self) -> Option<u64> {
        match self.flow {
            Flow::Branch(target) | Flow::Jump(Target::Direct(target)) => Some(target),
            _ => None,
        }
    }

    /// Where it may go on without entering a call.
    pub fn successors(&self) -> impl Iterator<Item = u64> + use<> {
        self.falls_through().then(|| self.end()).into_iter().chain(self.jump_target())
    }
}

/// Decodes one instruction after another from `bytes`, which lie at `address`.
pub fn decode(
    arch: Arch,
    bytes: &[u8],
    address: u64,
) -> Box<dyn Iterator<Item = Instruction> + '_> {
    match arch {
        Arch::X86_64 => Box::new(x86::decode(bytes, address)),
        Arch::Arm64 => Box::new(arm64::decode(bytes, address)),
    }
}

/// The roles that the calling convention gives to registers.
pub struct Abi {
    pub sp: Register,
    pub fp: Register,
    pub link: Option<Register>,
    pub arguments: [Register; 4],
    pub system_call_number: Register,
    /// One bit for each register that a called function may change.
    pub scratch: u32,
}

impl Abi {
    pub fn of(arch: Arch) -> &'static Abi {
        match arch {
            Arch::X86_64 => &x86::ABI,
            Arch::Arm64 => &arm64::ABI,
        }
    }

    /// One bit for each of the first `count` arguments.
    pub fn argument_mask(&self, count: usize) -> u32 {
        self.arguments.iter().take(count).fold(0, |mask, register| mask | 1 << register)
    }
}
