//! What every uprobe's program does around its own job: filter, gate and count its cost.

use crate::arch;
use crate::maps::{self, COSTS, element, load};
use crate::output;
use crate::task::{Ids, Task, user};
use crate::walk::{Walker, mix};
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::programs::ProbeContext;
use stalltrace_common::control::{Control, PROBES, Probe};
use stalltrace_common::events::{Call, kind};
use stalltrace_common::records::{LOST_STACK, Process, SumKey, Thread, WaitClass, Who};
use stalltrace_common::requests::NO_REQUEST;

/// A few dozen hits of a tight loop are this far ahead.
const TIGHT_NS: u64 = 4000;

/// A hit that counts: in a traced process, on a probe that is steady or inside its window.
pub struct Hit<'a> {
    context: &'a ProbeContext,
    pub control: &'static mut Control,
    pub process: &'static Process,
    pub thread: &'static mut Thread,
    pub probe: Probe,
    pub window: u32,
    /// Read with the stack.
    pub request: u64,
    /// The last program on this CPU ended this long before.
    gap_ns: u64,
}

/// The stack of a hit, and the call that its function is serving.
pub struct Taken {
    pub stack: u64,
    pub frame: u64,
    /// A hash of the frame and the return address, or 0.
    pub caller: u64,
}

#[inline(always)]
fn register(context: &ProbeContext, index: usize) -> u64 {
    // SAFETY: the context is a `pt_regs`, and the indices are the architecture's.
    unsafe { context.regs.cast::<u64>().add(index).read_volatile() }
}

#[inline(always)]
pub fn arguments(context: &ProbeContext) -> [u64; 3] {
    let [first, second, third] = arch::ARGUMENTS;
    [register(context, first), register(context, second), register(context, third)]
}

/// The probe that a link was made for.
#[inline(always)]
pub fn by_cookie(context: &ProbeContext) -> Option<Probe> {
    // SAFETY: the context is the program's.
    let cookie = unsafe { bpf_get_attach_cookie(context.regs.cast()) };
    // SAFETY: the probes are numbered from 0 without a gap.
    (cookie < PROBES as u64).then(|| unsafe { core::mem::transmute::<u8, Probe>(cookie as u8) })
}

/// The generation of a probe's arming, or 0 if it is armed in windows only.
#[inline(always)]
pub fn generation(control: &Control, probe: Probe) -> u64 {
    control.steady.get(maps::opaque(probe as u64) as usize).map_or(0, load)
}

impl Hit<'_> {
    #[inline(always)]
    pub fn register(&self, index: usize) -> u64 {
        register(self.context, index)
    }

    #[inline(always)]
    pub fn argument(&self, index: usize) -> u64 {
        self.register(arch::ARGUMENTS[index])
    }

    #[inline(always)]
    pub fn take_stack(&mut self) -> Taken {
        let Some(mut walker) = Walker::claim(self.thread.who.tid) else {
            return Taken { stack: LOST_STACK, frame: 0, caller: 0 };
        };
        walker.begin(self.thread.who, self.process.image);
        walker.scratch.stack.registers = arch::registers(|index| self.register(index));
        let stack = walker.finish();
        let frame = walker.scratch.caller_sp;
        let caller = mix(frame, walker.scratch.caller_pc);
        self.request = walker.request(self.process);
        walker.release();
        Taken { stack, frame, caller }
    }

    #[inline(always)]
    pub fn cpu(&self) -> u16 {
        cpu_of(self.window)
    }

    /// Whether this hit is deep in a run whose mean gap is too short to be told from the trap's cost.
    #[inline(always)]
    pub fn is_in_tight_loop(&mut self) -> bool {
        let most_ns = self.control.tight_gap_ns.get(maps::opaque(self.probe as u64) as usize);
        let earned_ns = self.thread.tightness_ns + most_ns.map_or(0, load);
        self.thread.tightness_ns = earned_ns.saturating_sub(self.gap_ns).min(4 * TIGHT_NS);
        self.window != 0 && self.thread.tightness_ns >= TIGHT_NS
    }

    #[inline(always)]
    pub fn add(&mut self, kind: u8, bucket: u8, stack: u64, value: u64, is_tight: bool) {
        let Who { tid, pid, .. } = self.thread.who;
        let small = [kind, bucket, self.probe as u8, is_tight.into()];
        let what = u64::from(self.window) << 32 | u64::from(u32::from_le_bytes(small));
        add_hit(Ids { tid, pid }.word(), what, stack, self.request, value);
    }

    #[inline(always)]
    pub fn report(&mut self, kind: u64, at_ns: u64, taken: &Taken, size_bytes: u64, pointer: u64) {
        self.thread.calls += 1;
        output::send(&Call {
            sequence: self.thread.calls,
            kind,
            who: self.thread.who,
            at_ns,
            off_cpu_ns: self.thread.off_cpu_ns,
            queued_ns: Task::current().sched_info().queued_ns,
            generation: generation(self.control, self.probe),
            window: self.window,
            cpu: maps::cpu() as u16,
            probe: self.probe as u16,
            stack: taken.stack,
            request: self.request,
            frame: taken.frame,
            size_bytes,
            pointer,
        });
    }

    #[inline(always)]
    pub fn report_entry(&mut self, taken: &Taken, size_bytes: u64, pointer: u64) {
        self.report(kind::ENTRY, maps::now_ns(), taken, size_bytes, pointer);
    }

    #[inline(always)]
    pub fn report_exit(&mut self, at_ns: u64, mut result: u64) {
        let frame = self.register(arch::SP) + arch::RETURN_ADDRESS_BYTES;
        let taken = Taken { stack: 0, frame, caller: 0 };
        let last = &self.thread.last_call;
        if last.result_at != 0 && last.result_frame == frame {
            result = if result as u32 == 0 { user(last.result_at).unwrap_or(0) } else { 0 };
        }
        self.report(kind::EXIT, at_ns, &taken, 0, result);
    }
}

