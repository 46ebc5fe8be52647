//! Tells when a server's lock table does not show what its sessions wait behind. One such reading
//! proves nothing, since the table changes while it is read.

/// So many readings without any holder suffice, for a server whose waits are too short to be seen twice.
const TELLING_READINGS: u32 = 5;

pub const WHY: &str = "some sessions wait for a lock whose holder could not be read from the server. \
                       A prepared transaction may hold it, or this version lays its locks out otherwise";

/// A thread, and the start of its sleep.
pub type Wait = (u32, u64);

#[derive(Default)]
pub struct Unexplained {
    at_last_reading: Vec<Wait>,
    failed_readings: u32,
    has_found_holder: bool,
}

impl Unexplained {
    /// Takes the waits that lasted throughout a reading and had nobody in front. True if the table
    /// is taken to be unreadable.
    pub fn add_reading(&mut self, waits: Vec<Wait>, found_holder: bool) -> bool {
        let lasts = waits.iter().any(|wait| self.at_last_reading.contains(wait));
        self.failed_readings += u32::from(!waits.is_empty());
        self.has_found_holder |= found_holder;
        self.at_last_reading = waits;
        lasts || (!self.has_found_holder && self.failed_readings >= TELLING_READINGS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_without_a_holder_counts_if_it_lasts_or_if_no_holder_is_ever_found() {
        let blind_from = |sleeps: &[u64], found_holder| {
            let mut server = Unexplained::default();
            sleeps
                .iter()
                .position(|since_ns| server.add_reading(vec![(7, *since_ns)], found_holder))
        };
        assert_eq!(blind_from(&[1, 2, 2], true), Some(2));
        assert_eq!(blind_from(&[1, 2, 3, 4, 5, 6], false), Some(4));
        assert_eq!(blind_from(&[1, 2, 3, 4, 5, 6], true), None);
    }
}
