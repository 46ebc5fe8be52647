//! Knows which troubles have been saved, so that a repeat is only counted. It does no I/O.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

const MOST_KNOWN: usize = 1000;
/// A known trouble is saved again if it costs this many times what the saved one did, or after this long.
const WORSE_TIMES: u64 = 4;
const REMEMBERED_NS: u64 = 86_400_000_000_000;

/// One time that a trouble came.
#[derive(Clone, Copy)]
pub struct Occurrence {
    pub began_ns: u64,
    pub cost_ns: u64,
}

pub struct Known {
    pub path: PathBuf,
    pub times: u64,
    pub saved: Occurrence,
}

/// By their causes.
#[derive(Default)]
pub struct Troubles(BTreeMap<String, Known>);

impl Troubles {
    /// The capture that stands for an occurrence, if there is one: its own, or one of its like.
    pub fn find(
        &mut self,
        cause: &str,
        now: Occurrence,
        exists: impl Fn(&Path) -> bool,
    ) -> Option<&mut Known> {
        self.0.get_mut(cause).filter(|Known { path, saved, .. }| {
            let is_alike = now.began_ns < saved.began_ns + REMEMBERED_NS
                && now.cost_ns / WORSE_TIMES < saved.cost_ns;
            (is_alike || now.began_ns == saved.began_ns) && exists(path)
        })
    }

    pub fn add(&mut self, cause: String, saved: Occurrence, path: PathBuf) {
        if self.0.len() >= MOST_KNOWN {
            let oldest_ns = self.0.values().map(|known| known.saved.began_ns).min();
            self.0.retain(|_, known| Some(known.saved.began_ns) != oldest_ns);
        }
        self.0.insert(cause, Known { path, times: 1, saved });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capture_stands_for_a_repeat_unless_that_is_far_worse_or_the_file_is_gone() {
        let mut troubles = Troubles::default();
        troubles.add("a".into(), Occurrence { began_ns: 1, cost_ns: 200 }, "a.stall".into());
        let mut stands = |cause, began_ns, cost_ns, exists| {
            troubles.find(cause, Occurrence { began_ns, cost_ns }, |_| exists).is_some()
        };
        assert!(
            stands("a", 9, 300, true) && stands("a", 9, 100, true) && stands("a", 1, 900, true)
        );
        assert!(!stands("b", 9, 200, true) && !stands("a", 9, 800, true));
        assert!(!stands("a", 9, 200, false) && !stands("a", 2 * REMEMBERED_NS, 200, true));
    }
}
