//! arm64 instructions. Their fixed fields make the few classes that matter easy to read.

use super::{Abi, Effect, Flow, Instruction, Operand, Register, Target};

/// Register 31 is the stack pointer in some encodings, and zero in the others.
const SP: Register = 31;
const NOP: u32 = 0xd503_201f;

pub const ABI: Abi = Abi {
    sp: SP,
    fp: 29,
    link: Some(30),
    arguments: [0, 1, 2, 3],
    system_call_number: 8,
    scratch: 0x4007_ffff,
};

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn bit(self, at: u32) -> bool {
        self.0 >> at & 1 == 1
    }

    fn field(self, at: u32, bits: u32) -> i64 {
        i64::from(self.0 >> at & ((1 << bits) - 1))
    }

    fn signed(self, at: u32, bits: u32) -> i64 {
        self.field(at, bits) << (64 - bits) >> (64 - bits)
    }

    fn register(self, at: u32) -> Register {
        self.field(at, 5) as Register
    }

    /// The bit of a register field in which 31 means zero.
    fn mask(self, at: u32) -> u32 {
        1 << self.register(at) & !(1 << SP)
    }
}

pub fn decode(bytes: &[u8], address: u64) -> impl Iterator<Item = Instruction> {
    let mut frame_size = None;
    bytes.as_chunks().0.iter().zip((address..).step_by(4)).map(move |(bytes, address)| {
        let word = Word(u32::from_le_bytes(*bytes));
        let mut instruction = Instruction::new(address, 4);
        instruction.is_padding = word.0 == NOP || word.0 == 0;
        match word.field(25, 4) {
            0b1000 | 0b1001 => with_immediate(word, &mut instruction),
            0b1010 | 0b1011 => control(word, &mut instruction),
            0b0100 | 0b0110 | 0b1100 | 0b1110 => memory(word, &mut instruction),
            0b0101 | 0b1101 => with_registers(word, &mut instruction),
            0b0111 | 0b1111 => vector(word, &mut instruction),
            // Of the scalable vector instructions, `addvl` and `addpl` move the stack pointer.
            0b0010 if word.is(0xffa0_f800, 0x0420_5000) => {
                instruction.clobbers = 1 << word.register(0)
            }
            0b0010 => instruction.clobbers = word.mask(0) & !(0b11 << 29),
            _ if word.is(0xffff_0000, 0) => instruction.flow = Flow::Stop,
            _ => instruction.flow = Flow::Invalid,
        }
        if matches!(instruction.flow, Flow::Stop | Flow::Invalid | Flow::SystemCall) {
            instruction.probeable = false;
        }
        frame_size = with_large_frame(word, &mut instruction, frame_size);
        instruction
    })
}

/// gcc puts the size of a frame of over 4 KiB into a temporary register, and adds that to the
/// stack pointer or subtracts it. `pending` and the result are such a register and its value.
fn with_large_frame(
    word: Word,
    instruction: &mut Instruction,
    pending: Option<(Register, i64)>,
) -> Option<(Register, i64)> {
    if let Some(Effect::Set { to: to @ (12 | 13), from: None, plus }) = instruction.effects().next()
    {
        return Some((to, plus));
    }
    let (register, size_bytes) = pending?;
    if word.is(0xbfe0_ffff, 0x8b20_63ff) && word.register(16) == register {
        instruction.clobbers = 0;
        let plus = if word.bit(30) { size_bytes.wrapping_neg() } else { size_bytes };
        instruction.push(Effect::Set { to: SP, from: Some(SP), plus });
    }
    pending.filter(|_| instruction.flow == Flow::Next && instruction.writes() & 1 << register == 0)
}

