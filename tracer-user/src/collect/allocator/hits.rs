//! Makes observations of what the uprobes report, and of page faults.

use crate::capture::ThreadId;
use crate::collect::context::Context;
use crate::observation::{Call, HitKind, Hits, Observation, PageFaults};
use crate::probes::TrapsNs;
use stalltrace_common::control::Probe;
use stalltrace_common::events;
use stalltrace_common::records::{Sum, SumKey, sum_kind};

pub fn call(
    call: &events::Call,
    exit: bool,
    traps_ns: &TrapsNs,
    cx: &mut Context,
) -> Option<Observation> {
    let probe = *Probe::ALL.get(usize::from(call.probe))?;
    Some(Observation::Call(Call {
        thread: cx.thread(call.who, call.who.born_ns)?,
        address_space: cx.tracker.process(call.who)?.serial.0,
        stack: call.stack,
        request: cx.statements.request(call.request),
        probe,
        exit,
        sequence: call.sequence,
        at_ns: call.at_ns,
        off_cpu_ns: call.off_cpu_ns,
        queued_ns: call.queued_ns,
        generation: call.generation,
        window: call.window,
        cpu: call.cpu,
        frame: call.frame,
        size_bytes: call.size_bytes,
        pointer: call.pointer,
        traps_ns: traps_ns[probe as usize],
    }))
}

pub fn summed(
    thread: ThreadId,
    key: &SumKey,
    sum: Sum,
    at_ns: u64,
    cx: &mut Context,
) -> Option<Observation> {
    let (SumKey { stack, window, cpu, .. }, Sum { count, value, max: tight, .. }) = (*key, sum);
    let request = cx.statements.request(key.request);
    let kind = match key.kind {
        sum_kind::PAGE_FAULT => {
            let faults =
                PageFaults { thread, stack, request, at_ns, samples: count, faults: value };
            return Some(Observation::PageFaults(faults));
        }
        sum_kind::ALLOCATION => HitKind::Allocation(key.bucket),
        sum_kind::FREE => HitKind::Free,
        sum_kind::REUSE => HitKind::Reuse,
        _ => HitKind::SlowPath,
    };
    let probe = *Probe::ALL.get(key.class.call as usize)?;
    let hits =
        Hits { thread, stack, request, probe, kind, at_ns, window, cpu, count, value, tight };
    // A size gate may have taken them all.
    (count > 0).then_some(Observation::Hits(hits))
}
