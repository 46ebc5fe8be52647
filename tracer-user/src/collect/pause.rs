//! A time with nothing attached, which no schedule or budget notices.

use super::sleepers::CROWD_AGE_NS;
use super::{Collector, Sink};
use crate::budget::Hooked;
use crate::probes::Order;
use crate::sys;
use anyhow::Result;

impl Collector {
    /// Pauses until `wait` returns, and gives the length of that.
    pub fn pause(
        &mut self,
        sink: &mut dyn Sink,
        wait: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<u64> {
        let began_ns = sys::now_ns();
        self.probes.driver.order(Order::Pause);
        self.probes.driver.settle();
        if let Some(hooks) = &mut self.probes.hooks {
            hooks.take_census(Hooked::Off, None)?;
            hooks.watch_wakes(false)?;
        }
        self.maps.control.set_recording(false);
        let waited = wait();
        self.maps.control.set_recording(true);
        // The waits of the pause have no examples, so they are left out. Meanwhile the hooks note no
        // registers, so nothing else is done in that time.
        self.maps.control.set_report_waits(false);
        if let Some(hooks) = &mut self.probes.hooks {
            hooks.take_census(self.census.hooked(), None)?;
        }
        self.maps.control.set_report_waits(self.options.kinds.wait);
        self.take_census(sink)?;
        // Those that are still open would have been given their stacks meanwhile.
        self.catch_sleepers(CROWD_AGE_NS, sink)?;
        self.probes.driver.order(Order::Resume);
        self.probes.driver.settle();
        let paused_ns = sys::now_ns() - began_ns;
        self.census.skip(paused_ns);
        self.sums.skip(paused_ns);
        self.start_ns += paused_ns;
        self.housekeeping_ns += paused_ns;
        Ok(waited.map(|()| paused_ns)?)
    }
}
