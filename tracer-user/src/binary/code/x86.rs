//! x86-64 instructions, through iced.

use super::{Abi, Effect, Flow, Instruction, Operand, Register, Target};
use iced_x86 as iced;
use iced_x86::{Code, EncodingKind, FlowControl, Mnemonic, OpAccess, OpKind};

const RAX: Register = 0;
const RCX: Register = 1;
const RSP: Register = 4;
const RBP: Register = 5;
const R11: Register = 11;
const LOCK: u8 = 0xf0;

pub const ABI: Abi = Abi {
    sp: RSP,
    fp: RBP,
    link: None,
    arguments: [7, 6, 2, RCX],
    system_call_number: RAX,
    scratch: 0b1111_1100_0111,
};

pub fn decode(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let mut factory = iced::InstructionInfoFactory::new();
    let decoder = iced::Decoder::with_ip(64, bytes, address, iced::DecoderOptions::NONE);
    decoder.into_iter().map(move |raw| {
        let encoded = &bytes[(raw.ip() - address) as usize..][..raw.len()];
        let mut instruction = Instruction::new(raw.ip(), raw.len() as u8);
        instruction.flow = flow(&raw);
        instruction.emulated = is_emulated(encoded);
        instruction.probeable = is_probeable(&raw, instruction.flow);
        instruction.is_padding = matches!(raw.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        instruction.is_atomic = raw.has_lock_prefix()
            || (raw.mnemonic() == Mnemonic::Xchg && raw.op0_kind() == OpKind::Memory);
        if raw.mnemonic() == Mnemonic::Cmp {
            instruction.compares_with = raw.try_immediate(1).ok().map(|constant| constant as u32);
        }
        if raw.mnemonic() == Mnemonic::And {
            instruction.masks_with = raw.try_immediate(1).ok().map(|constant| constant as u32);
        }
        instruction.operand = operand(&raw);
        // In a process with one thread, glibc jumps over the `lock` of an atomic instruction.
        let end = instruction.end();
        if instruction.flow == Flow::Branch(end + 1)
            && bytes.get((end - address) as usize) == Some(&LOCK)
        {
            (instruction.flow, instruction.emulated, instruction.probeable) =
                (Flow::Branch(end), false, false);
        }
        let flow = instruction.flow;
        match flow {
            Flow::SystemCall => instruction.clobbers = 1 << RAX | 1 << RCX | 1 << R11,
            Flow::Next | Flow::Branch(_) if add_effects(&raw, &mut instruction).is_none() => {
                instruction.clobbers = written(factory.info(&raw));
            }
            _ => {}
        }
        instruction
    })
}

fn flow(raw: &iced::Instruction) -> Flow {
    let target = match raw.op0_kind() {
        OpKind::NearBranch64 => Target::Direct(raw.near_branch64()),
        OpKind::Memory if raw.is_ip_rel_memory_operand() => {
            Target::Slot(raw.ip_rel_memory_address())
        }
        _ => Target::Computed,
    };
    match (raw.flow_control(), target) {
        _ if raw.is_invalid() => Flow::Invalid,
        _ if raw.mnemonic() == Mnemonic::Syscall => Flow::SystemCall,
        _ if raw.mnemonic() == Mnemonic::Hlt => Flow::Stop,
        (FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend, Target::Direct(to)) => {
            Flow::Branch(to)
        }
        (FlowControl::UnconditionalBranch | FlowControl::IndirectBranch, _) => Flow::Jump(target),
        (FlowControl::Call | FlowControl::IndirectCall, _) => Flow::Call(target),
        (FlowControl::Return, _) if raw.code() == Code::Retnq => Flow::Return,
        (FlowControl::Return | FlowControl::Interrupt | FlowControl::Exception, _) => Flow::Stop,
        _ => Flow::Next,
    }
}

/// Without prefixes: `push` of a register, `nop`, `jmp`, `call` and conditional jumps.
fn is_emulated(encoded: &[u8]) -> bool {
    matches!(
        encoded,
        [0x50..=0x57 | 0x90]
            | [0x41, 0x50..=0x57]
            | [0x70..=0x7f | 0xeb, _]
            | [0xe8 | 0xe9, _, _, _, _]
            | [0x0f, 0x80..=0x8f, _, _, _, _]
    )
}

/// The kernel refuses `lock` and most segment prefixes. Some versions also take a vector
/// instruction for the jump or `nop` that has the same opcode byte.
fn is_probeable(raw: &iced::Instruction, flow: Flow) -> bool {
    use iced::Register::{FS, GS, None};
    !matches!(flow, Flow::Invalid | Flow::Stop | Flow::SystemCall)
        && raw.encoding() == EncodingKind::Legacy
        && !raw.has_lock_prefix()
        && matches!(raw.segment_prefix(), None | FS | GS)
}

fn number(register: iced::Register) -> Option<Register> {
    register.is_gpr().then(|| register.full_register().number() as Register)
}

fn written(info: &iced::InstructionInfo) -> u32 {
    let reads_only = |access| matches!(access, OpAccess::Read | OpAccess::CondRead);
    let written = info.used_registers().iter().filter(|used| !reads_only(used.access()));
    written
        .filter_map(|used| number(used.register()))
        .fold(0, |mask, register| mask | 1 << register)
}

/// The base and offset of a memory operand that has no index and no segment.
fn memory(raw: &iced::Instruction) -> Option<(Option<Register>, i64)> {
    let base = raw.memory_base();
    let is_plain = raw.memory_index() == iced::Register::None
        && raw.segment_prefix() == iced::Register::None
        && (base.is_gpr64() || matches!(base, iced::Register::None | iced::Register::RIP));
    is_plain.then(|| (number(base), raw.memory_displacement64() as i64))
}

fn operand(raw: &iced::Instruction) -> Option<Operand> {
    let place = (0..raw.op_count()).find(|place| raw.op_kind(*place) == OpKind::Memory)?;
    let mnemonic = raw.mnemonic();
    if matches!(mnemonic, Mnemonic::Lea | Mnemonic::Nop)
        || raw.memory_index() != iced::Register::None
    {
        return None;
    }
    Some(Operand {
        base: number(raw.memory_base()),
        offset: (raw.memory_displacement64() as i64).try_into().ok()?,
        writes: place == 0 && !matches!(mnemonic, Mnemonic::Cmp | Mnemonic::Test),
        is_thread_local: raw.segment_prefix() == iced::Register::FS,
        to: number(raw.op0_register()).filter(|_| mnemonic == Mnemonic::Mov && place == 1),
    })
}

/// `None` if effects cannot describe the instruction.
fn add_effects(raw: &iced::Instruction, instruction: &mut Instruction) -> Option<()> {
    let register = |operand| {
        (raw.op_kind(operand) == OpKind::Register).then(|| number(raw.op_register(operand)))?
    };
    let add = |to, plus| Effect::Set { to, from: Some(to), plus };
    let pop = |to| Effect::Load { to, base: Some(RSP), offset: 0 };
    let constant = |to, plus| Effect::Set { to, from: None, plus };
    let immediate = || raw.immediate(1) as i64;
    let effects: &[Effect] = match raw.code() {
        Code::Push_r64 => {
            &[Effect::Store { from: register(0)?, base: RSP, offset: -8 }, add(RSP, -8)]
        }
        Code::Push_rm64 | Code::Pushq_imm8 | Code::Pushq_imm32 | Code::Pushfq => &[add(RSP, -8)],
        Code::Pop_r64 if register(0)? != RSP => &[pop(register(0)?), add(RSP, 8)],
        Code::Popfq => &[add(RSP, 8)],
        Code::Leaveq => &[Effect::Set { to: RSP, from: Some(RBP), plus: 0 }, pop(RBP), add(RSP, 8)],
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 => &[add(register(0)?, immediate())],
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 => &[add(register(0)?, -immediate())],
        Code::Mov_r32_imm32 | Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 => {
            &[constant(register(0)?, immediate())]
        }
        Code::Xor_r32_rm32 | Code::Xor_rm32_r32 if register(0)? == register(1)? => {
            &[constant(register(0)?, 0)]
        }
        Code::Lea_r64_m => {
            let (from, plus) = memory(raw)?;
            &[Effect::Set { to: register(0)?, from, plus }]
        }
        Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => &[match (register(0), register(1)) {
            (Some(to), Some(from)) => Effect::Set { to, from: Some(from), plus: 0 },
            (Some(to), None) => {
                memory(raw).map(|(base, offset)| Effect::Load { to, base, offset })?
            }
            (None, from) => {
                let (base, offset) = memory(raw)?;
                Effect::Store { from: from?, base: base?, offset }
            }
        }],
        _ => return None,
    };
    effects.iter().for_each(|effect| instruction.push(*effect));
    Some(())
}
