//! Joins surges into episodes, says when each is to be saved, and knows which have been. It does no I/O.

use super::judge::Surge;
use std::collections::BTreeMap;
use std::path::PathBuf;

const SECOND: u64 = 1_000_000_000;
/// An episode has ended once this long has passed without a surge.
const CALM_NS: u64 = 2 * SECOND;
/// One that goes on is saved when it has lasted this long.
const LASTING_NS: u64 = 15 * SECOND;
const MOST_KNOWN: usize = 1000;
/// A known trouble is saved again if it costs this many times what the saved one did, or after this long.
const WORSE_TIMES: u64 = 4;
const REMEMBERED_NS: u64 = 86_400 * SECOND;

struct Open {
    /// One for each name, with all of its time.
    surges: Vec<Surge>,
    is_told: bool,
}

#[derive(Default)]
pub struct Episodes(Option<Open>);

impl Open {
    fn end_ns(&self) -> u64 {
        self.surges.iter().map(|surge| surge.span_ns.end).max().unwrap_or(0)
    }

    /// The costliest that counts, unless it has been told.
    fn tell(&mut self) -> Option<Surge> {
        let counting = self.surges.iter().filter(|surge| surge.counts() && !self.is_told);
        let worst = counting.max_by_key(|surge| surge.cost_ns)?.clone();
        self.is_told = true;
        Some(worst)
    }
}

impl Episodes {
    /// Takes the surges up to `until_ns`, and gives the episodes that are now to be told.
    pub fn add(&mut self, surges: Vec<Surge>, until_ns: u64) -> Vec<Surge> {
        let mut due = Vec::new();
        for surge in surges {
            due.extend(self.close_if_calm(surge.span_ns.start));
            let open = self.0.get_or_insert(Open { surges: Vec::new(), is_told: false });
            let goes_on = |known: &&mut Surge| {
                known.name == surge.name && known.span_ns.end >= surge.span_ns.start
            };
            match open.surges.iter_mut().rfind(goes_on) {
                Some(known) => {
                    known.span_ns.end = known.span_ns.end.max(surge.span_ns.end);
                    known.cost_ns += surge.cost_ns;
                }
                None => {
                    open.surges.retain(|known| {
                        known.counts() && !open.is_told || known.span_ns.end >= surge.span_ns.start
                    });
                    open.surges.push(surge);
                }
            }
        }
        due.extend(self.close_if_calm(until_ns));
        if let Some(open) = &mut self.0
            && open.surges.iter().any(|surge| surge.span_ns.start + LASTING_NS <= until_ns)
        {
            due.extend(open.tell());
        }
        due
    }

    fn close_if_calm(&mut self, at_ns: u64) -> Option<Surge> {
        self.0.take_if(|open| open.end_ns() + CALM_NS <= at_ns)?.tell()
    }

    /// Whether one has begun that has yet to be told.
    pub fn is_under_way(&self) -> bool {
        self.0.as_ref().is_some_and(|open| !open.is_told && open.surges.iter().any(Surge::counts))
    }

    /// For the end of a recording.
    pub fn cut_short(&mut self) -> Option<Surge> {
        self.0.as_mut()?.tell()
    }
}

/// A trouble that has been saved.
pub struct Known {
    pub path: PathBuf,
    pub times: u64,
    saved_ns: u64,
    cost_ns: u64,
}

#[derive(Default)]
pub struct Troubles(BTreeMap<String, Known>);

impl Troubles {
    /// Counts it, if its capture still speaks for it.
    pub fn repeat(
        &mut self,
        cause: &str,
        surge: &Surge,
        exists: impl Fn(&Known) -> bool,
    ) -> Option<&Known> {
        let known = self.0.get_mut(cause).filter(|known| {
            surge.span_ns.start < known.saved_ns + REMEMBERED_NS
                && surge.cost_ns / WORSE_TIMES < known.cost_ns
                && exists(known)
        })?;
        known.times += 1;
        Some(known)
    }

    pub fn add(&mut self, cause: String, surge: &Surge, path: PathBuf) {
        if self.0.len() >= MOST_KNOWN {
            let oldest_ns = self.0.values().map(|known| known.saved_ns).min();
            self.0.retain(|_, known| Some(known.saved_ns) != oldest_ns);
        }
        self.0.insert(
            cause,
            Known { path, times: 1, saved_ns: surge.span_ns.start, cost_ns: surge.cost_ns },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUARTER: u64 = SECOND / 4;

    fn surge(quarter: u64, threads: u64) -> Surge {
        let span_ns = quarter * QUARTER..(quarter + 1) * QUARTER;
        Surge { span_ns, name: "lock: a".into(), cost_ns: threads * QUARTER, least_ns: 300_000_000 }
    }

    /// With a look every 5 s for two minutes: each episode's first and last quarter of a second.
    fn told(is_high: impl Fn(u64) -> bool) -> Vec<(u64, u64)> {
        let mut episodes = Episodes::default();
        let look = |look: u64| {
            let surges =
                (look * 20..(look + 1) * 20).filter(|at| is_high(*at)).map(|at| surge(at, 8));
            episodes.add(surges.collect(), (look + 1) * 5 * SECOND)
        };
        (0..24)
            .flat_map(look)
            .map(|s| (s.span_ns.start / QUARTER, s.span_ns.end / QUARTER - 1))
            .collect()
    }

    #[test]
    fn an_episode_that_two_looks_share_is_one() {
        assert_eq!(told(|at| (19..=21).contains(&at)), [(19, 21)]);
    }

    #[test]
    fn blips_are_none_and_a_lasting_one_is_told_once() {
        assert_eq!(told(|at| at % 4 == 0), []);
        assert_eq!(told(|at| at >= 40), [(40, 99)]);
    }

    #[test]
    fn a_repeat_is_counted_unless_it_is_far_worse_or_its_file_is_gone() {
        let mut troubles = Troubles::default();
        troubles.add("a".into(), &surge(0, 2), "a.stall".into());
        let mut times = |cause, threads, exists| {
            troubles.repeat(cause, &surge(9, threads), |_| exists).map(|k| k.times)
        };
        assert_eq!([times("a", 3, true), times("a", 1, true)], [Some(2), Some(3)]);
        assert_eq!([times("b", 2, true), times("a", 8, true), times("a", 2, false)], [None; 3]);
    }
}