fn with_immediate(word: Word, instruction: &mut Instruction) {
    let to = word.register(0);
    let constant = |plus| Effect::Set { to, from: None, plus };
    if word.is(0x1f00_0000, 0x1000_0000) && to != SP {
        // adr, adrp
        let distance = word.signed(5, 19) << 2 | word.field(29, 2);
        let here = instruction.address as i64;
        let target =
            if word.bit(31) { (here & !0xfff) + (distance << 12) } else { here + distance };
        instruction.push(constant(target));
        instruction.emulated = true;
    } else if word.is(0xbf80_0000, 0x9100_0000) {
        // add, sub
        let amount = word.field(10, 12) << if word.bit(22) { 12 } else { 0 };
        let plus = if word.bit(30) { -amount } else { amount };
        instruction.push(Effect::Set { to, from: Some(word.register(5)), plus });
    } else if word.is(0x7fc0_001f, 0x7100_001f) {
        instruction.compares_with = Some(word.field(10, 12) as u32);
    } else if word.is(0x7f80_0000, 0x5280_0000) && to != SP {
        // movz
        instruction.push(constant(word.field(5, 16) << (16 * word.field(21, 2))));
    } else if word.is(0x1f80_0000, 0x1200_0000) && word.field(29, 2) != 0b11 {
        // and, orr, eor, which may align the stack pointer
        instruction.clobbers = 1 << to;
    } else {
        instruction.clobbers = word.mask(0);
    }
}

fn control(word: Word, instruction: &mut Instruction) {
    let target = |at, bits| instruction.address.wrapping_add_signed(word.signed(at, bits) << 2);
    instruction.emulated = true;
    instruction.flow = if word.is(0xfc00_0000, 0x1400_0000) {
        Flow::Jump(Target::Direct(target(0, 26)))
    } else if word.is(0xfc00_0000, 0x9400_0000) {
        Flow::Call(Target::Direct(target(0, 26)))
    } else if word.is(0xff00_0000, 0x5400_0000) || word.is(0x7e00_0000, 0x3400_0000) {
        Flow::Branch(target(5, 19))
    } else if word.is(0x7e00_0000, 0x3600_0000) {
        Flow::Branch(target(5, 14))
    } else if word.is(0xfe00_0000, 0xd600_0000) {
        // The kernel neither emulates nor steps the forms that authenticate their target.
        instruction.emulated = !word.bit(11);
        instruction.probeable = instruction.emulated;
        match word.field(21, 3) {
            0 => Flow::Jump(Target::Computed),
            1 => Flow::Call(Target::Computed),
            2 => Flow::Return,
            _ => Flow::Invalid,
        }
    } else {
        // Older kernels step a `nop`. Of the other system instructions they take hints, and
        // the read of the thread pointer.
        instruction.emulated = false;
        instruction.probeable =
            word.is(0xffff_f01f, NOP & 0xffff_f01f) || word.is(0xffff_ffe0, 0xd53b_d040);
        if word.is(0xffe0_001f, 0xd400_0001) {
            instruction.clobbers = 1;
            Flow::SystemCall
        } else if word.is(0xff00_0000, 0xd400_0000) {
            Flow::Stop
        } else {
            // mrs
            instruction.operand = word.is(0xffff_ffe0, 0xd53b_d040).then_some(Operand {
                base: None,
                offset: 0,
                writes: false,
                is_thread_local: true,
                to: Some(word.register(0)),
            });
            instruction.clobbers = if word.is(0xffe0_0000, 0xd520_0000) { word.mask(0) } else { 0 };
            Flow::Next
        }
    };
}

