//! Remembers the causes for which a capture was saved, so that a repeat is only counted. It does no I/O.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const MOST_KNOWN: usize = 1000;
/// A known cause is saved again if it costs this many times what the saved one did, or after this long.
const WORSE_TIMES: u64 = 4;
const REMEMBERED_NS: u64 = 86_400_000_000_000;

/// One stall, or one end of a process.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub began_ns: u64,
    pub cost_ns: u64,
}

pub struct Known {
    pub path: PathBuf,
    pub times: u64,
    /// The one that the capture holds.
    pub occurrence: Occurrence,
}

#[derive(Default)]
pub struct SavedCauses(BTreeMap<String, Known>);

impl SavedCauses {
    /// The capture that stands for an occurrence, if there is one: its own, or that of an earlier one with its cause.
    pub fn find(
        &mut self,
        cause: &str,
        now: Occurrence,
        exists: impl Fn(&Path) -> bool,
    ) -> Option<&mut Known> {
        self.0.get_mut(cause).filter(|Known { path, occurrence: saved, .. }| {
            let is_alike = now.began_ns < saved.began_ns + REMEMBERED_NS
                && now.cost_ns / WORSE_TIMES < saved.cost_ns;
            (is_alike || now.began_ns == saved.began_ns) && exists(path)
        })
    }

    pub fn add(&mut self, cause: String, occurrence: Occurrence, path: PathBuf) {
        if self.0.len() >= MOST_KNOWN {
            let oldest_ns = self.0.values().map(|known| known.occurrence.began_ns).min();
            self.0.retain(|_, known| Some(known.occurrence.began_ns) != oldest_ns);
        }
        self.0.insert(cause, Known { path, times: 1, occurrence });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_stands_for_a_repeat_unless_that_is_far_worse_or_the_file_is_gone() {
        let mut saved = SavedCauses::default();
        saved.add("a".into(), Occurrence { began_ns: 1, cost_ns: 200 }, "a.stall".into());
        let mut stands = |cause, began_ns, cost_ns, exists| {
            saved.find(cause, Occurrence { began_ns, cost_ns }, |_| exists).is_some()
        };
        assert!(
            stands("a", 9, 300, true) && stands("a", 9, 100, true) && stands("a", 1, 900, true)
        );
        assert!(!stands("b", 9, 200, true) && !stands("a", 9, 800, true));
        assert!(!stands("a", 9, 200, false) && !stands("a", 2 * REMEMBERED_NS, 200, true));
    }
}
