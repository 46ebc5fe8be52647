//! The stack walker that serves every probe.
//!
//! Linux 5.10 has no `bpf_loop`, and on arm64 cannot mix tail calls with functions. But it
//! verifies an exported function once, on its own, however often it is called. Such a function
//! takes only integers, so the walk's state lives in a [`Scratch`] that it finds by number.
//!
//! Any kernel follows each turn of a loop anew, with all its branches, and that is most of what our
//! start costs. So the body of every loop is such a function.

use crate::arch::ARCH;
use crate::fetch::{Fetched, Fetching};
use crate::maps::{self, EVENTS, SCRATCH, SEEN, SEEN_ENTRIES, element, load, opaque, store};
use crate::output;
use crate::requests::{RequestScratch, read_request};
use crate::rules::{self, NO_RULE};
use crate::saved::{Copied, Saved};
use crate::task::Task;
use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE};
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::generated;
use stalltrace_common::events::{self, BLOCK_BYTES, MAX_FRAMES, MAX_KERNEL_FRAMES, kind};
use stalltrace_common::records::{Image, LOST_STACK, Process, SCRATCH_BYTES, SCRATCH_PER_CPU, Who};
use stalltrace_common::requests::NO_REQUEST;
use stalltrace_common::rule::{Rule, RuleKind};
use stalltrace_common::unwind::{self, End, MAX_USER_FRAMES};

/// The plain frames that one call may walk. The verifier's work grows with it.
const RUN_FRAMES: u32 = 24;
/// A long loop is cut into calls of this many turns.
const BATCH: u32 = 8;
const _: () = assert!(MAX_USER_FRAMES.is_multiple_of(BATCH as usize));
/// The rule of every x86-64 function that keeps a frame pointer.
const FRAMED: Rule = Rule::new(RuleKind::Fp, 16, -16, -8);
/// How much of a stack is sent to userspace when the walk meets unknown code.
const COPIED_BLOCKS: u64 = 32;

/// Programs that run with interrupts off cannot meet on one CPU, and share a work area.
pub const INTERRUPTS_OFF: u32 = 0;
pub const PAGE_FAULT: u32 = 1;
/// A uprobe's program can be preempted by another's, so they have the rest to choose from.
const FIRST_FOR_UPROBES: u32 = 2;

#[repr(C)]
pub struct Scratch {
    pub stack: events::Stack,
    frames: [u64; MAX_FRAMES],
    pub image: Image,
    /// The thread whose uprobe uses it, or 0.
    owner: u32,
    pub salt: u64,
    pub checked_mapping: u64,
    pub search: [u32; 2],
    /// The stack pointer and return address of the innermost frame's caller, or 0.
    pub caller_sp: u64,
    pub caller_pc: u64,
    pub fetched: Fetched,
    pub request: RequestScratch,
}

const _: () = assert!(size_of::<Scratch>() <= SCRATCH_BYTES);

impl Scratch {
    /// How many more user frames are kept.
    #[inline(always)]
    fn room(&self) -> u32 {
        MAX_USER_FRAMES as u32 + self.stack.kernel_frames - self.stack.frames
    }

    #[inline(always)]
    fn note_frame(&mut self, address: u64) {
        self.frames[opaque(self.stack.frames.into()) as usize % MAX_FRAMES] = address;
        self.stack.frames += 1;
        self.stack.id = mix(self.stack.id, address);
    }
}

#[inline(always)]
pub const fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The slot that holds a hash once it has been seen.
#[inline(always)]
pub fn seen(id: u64) -> Option<&'static mut u64> {
    Some(&mut element(&SEEN, 0)?[opaque(id >> 40) as usize % SEEN_ENTRIES])
}

/// A work area, and the stack being taken in it.
pub struct Walker {
    slot: u32,
    pub scratch: &'static mut Scratch,
}

impl Walker {
    #[inline(always)]
    pub fn of(context: u32) -> Option<Walker> {
        let slot = maps::cpu() * SCRATCH_PER_CPU + context;
        Some(Walker { slot, scratch: element(&SCRATCH, slot)? })
    }

    #[inline(always)]
    pub fn claim(tid: u32) -> Option<Walker> {
        let slot = claim_scratch(tid);
        Some(Walker { slot, scratch: element(&SCRATCH, slot)? })
    }

    #[inline(always)]
    pub fn release(self) {
        store(&mut self.scratch.owner, 0);
    }

