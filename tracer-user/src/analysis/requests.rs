//! The load by statement and by session, and the trees of blockers.

use super::{Analysis, Class, Part, View, heaviest, heaviest_first, share};
use crate::capture::{Blocker, Sample, SessionId, StatementId};
use rustc_hash::FxHashMap;

/// The load of one statement or session.
pub struct Served<K> {
    pub key: K,
    pub ns: u64,
    pub share: f64,
    /// Their shares are of `ns`.
    pub parts: Vec<Part>,
}

impl<K> Served<K> {
    pub const COLUMNS: [&'static str; 5] = ["CPU", "locks", "disk", "allocator", "other"];

    /// Its shares under [`Self::COLUMNS`]. Waiting for a CPU counts as CPU.
    pub fn split(&self) -> [f64; 5] {
        let mut shares = [0.0; 5];
        for part in &self.parts {
            let column = match part.class {
                Class::Cpu | Class::RunQueue => 0,
                Class::Lock => 1,
                Class::Disk => 2,
                Class::Allocator => 3,
                _ => 4,
            };
            shares[column] += part.share;
        }
        shares
    }
}

/// Those in a root's queue who run one statement.
pub struct Followers {
    pub statement: Option<StatementId>,
    pub first: SessionId,
    pub count: u64,
    /// 1 for those right behind the root.
    pub depth: usize,
}

impl Followers {
    /// Nearest first.
    pub fn of(root: &Blocker) -> Vec<Followers> {
        let (mut groups, mut depths) = (Vec::<Followers>::new(), FxHashMap::default());
        for queued in &root.queue {
            let known = groups.iter().position(|group| group.statement == queued.statement);
            let place = known.unwrap_or_else(|| {
                let fronts = queued.blocked_by.iter().map(|front| *depths.get(front).unwrap_or(&0));
                let depth = 1 + fronts.min().unwrap_or(0);
                groups.push(Followers {
                    statement: queued.statement,
                    first: queued.session,
                    count: 0,
                    depth,
                });
                groups.len() - 1
            });
            groups[place].count += 1;
            depths.insert(queued.session, groups[place].depth);
        }
        groups
    }
}

impl<'a> Analysis<'a> {
    /// Heaviest first.
    pub fn statements(&self) -> Vec<Served<StatementId>> {
        self.load_by(|sample| sample.request.statement)
    }

    pub fn sessions(&self) -> Vec<Served<SessionId>> {
        self.load_by(|sample| sample.request.session)
    }

    pub fn load_by<K: Copy + Ord + std::hash::Hash>(
        &self,
        key: impl Fn(&Sample) -> Option<K>,
    ) -> Vec<Served<K>> {
        let items = self.load_items();
        let sums =
            heaviest_first(items.filter_map(|i| Some(((key(i.sample)?, i.topic), i.sample.value))));
        let totals = heaviest_first(sums.iter().map(|((key, _), ns)| (*key, *ns)));
        let mut topics = FxHashMap::<K, Vec<_>>::default();
        sums.into_iter()
            .for_each(|((key, topic), ns)| topics.entry(key).or_default().push((topic, ns)));
        let served = |(key, ns)| Served {
            key,
            ns,
            share: share(ns, self.load().total_ns),
            parts: self.parts_of(topics.remove(&key).unwrap_or_default()),
        };
        totals.into_iter().map(served).collect()
    }

    /// A view's weight for each statement, heaviest first.
    pub fn by_statement(&self, view: View) -> Vec<(StatementId, u64)> {
        heaviest_first(
            self.samples(view).filter_map(|(s, weight)| Some((s.request.statement?, weight))),
        )
    }

    /// The blockers that wait for nobody, heaviest first.
    pub fn roots(&self) -> impl Iterator<Item = &'a Blocker> + use<'a> {
        self.capture.blockers.iter().filter(|blocker| blocker.blocked_by.is_empty())
    }

    /// Where a blocker's thread spent most time while it blocked.
    pub fn blocker_sample(&self, blocker: &Blocker) -> Option<&'a Sample> {
        let slice_ns = self.capture.slice_ns.max(1);
        let slices = blocker.from_ns / slice_ns..=blocker.to_ns / slice_ns;
        let samples = || {
            let all = self.samples(View::OffCpu).chain(self.samples(View::Cpu));
            all.filter(|(s, _)| {
                Some(s.thread) == blocker.thread
                    && slices.contains(&s.slice.into())
                    && !self.capture[s.stack].frames.is_empty()
            })
        };
        let (stack, _) = heaviest(samples().map(|(sample, ns)| (sample.stack, ns)))?;
        samples().map(|(sample, _)| sample).find(|sample| sample.stack == stack)
    }
}