/// As a call it is verified once, and not for each way that leads to it. That takes only five words.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn add_hit(ids: u64, what: u64, stack: u64, request: u64, value: u64) -> u32 {
    let Some(&mut Thread { who, .. }) = Ids::from_word(ids).watched_thread() else { return 0 };
    let (window, [kind, bucket, probe, is_tight]) =
        ((what >> 32) as u32, (what as u32).to_le_bytes());
    let (class, cpu) = (WaitClass { object: 0, call: probe.into(), flags: 0 }, cpu_of(window));
    let mut key = SumKey { who, stack, request, class, window, cpu, kind, bucket };
    if let Some(sum) = output::sum(maps::control(), &mut key) {
        sum.count += 1;
        sum.value += value;
        sum.max += u64::from(is_tight);
    }
    0
}

/// Only the sums of a window are kept apart by CPU.
#[inline(always)]
fn cpu_of(window: u32) -> u16 {
    if window == 0 { 0 } else { maps::cpu() as u16 }
}

#[inline(always)]
fn admit(context: &ProbeContext, probe: Probe, now_ns: u64) -> Option<Hit<'_>> {
    let control = maps::recording()?;
    let mut window = 0;
    if generation(control, probe) == 0 {
        if now_ns < load(&control.window_open_ns) || now_ns >= load(&control.window_close_ns) {
            return None;
        }
        window = load(&control.window) as u32;
    }
    // Someone else's probe at the same offset runs our program in their processes too.
    let ids = Ids::current();
    let process = ids.process().filter(|process| process.is_followed == 0)?;
    let thread = ids.thread_or_new(Task::current)?;
    let costs = element(&COSTS, maps::cpu())?;
    let gap_ns = now_ns.wrapping_sub(costs.last_probe_ns);
    if window != 0 {
        let io_calls = Task::current().io_calls();
        if thread.hit_window == window {
            costs.activity.window_io_calls += u64::from(io_calls.wrapping_sub(thread.hit_io_calls));
        }
        (thread.hit_window, thread.hit_io_calls) = (window, io_calls);
    }
    Some(Hit { context, control, process, thread, probe, window, request: NO_REQUEST, gap_ns })
}

/// Runs `job` if the hit counts. The result of 0 keeps perf from making a sample of it.
#[inline(always)]
pub fn run(
    context: &ProbeContext,
    probe: Probe,
    exit: bool,
    job: impl FnOnce(&mut Hit, u64),
) -> u32 {
    let began_ns = maps::now_ns();
    let mut window = 0;
    if let Some(mut hit) = admit(context, probe, began_ns) {
        job(&mut hit, began_ns);
        window = hit.window;
    }
    charge_probe(probe as u32, exit.into(), window, began_ns)
}

#[inline(always)]
pub fn on_entry(context: &ProbeContext, probe: Probe, job: impl FnOnce(&mut Hit)) -> u32 {
    // A closure that is not inlined puts a type into the BTF that the kernel refuses.
    run(
        context,
        probe,
        false,
        #[inline(always)]
        |hit, _| job(hit),
    )
}

#[inline(always)]
pub fn on_exit(context: &ProbeContext, probe: Probe) -> u32 {
    run(
        context,
        probe,
        true,
        #[inline(always)]
        |hit, at_ns| hit.report_exit(at_ns, hit.register(arch::RESULT)),
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn charge_probe(probe: u32, exits: u64, window: u32, began_ns: u64) -> u32 {
    let Some(costs) = element(&COSTS, maps::cpu()) else { return 0 };
    costs.last_probe_ns = maps::now_ns();
    let program_ns = costs.last_probe_ns - began_ns;
    let probe = maps::opaque(probe.into()) as usize;
    let (Some(all), Some(windowed)) = (costs.all.get_mut(probe), costs.windowed.get_mut(probe))
    else {
        return 0;
    };
    output::add_cost(all, program_ns);
    all.exits += exits;
    if window != 0 {
        output::add_cost(windowed, program_ns);
        costs.activity.traced_ns = began_ns;
        windowed.exits += exits;
    }
    0
}

/// A second trap that comes later than this was interrupted on the way.
const LONGEST_TRAP_NS: u64 = 100_000;

#[aya_ebpf::macros::uprobe]
fn enter_trap_timer(context: ProbeContext) -> u32 {
    run(&context, Probe::TrapTimer, false, |_, now_ns| {
        if let Some(costs) = element(&COSTS, maps::cpu())
            && now_ns - costs.last_probe_ns < LONGEST_TRAP_NS
        {
            costs.timed_traps += 1;
            costs.timed_traps_ns += now_ns - costs.last_probe_ns;
        }
    })
}
