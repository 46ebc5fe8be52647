//! Tells the samples of threads that spin while they wait.

use crate::capture::{Label, LabelId};
use crate::collect::context::Context;
use stalltrace_common::events::CpuSample;
use stalltrace_common::records::NO_CALL;

/// The instructions by which code tells the CPU that it spins: `pause`; or `yield`, `wfe` and `isb`.
const HINTS: &[&[u8]] = match cfg!(target_arch = "aarch64") {
    true => &[&[0x3f, 0x20, 0x03, 0xd5], &[0x5f, 0x20, 0x03, 0xd5], &[0xdf, 0x3f, 0x03, 0xd5]],
    false => &[&[0xf3, 0x90]],
};

/// Such a hint takes far longer than the rest of its loop, so most samples fall at it or just after.
pub fn label(sample: &CpuSample, cx: &mut Context) -> Option<LabelId> {
    let code = sample.code.to_ne_bytes();
    let (before, after) = code.split_at(4);
    let variable = match sample.call {
        call if libc::c_long::from(call) == libc::SYS_sched_yield => None,
        NO_CALL if HINTS.iter().any(|hint| before.ends_with(hint) || after.starts_with(hint)) => {
            let process = cx.tracker.process(sample.who)?;
            process.variable_at(sample.argument).map(|(name, _)| name.to_owned())
        }
        _ => return None,
    };
    let label = Label([(Label::SPIN.into(), variable.unwrap_or_default())].into());
    cx.files.intern(label, &mut cx.out)
}
