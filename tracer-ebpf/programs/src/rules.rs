//! From a code address to its unwind rule.

use crate::maps::{
    MAPPINGS, ROWS, RULE_CACHE, RULE_CACHE_ENTRIES, SCRATCH, element, load, opaque, store,
};
use crate::task::user;
use crate::walk::{Scratch, mix};
use stalltrace_common::records::{MAPPING_SEARCH_STEPS, Mapping, ROW_SEARCH_STEPS, Rows};
use stalltrace_common::rule::{Row, Rule};

/// Returned for an address in no known mapping, or in one whose rows are yet to come. No rule has this kind.
pub const NO_RULE: u64 = 15;

/// Keeps the cached rules of libraries that may be unloaded from being found unchecked.
const CHECKED_SALT: u64 = 0x5bd1_e995_7f4a_7c15;

/// The cache that all CPUs share. A slot holds the key mixed with the rule, and the rule, so that
/// a read which races with a write is a miss.
pub type Cache = [[u64; 2]; RULE_CACHE_ENTRIES];

#[inline(always)]
fn index_of(key: u64) -> usize {
    opaque(mix(0, key) >> 40) as usize % RULE_CACHE_ENTRIES
}

#[inline(always)]
pub fn cached(cache: &Cache, key: u64) -> Option<u64> {
    let slot = &cache[index_of(key)];
    let rule = load(&slot[1]);
    (load(&slot[0]) ^ rule == key).then_some(rule)
}

#[inline(always)]
pub fn rule(scratch: &Scratch, slot: u32, address: u64) -> u64 {
    match element(&RULE_CACHE, 0).and_then(|cache| cached(cache, address ^ scratch.salt)) {
        Some(rule) => rule,
        None => search_rule(slot, address),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn search_rule(slot: u32, address: u64) -> u64 {
    search(slot, address).unwrap_or(NO_RULE)
}

#[inline(always)]
fn search(slot: u32, address: u64) -> Option<u64> {
    let scratch = element(&SCRATCH, slot)?;
    let range = [scratch.image.first_mapping, scratch.image.mappings];
    let index = search_by(scratch, range, MAPPING_SEARCH_STEPS, || halve_mappings(slot, address));
    let mapping = element(&MAPPINGS, index)?;
    if scratch.image.mappings == 0 || address < mapping.start || address >= mapping.end {
        return None;
    }
    let mut key = address ^ scratch.salt;
    if mapping.fingerprint_at != 0 {
        if !still_loaded(scratch, mapping) {
            return None;
        }
        key ^= CHECKED_SALT;
    }
    let cache = element(&RULE_CACHE, 0)?;
    if let Some(rule) = cached(cache, key) {
        return Some(rule);
    }
    let rows = Rows(load(&mapping.rows.0));
    let rule = if rows == Rows::UNREAD {
        return None;
    } else if rows == Rows::FRAME_POINTERS {
        Rule::FRAME_POINTER
    } else {
        let (elf_address, range) =
            (address.wrapping_sub(mapping.bias), [rows.first(), rows.count()]);
        let halve = || halve_rows(slot, elf_address);
        let found = row(search_by(scratch, range, ROW_SEARCH_STEPS, halve))?;
        if u64::from(found.address) <= elf_address { found.rule() } else { Rule::GAP }
    };
    let [check, kept] = &mut cache[index_of(key)];
    store(check, key ^ rule.0);
    store(kept, rule.0);
    Some(rule.0)
}

/// The loader touches the first page of a library that it maps. So a page that is not resident
/// belongs to the old library, as in a forked child.
#[inline(always)]
fn still_loaded(scratch: &mut Scratch, mapping: &Mapping) -> bool {
    if scratch.checked_mapping != mapping.start {
        if user(mapping.fingerprint_at).is_some_and(|word: u64| word != mapping.fingerprint) {
            return false;
        }
        scratch.checked_mapping = mapping.start;
    }
    true
}

#[inline(always)]
fn row(index: u32) -> Option<&'static Row> {
    Some(&element(&ROWS, index / 2)?[opaque(index.into()) as usize % 2])
}

/// A binary search in a range given as first index and length, for the last element at or below an
/// address. The range lives in map memory, where the verifier does not track it.
#[inline(always)]
fn search_by(scratch: &mut Scratch, range: [u32; 2], steps: u32, halve: impl Fn() -> u32) -> u32 {
    store(&mut scratch.search, range);
    for _ in 0..steps {
        if halve() <= 1 {
            break;
        }
    }
    load(&scratch.search[0])
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn halve_mappings(slot: u32, address: u64) -> u32 {
    halve(slot, |index| element(&MAPPINGS, index).is_some_and(|mapping| mapping.start <= address))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn halve_rows(slot: u32, address: u64) -> u32 {
    halve(slot, |index| row(index).is_some_and(|row| u64::from(row.address) <= address))
}

/// One step of the search. Gives the length that is left.
#[inline(always)]
fn halve(slot: u32, at_or_below: impl Fn(u32) -> bool) -> u32 {
    let Some(Scratch { search: [first, count], .. }) = element(&SCRATCH, slot) else { return 0 };
    let middle = first.wrapping_add(*count / 2);
    if at_or_below(middle) {
        *first = middle;
    }
    *count -= *count / 2;
    *count
}
