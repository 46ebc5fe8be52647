//! Samples of what runs on the CPUs.

mod spinning;

use super::context::Context;
use super::system_calls;
use crate::observation::{CpuSample, Observation, ProbeSet};
use stalltrace_common::events;

pub fn sample(
    sample: &events::CpuSample,
    steady: ProbeSet,
    cx: &mut Context,
) -> Option<Observation> {
    cx.statements.weigh(sample.request, sample.period_ns, &mut cx.out);
    Some(Observation::CpuSample(CpuSample {
        thread: cx.thread(sample.who, sample.at_ns)?,
        stack: sample.stack,
        request: cx.statements.request(sample.request),
        label: cx.files.label(sample.file).or_else(|| spinning::label(sample, cx)),
        sleeps: sample.sleeps,
        io_calls: sample.io_calls as u32,
        at_ns: sample.at_ns,
        period_ns: sample.period_ns,
        in_window: sample.in_window != 0,
        slow_call: system_calls::slow_path(sample.call),
        steady,
    }))
}
