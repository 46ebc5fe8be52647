//! Tells when a server's lock table does not show what its sessions wait behind. One such look
//! proves nothing, since the table changes while it is read.

/// For a server whose waits are all too short to be seen twice.
const TELLING_LOOKS: u32 = 5;

pub const WHY: &str = "some sessions wait for a lock whose holder could not be read from the server. \
                       A prepared transaction may hold it, or this version lays its locks out otherwise";

/// A thread, and the start of its sleep.
pub type Wait = (u32, u64);

#[derive(Default)]
pub struct Unexplained {
    at_last_look: Vec<Wait>,
    failed_looks: u32,
    has_found_holder: bool,
}

impl Unexplained {
    /// Takes the waits that lasted throughout a look and had nobody in front. True if we are blind.
    pub fn add_look(&mut self, waits: Vec<Wait>, found_holder: bool) -> bool {
        let lasts = waits.iter().any(|wait| self.at_last_look.contains(wait));
        self.failed_looks += u32::from(!waits.is_empty());
        self.has_found_holder |= found_holder;
        self.at_last_look = waits;
        lasts || (!self.has_found_holder && self.failed_looks >= TELLING_LOOKS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_without_a_holder_counts_if_it_lasts_or_if_no_holder_is_ever_found() {
        let blind_from = |sleeps: &[u64], found_holder| {
            let mut server = Unexplained::default();
            sleeps.iter().position(|since_ns| server.add_look(vec![(7, *since_ns)], found_holder))
        };
        assert_eq!(blind_from(&[1, 2, 2], true), Some(2));
        assert_eq!(blind_from(&[1, 2, 3, 4, 5, 6], false), Some(4));
        assert_eq!(blind_from(&[1, 2, 3, 4, 5, 6], true), None);
    }
}