    #[inline(always)]
    pub fn begin(&mut self, who: Who, image: Image) {
        self.scratch.stack.who = who;
        self.scratch.stack.kernel_frames = 0;
        self.scratch.image = image;
    }

    #[inline(always)]
    pub fn add_kernel_frames(&mut self, context: *mut c_void) {
        let (into, size) = (self.scratch.frames.as_mut_ptr().cast(), MAX_KERNEL_FRAMES as u32 * 8);
        // SAFETY: `context` is the program's, and the frames have room for `size` bytes.
        let bytes = unsafe { generated::bpf_get_stack(context, into, size, 0) };
        self.scratch.stack.kernel_frames = (bytes as i32).max(0) as u32 / 8;
    }

    #[inline(always)]
    pub fn start_from_saved_registers(&mut self, address: u64) {
        self.scratch.stack.registers = Copied::of(address).registers();
    }

    /// Walks the running thread's user stack from `stack.registers`, and gives the stack's id.
    #[inline(always)]
    pub fn finish(&mut self) -> u64 {
        walk_stack(self.slot, 1)
    }

    /// The id of what the running thread is doing for whom.
    #[inline(always)]
    pub fn request(&mut self, process: &Process) -> u64 {
        if process.sessions.pointer == 0 {
            return NO_REQUEST;
        }
        self.scratch.request.layout = process.sessions;
        read_request(self.slot)
    }

