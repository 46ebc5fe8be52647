//! Tells the samples of threads that spin while they wait.

use crate::capture::{Label, LabelId};
use crate::collect::cache::Cache;
use crate::collect::context::Context;
use crate::process::{Serial, memory};
use stalltrace_common::events::CpuSample;
use stalltrace_common::records::NO_CALL;

const MOST_PLACES: usize = 50_000;

/// The instructions by which code tells the CPU that it spins: `pause`; or `yield`, `wfe` and `isb`.
const HINTS: &[&[u8]] = match cfg!(target_arch = "aarch64") {
    true => &[&[0x3f, 0x20, 0x03, 0xd5], &[0x5f, 0x20, 0x03, 0xd5], &[0xdf, 0x3f, 0x03, 0xd5]],
    false => &[&[0xf3, 0x90]],
};

#[derive(Default)]
pub struct Spinning {
    /// By a family and an address in its code.
    places: Cache<(Serial, u64), bool, MOST_PLACES>,
}

impl Spinning {
    /// Such a hint takes far longer than the rest of its loop, so most samples fall at it or just after.
    pub fn label(&mut self, sample: &CpuSample, cx: &mut Context) -> Option<LabelId> {
        let process = cx.tracker.process(sample.who)?;
        let is_at_hint = || {
            let code = memory::read::<[u8; 8]>(sample.who.tid, sample.pc.wrapping_sub(4));
            let (before, after) = code.as_ref().map_or((&[][..], &[][..]), |own| own.split_at(4));
            HINTS.iter().any(|hint| before.ends_with(hint) || after.starts_with(hint))
        };
        let variable = match sample.call {
            call if libc::c_long::from(call) == libc::SYS_sched_yield => None,
            NO_CALL
                if *self.places.entries.get_or_insert((process.family, sample.pc), is_at_hint) =>
            {
                process.variable_at(sample.argument).map(|(name, _)| name.to_owned())
            }
            _ => return None,
        };
        let label = Label([(Label::SPIN.into(), variable.unwrap_or_default())].into());
        cx.files.intern(label, &mut cx.out)
    }
}
