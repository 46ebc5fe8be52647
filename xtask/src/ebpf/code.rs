//! The functions of a BPF object: their instructions, and which calls which.

use anyhow::{Context, Result};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};
use object::{RelocationTarget, SectionKind, SymbolKind};
use std::collections::HashMap;

const INSTRUCTION_BYTES: usize = 8;

/// Whole opcodes, as RFC 9669 numbers them.
pub mod opcode {
    pub const ADD_CONSTANT: u8 = 0x07;
    pub const ADD: u8 = 0x0f;
    pub const SUBTRACT_CONSTANT: u8 = 0x17;
    pub const SUBTRACT: u8 = 0x1f;
    pub const MOVE: u8 = 0xbf;
    /// It takes two slots. The second has the opcode 0.
    pub const LOAD_WIDE_CONSTANT: u8 = 0x18;
    pub const LOAD_WORD: u8 = 0x79;
    pub const STORE_WORD: u8 = 0x7b;
    pub const JUMP: u8 = 0x05;
    pub const LONG_JUMP: u8 = 0x06;
    pub const CALL: u8 = 0x85;
    pub const EXIT: u8 = 0x95;
}

/// In place of a call's source register: the callee is a BPF function, not a helper.
const LOCAL_CALL: u8 = 1;

#[derive(Clone, Copy)]
pub struct Instruction {
    pub opcode: u8,
    pub destination: u8,
    pub source: u8,
    pub offset: i16,
    pub constant: i32,
}

impl Instruction {
    fn decode(&[opcode, registers, low, high, ref constant @ ..]: &[u8; 8]) -> Self {
        Self {
            opcode,
            destination: registers & 15,
            source: registers >> 4,
            offset: i16::from_le_bytes([low, high]),
            constant: i32::from_le_bytes(*constant),
        }
    }
}

pub struct Function {
    pub name: String,
    /// The kernel calls it. The others are in `.text`, and only programs call them.
    pub is_program: bool,
    pub instructions: Vec<Instruction>,
    /// Indices of the functions that it calls, or passes to a helper as callbacks.
    pub callees: Vec<usize>,
}

pub fn functions(object: &[u8]) -> Result<Vec<Function>> {
    let elf = ElfFile64::<LittleEndian>::parse(object)?;
    let symbols: Vec<_> = elf
        .symbols()
        .filter(|symbol| symbol.kind() == SymbolKind::Text)
        .filter_map(|symbol| Some((symbol.section_index()?, symbol)))
        .collect();
    let function_at = |section, address| {
        symbols.iter().position(|(at, symbol)| (*at, symbol.address()) == (section, address))
    };

    // For each instruction that refers to code, the place that its constant counts from.
    let mut bases = HashMap::new();
    let is_code = |index| elf.section_by_index(index).is_ok_and(|s| s.kind() == SectionKind::Text);
    for section in elf.sections().filter(|section| is_code(section.index())) {
        for (address, relocation) in section.relocations() {
            let RelocationTarget::Symbol(index) = relocation.target() else { continue };
            let target = elf.symbol_by_index(index)?;
            if let Some(target_section) = target.section_index().filter(|index| is_code(*index)) {
                bases.insert((section.index(), address), (target_section, target.address()));
            }
        }
    }

    let mut functions = Vec::new();
    for (index, symbol) in &symbols {
        let (name, section) = (symbol.name()?, elf.section_by_index(*index)?);
        let bytes = section.data_range(symbol.address(), symbol.size())?;
        let bytes = bytes.with_context(|| format!("{name} lies outside its section"))?;
        let instructions: Vec<_> = bytes.as_chunks().0.iter().map(Instruction::decode).collect();
        let mut callees = Vec::new();
        for (address, instruction) in
            (symbol.address()..).step_by(INSTRUCTION_BYTES).zip(&instructions)
        {
            let constant = i64::from(instruction.constant);
            let base = bases.get(&(*index, address)).copied();
            let ((section, base), distance) = match (instruction.opcode, base) {
                (opcode::CALL, _) if instruction.source == LOCAL_CALL => {
                    (base.unwrap_or((*index, address)), (constant + 1) * INSTRUCTION_BYTES as i64)
                }
                (opcode::LOAD_WIDE_CONSTANT, Some(base)) => (base, constant),
                _ => continue,
            };
            let callee = function_at(section, base.wrapping_add_signed(distance));
            callees.push(callee.with_context(|| format!("{name} calls an unknown function"))?);
        }
        let is_program = section.name()? != ".text";
        functions.push(Function { name: name.to_owned(), is_program, instructions, callees });
    }
    Ok(functions)
}