fn memory(word: Word, instruction: &mut Instruction) {
    let is_vector = word.bit(26);
    if word.is(0x3b00_0000, 0x1800_0000) {
        // A load from beside the code.
        instruction.emulated = !is_vector && word.field(30, 2) != 0b11;
        instruction.probeable = instruction.emulated;
        instruction.clobbers = if is_vector { 0 } else { word.mask(0) };
    } else if word.is(0x3a00_0000, 0x2800_0000) {
        // ldp, stp
        let size = word.field(30, 2);
        let offset = word.signed(15, 7) << if is_vector { 2 + size } else { 2 + size / 2 };
        let access =
            Access { offset, mode: word.field(23, 2), loads: word.bit(22), is_whole: size == 2 };
        access.apply(word, if is_vector { &[] } else { &[0, 10] }, instruction);
    } else if word.is(0x3b00_0000, 0x3900_0000) || word.is(0x3b20_0000, 0x3800_0000) {
        // ldr, str
        let (size, operation) = (word.field(30, 2), word.field(22, 2));
        let (offset, mode) = match word.bit(24) {
            true => (word.field(10, 12) << size, 0),
            false => (word.signed(12, 9), word.field(10, 2)),
        };
        let is_prefetch = size == 3 && operation == 2;
        let access = Access { offset, mode, loads: operation != 0, is_whole: size == 3 };
        access.apply(word, if is_vector || is_prefetch { &[] } else { &[0] }, instruction);
    } else if word.is(0x3b20_0c00, 0x3820_0800) {
        // With an index register.
        instruction.clobbers = if is_vector || word.field(22, 2) == 0 { 0 } else { word.mask(0) };
    } else if is_vector {
        // Structures, which may advance their base.
        instruction.clobbers = if word.bit(23) { 1 << word.register(5) } else { 0 };
    } else {
        // Atomic and exclusive accesses. A trap between two exclusive ones makes them fail for ever.
        instruction.probeable = false;
        instruction.clobbers = word.mask(0) | word.mask(16);
    }
}

struct Access {
    offset: i64,
    /// 1 adds the offset to the base after the access, and 3 before it.
    mode: i64,
    loads: bool,
    /// It moves all 64 bits of a register.
    is_whole: bool,
}

impl Access {
    fn apply(&self, word: Word, register_fields: &[u32], instruction: &mut Instruction) {
        let base = word.register(5);
        let first = if self.mode == 1 { 0 } else { self.offset };
        instruction.operand = Some(Operand {
            base: Some(base),
            offset: first as i32,
            writes: !self.loads,
            is_thread_local: false,
            to: (self.loads && !register_fields.is_empty()).then(|| word.register(0)),
        });
        for (&at, offset) in register_fields.iter().zip([first, first + 8]) {
            let register = word.register(at);
            let overwrites_base = self.loads && register == base && register_fields.len() > 1;
            if register == SP || !self.is_whole || overwrites_base {
                instruction.clobbers |= if self.loads { word.mask(at) } else { 0 };
            } else if self.loads {
                instruction.push(Effect::Load { to: register, base: Some(base), offset });
            } else {
                instruction.push(Effect::Store { from: register, base, offset });
            }
        }
        if self.mode & 1 == 1 {
            instruction.push(Effect::Set { to: base, from: Some(base), plus: self.offset });
        }
    }
}

fn with_registers(word: Word, instruction: &mut Instruction) {
    let to = word.register(0);
    if word.is(0xffe0_ffe0, 0xaa00_03e0) && to != SP {
        // mov
        let from = Some(word.register(16)).filter(|from| *from != SP);
        instruction.push(Effect::Set { to, from, plus: 0 });
    } else if word.is(0x3fe0_0000, 0x0b20_0000) {
        // add and sub of an extended register, which may move the stack pointer
        instruction.clobbers = 1 << to;
    } else if !word.is(0x1fe0_0000, 0x1a40_0000) {
        // All but ccmp, which has flags where the others have their result.
        instruction.clobbers = word.mask(0);
    }
}

fn vector(word: Word, instruction: &mut Instruction) {
    let operation = word.field(16, 3);
    let converts = word.is(0x5f20_fc00, 0x1e20_0000) && !matches!(operation, 2 | 3 | 7);
    let converts_fixed_point = word.is(0x5f20_0000, 0x1e00_0000) && operation < 2;
    let extracts = word.is(0xbfe0_ec00, 0x0e00_2c00);
    if converts || converts_fixed_point || extracts {
        instruction.clobbers = word.mask(0);
    }
}
