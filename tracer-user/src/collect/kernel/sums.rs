//! Drains the kernel's sums. There are two sets, and one is drained while the other fills.

use crate::budget::Cadence;
use crate::collect::context::Context;
use crate::sys;
use stalltrace_common::records::{Sum, SumKey, sum_kind};

#[derive(Default)]
pub struct Sums {
    /// The span over which the idle set was filled.
    pub idle_ns: [u64; 2],
    /// These wait until the ring has been read, which holds their stacks. Each has its time.
    pub drained: Vec<(SumKey, Sum, u64)>,
    pub drained_until_ns: Option<u64>,
}

impl Sums {
    pub fn due_ns(&self, cadence: &Cadence, cx: &Context) -> u64 {
        let (gap_ns, last_ns) = (cadence.drain_ns(), self.idle_ns[1]);
        last_ns + gap_ns - (last_ns - cx.start_ns) % gap_ns
    }

    /// If it was due, gives the time since the drain before.
    pub fn drain_if_due(&mut self, cadence: &mut Cadence, cx: &mut Context) -> Option<u64> {
        let now_ns = sys::now_ns();
        (cx.end_ns.is_none() && now_ns >= self.due_ns(cadence, cx)).then_some(())?;
        self.drain(now_ns, cx);
        // The sums of a window are few in the capture, however many their lengths make them here.
        let is_of_a_thread = |key: &SumKey| {
            key.kind == sum_kind::UNATTRIBUTED || (key.kind == sum_kind::WAIT && key.window == 0)
        };
        let wait_sums = self.drained.iter().filter(|(key, ..)| is_of_a_thread(key)).count();
        let filled_share = self.drained.len() as f64 / f64::from(cx.maps.capacity.sums);
        cadence.note_drain(now_ns.saturating_sub(cx.start_ns), wait_sums, filled_share);
        Some(now_ns - self.idle_ns[0])
    }

    pub fn drain(&mut self, now_ns: u64, cx: &mut Context) {
        let [from_ns, to_ns] = self.idle_ns;
        let at_ns = from_ns.midpoint(to_ns);
        if let Err(error) = cx.maps.drain_sums(|key, sum| self.drained.push((*key, *sum, at_ns))) {
            cx.out.warn(format!("some sums could not be read: {error}"));
        }
        (self.drained_until_ns, self.idle_ns) = (Some(to_ns), [to_ns, now_ns]);
    }
}