    #[inline(always)]
    pub fn finish_without_user_frames(&mut self) -> u64 {
        walk_stack(self.slot, 0)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn claim_scratch(tid: u32) -> u32 {
    let first = maps::cpu() * SCRATCH_PER_CPU;
    for context in FIRST_FOR_UPROBES..SCRATCH_PER_CPU {
        if let Some(scratch) = element(&SCRATCH, first + context)
            && load(&scratch.owner) == 0
        {
            store(&mut scratch.owner, tid);
            return first + context;
        }
    }
    u32::MAX
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_stack(slot: u32, with_user_frames: u32) -> u64 {
    let Some(scratch) = element(&SCRATCH, slot) else { return LOST_STACK };
    scratch.salt = mix(1, mix(2, scratch.image.id.into()));
    scratch.stack.id = scratch.salt;
    for first in (0..MAX_KERNEL_FRAMES as u32).step_by(BATCH as usize) {
        if hash_kernel_frames(slot, first) == 0 {
            break;
        }
    }
    scratch.stack.frames = load(&scratch.stack.kernel_frames);
    scratch.stack.end = 0;
    (scratch.checked_mapping, scratch.caller_sp, scratch.caller_pc) = (0, 0, 0);
    scratch.fetched.forget();
    // A worker of io_uring never leaves the kernel, and has no user stack.
    if with_user_frames != 0 && scratch.stack.registers.sp != 0 {
        scratch.stack.end = End::TooDeep as u32;
        repeat(MAX_USER_FRAMES as u32 / BATCH, || walk_batch(slot));
    }
    publish_stack(slot)
}

/// Calls an exported function up to so many times. 0 if that gave 0, which ends the calls.
#[inline(always)]
fn repeat(times: u32, call: impl Fn() -> u32) -> u32 {
    (0..times).all(|_| call() != 0).into()
}

/// 0 once there are no more.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn hash_kernel_frames(slot: u32, first: u32) -> u32 {
    let Some(scratch) = element(&SCRATCH, slot) else { return 0 };
    for step in 0..BATCH {
        let index = first.wrapping_add(step);
        if index >= load(&scratch.stack.kernel_frames) {
            return 0;
        }
        let frame = scratch.frames[opaque(index.into()) as usize % MAX_FRAMES];
        scratch.stack.id = mix(load(&scratch.stack.id), frame);
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_batch(slot: u32) -> u32 {
    repeat(BATCH, || walk_frames(slot))
}

/// Notes the present frame and steps to its caller, and then runs on. 0 ends the walk.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn walk_frames(slot: u32) -> u32 {
    let Some(scratch) = element(&SCRATCH, slot) else { return 0 };
    if scratch.room() == 0 {
        return 0;
    }
    let address = scratch.stack.registers.code_address();
    let rule = rules::rule(scratch, slot, address);
    if rule == NO_RULE {
        scratch.stack.end = End::UnknownCode as u32;
        return 0;
    }
    scratch.note_frame(address);
    match unwind::step(ARCH, Rule(rule), &scratch.stack.registers, &mut Fetching(slot)) {
        Ok(caller) => {
            scratch.stack.registers = caller;
            if scratch.caller_sp == 0 {
                (scratch.caller_sp, scratch.caller_pc) = (caller.sp, caller.pc);
            }
        }
        Err(end) => {
            scratch.stack.end = end as u32;
            return 0;
        }
    }
    repeat(RUN_FRAMES, || run_on(slot));
    1
}

/// Walks a frame that needs no call: a plain rule from the cache, and words that are at hand. 0 if
/// it is not one of those.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn run_on(slot: u32) -> u32 {
    let (Some(scratch), Some(cache)) = (element(&SCRATCH, slot), element(&maps::RULE_CACHE, 0))
    else {
        return 0;
    };
    let (frame, memory) = (&scratch.stack.registers, &mut scratch.fetched);
    let address = frame.code_address();
    let stepped = match rules::cached(cache, address ^ scratch.salt).map(Rule) {
        // With a constant, the processor goes on to the next frame before the rule has arrived.
        Some(FRAMED) => unwind::step(ARCH, FRAMED, frame, memory),
        Some(rule) if rule.is_plain() => unwind::step(ARCH, rule, frame, memory),
        _ => return 0,
    };
    let Some(caller) = stepped.ok().filter(|_| scratch.room() != 0) else { return 0 };
    scratch.stack.registers = caller;
    scratch.note_frame(address);
    1
}

/// Gives the stack its id, and sends it to userspace unless that has it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn publish_stack(slot: u32) -> u64 {
    let Some(scratch) = element(&SCRATCH, slot) else { return LOST_STACK };
    let mut id = mix(scratch.stack.id, scratch.stack.end.into());
    let unfinished = scratch.stack.end == End::UnknownCode as u32;
    // Copies may fill half the ring. Past that, the stack stays incomplete.
    let copy = unfinished
        && EVENTS.query(BPF_RB_AVAIL_DATA.into()) < EVENTS.query(BPF_RB_RING_SIZE.into()) / 2;
    if copy {
        id = mix(mix(id, maps::now_ns()), slot.into());
    }
    // Clear of `NO_STACK` and `LOST_STACK`.
    id |= 2;
    let Some(seen) = seen(id) else { return LOST_STACK };
    if load(seen) == id {
        return id;
    }
    if copy {
        copy_stack(id, scratch.stack.registers.sp);
    }
    scratch.stack.kind = kind::STACK;
    scratch.stack.id = id;
    scratch.stack.at_ns = maps::now_ns();
    scratch.stack.image = scratch.image.id;
    let frames = opaque(scratch.stack.frames.into()) % MAX_FRAMES as u64;
    if !output::send_part(scratch, size_of::<events::Stack>() as u64 + frames * 8) {
        return LOST_STACK;
    }
    store(seen, id);
    id
}

/// Sends the stack's memory, for userspace to walk once it has read the new code's table.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_stack(id: u64, sp: u64) -> u32 {
    // A thread's stack ends where its thread-local storage begins.
    let end = Task::current().thread_pointer().wrapping_sub(sp);
    // Begin in the red zone, where an epilogue may have left the caller's frame pointer.
    let first = sp.wrapping_sub(128) & !(BLOCK_BYTES as u64 - 1);
    for block in 0..COPIED_BLOCKS {
        let address = first.wrapping_add(block * BLOCK_BYTES as u64);
        if copy_block(id, address, sp, end) == 0 {
            break;
        }
    }
    0
}

/// 0 once the block is past the stack's end, which is at most `length` above `sp`.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn copy_block(id: u64, address: u64, sp: u64, length: u64) -> u32 {
    if address.saturating_sub(sp) > length {
        return 0;
    }
    let Some(mut entry) = EVENTS.reserve::<events::StackBytes>(0) else { return 0 };
    // SAFETY: the entry is ours until it is submitted, and any bytes are a valid event.
    let event = unsafe { entry.assume_init_mut() };
    (event.kind, event.id, event.address) = (kind::STACK_BYTES, id, address);
    let into = event.words.as_mut_ptr().cast();
    // SAFETY: the helper checks the source, and the destination has `BLOCK_BYTES` bytes.
    if unsafe { generated::bpf_probe_read_user(into, BLOCK_BYTES as u32, address as _) } != 0 {
        entry.discard(BPF_RB_NO_WAKEUP.into());
        return (address <= sp).into();
    }
    entry.submit(BPF_RB_NO_WAKEUP.into());
    1
}
