//! Notices that a linked list runs in a circle, within three rounds and with no record of its links
//! (Brent's method).

#[derive(Default)]
pub struct CycleGuard {
    mark: Option<u64>,
    steps: u64,
}

impl CycleGuard {
    /// `None` once the list has come back to an earlier address.
    pub fn visit(&mut self, address: u64) -> Option<()> {
        if self.mark == Some(address) {
            return None;
        }
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.mark = Some(address);
        }
        Some(())
    }
}
