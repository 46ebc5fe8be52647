//! The maps. Userspace sets the size of those declared with one entry, except for the first three.

use crate::fetch::ReadLengths;
use crate::rules;
use crate::walk::Scratch;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use core::mem::offset_of;
use stalltrace_common::control::{Control, CpuCosts};
use stalltrace_common::descriptors::{BLOCK, Descriptor};
use stalltrace_common::records::{Mapping, Process, Sum, SumKey, Thread};
use stalltrace_common::rule::Row;
use stalltrace_common::shared::{KernelName, SLEEPERS, Shared, THREAD_SLOTS, WATCHED};

pub const RULE_CACHE_ENTRIES: usize = 1 << 15;
pub const SEEN_ENTRIES: usize = 1 << 17;

#[map]
pub static RULE_CACHE: Array<rules::Cache> = Array::with_max_entries(1, 0);
#[map]
pub static READ_LENGTHS: Array<ReadLengths> = Array::with_max_entries(1, 0);
/// The ids of stacks that userspace has. Two that share a slot are merely sent again.
#[map]
pub static SEEN: Array<[u64; SEEN_ENTRIES]> = Array::with_max_entries(1, 0);

#[map]
pub static COSTS: Array<CpuCosts> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Only an array that can be mapped has its values aligned.
#[map]
pub static SCRATCH: Array<Scratch> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static MAPPINGS: Array<Mapping> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// In pairs, because an array rounds its elements up to a multiple of 8 bytes.
#[map]
pub static ROWS: Array<[Row; 2]> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static DESCRIPTORS: Array<Descriptor> = Array::with_max_entries(BLOCK as u32, BPF_F_MMAPABLE);
#[map]
pub static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(1, 0);
#[map]
pub static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(1, 0);
#[map]
pub static SUMS_0: HashMap<SumKey, Sum> = HashMap::with_max_entries(1, 0);
#[map]
pub static SUMS_1: HashMap<SumKey, Sum> = HashMap::with_max_entries(1, 0);
/// Takes the weight, without its stack, when the sums are full.
#[map]
pub static SPILL_0: HashMap<SumKey, Sum> = HashMap::with_max_entries(1, 0);
#[map]
pub static SPILL_1: HashMap<SumKey, Sum> = HashMap::with_max_entries(1, 0);
#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 12, 0);

/// One field of the [`KernelLayout`](stalltrace_common::control::KernelLayout).
macro_rules! offset {
    ($field:ident) => {{
        use stalltrace_common::control::KernelLayout;
        $crate::maps::patched::<
            { KernelLayout::MARK },
            { core::mem::offset_of!(KernelLayout, $field) },
        >()
    }};
}
pub(crate) use offset;

/// Userspace writes the value into the instruction before loading. A variable would be one more
/// page for every switch on the host to touch.
#[inline(always)]
pub fn patched<const MARK: u32, const AT: usize>() -> u64 {
    let value;
    // SAFETY: it only loads a constant.
    unsafe {
        core::arch::asm!(
            "{0} = {1} ll",
            out(reg) value,
            const (MARK as u64) << 32 | AT as u64,
            options(nostack, nomem),
        );
    }
    value
}

/// Element `index % LENGTH` of the part of the [`Shared`] that lies at `AT`.
#[inline(always)]
fn in_shared<T, const AT: usize, const LENGTH: usize>(index: u32) -> &'static mut T {
    let first = patched::<{ Shared::MARK }, AT>() as *mut T;
    // SAFETY: the verifier checks the access, and the map lives as long as the program.
    unsafe { &mut *first.add(index as usize % LENGTH) }
}

#[inline(always)]
pub fn control() -> &'static mut Control {
    in_shared::<_, { offset_of!(Shared, control) }, 1>(0)
}

#[inline(always)]
pub fn watch_flag(pid: u32) -> &'static mut u8 {
    in_shared::<_, { offset_of!(Shared, watched) }, WATCHED>(opaque(pid.into()) as u32)
}

#[inline(always)]
pub fn sleeper_slot(tid: u32) -> &'static mut u64 {
    in_shared::<_, { offset_of!(Shared, sleepers) }, SLEEPERS>(opaque(tid.into()) as u32)
}

#[inline(always)]
pub fn thread_slot(tid: u32) -> &'static mut Thread {
    in_shared::<_, { offset_of!(Shared, threads) }, THREAD_SLOTS>(opaque(tid.into()) as u32)
}

#[inline(always)]
pub fn kernel_name() -> &'static mut KernelName {
    in_shared::<_, { offset_of!(Shared, kernel_name) }, 1>(0)
}

/// An element of an array, for as long as the program runs.
#[inline(always)]
pub fn element<T>(array: &Array<T>, index: u32) -> Option<&'static mut T> {
    // SAFETY: the kernel keeps a map's memory alive while a program runs.
    array.get_ptr_mut(index).map(|pointer| unsafe { &mut *pointer })
}

/// An entry of a hash map, for as long as the program runs.
#[inline(always)]
pub fn entry<K, V>(map: &HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: as for `element`. An entry that is deleted meanwhile stays one of this map.
    map.get_ptr_mut(key).map(|pointer| unsafe { &mut *pointer })
}

/// Reads a word that others write, or whose range the verifier is to forget.
#[inline(always)]
pub fn load<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(place) }
}

#[inline(always)]
pub fn store<T: Copy>(place: &mut T, value: T) {
    // SAFETY: a mutable reference is valid for writes.
    unsafe { core::ptr::write_volatile(place, value) }
}

/// Hides a value's origin from the compiler, so that it keeps the bounds check that follows
/// in a form which the verifier understands.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: it changes nothing. An empty block would get a line record that the kernel refuses.
    unsafe { core::arch::asm!("{0} += 0", inout(reg) value, options(nostack, nomem)) };
    value
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { aya_ebpf::helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { aya_ebpf::helpers::bpf_get_smp_processor_id() }
}

/// The control record, while a recording runs.
#[inline(always)]
pub fn recording() -> Option<&'static mut Control> {
    Some(control()).filter(|control| load(&control.recording) != 0)
}
