//! A thousand row or bucket locks that one piece of code takes are one problem.

use crate::analysis::quantity::counted;
use crate::analysis::{Analysis, LockRow, View, shorten};
use crate::capture::{LockId, LockKind};
use rustc_hash::FxHashMap;

pub struct LockGroup {
    /// That of its heaviest lock.
    pub name: String,
    /// What its program's users call it.
    pub known_as: Option<&'static str>,
    /// Heaviest first.
    pub locks: Vec<LockId>,
}

impl LockGroup {
    /// Completes "blocked on".
    pub fn title(&self) -> String {
        let name = shorten(&self.name);
        match (self.known_as, self.locks.len() as u64 - 1) {
            (Some(title), _) => title.into(),
            _ if name.starts_with("lock in ") || name.starts_with("kernel lock in ") => {
                format!("a {name}")
            }
            (None, 0) => name.into(),
            (None, more) => format!("{name} and {} like it", counted(more, "lock")),
        }
    }
}

/// `rows` come heaviest first. Also gives each lock's group.
pub fn of(analysis: &Analysis, rows: &[LockRow]) -> (Vec<LockGroup>, FxHashMap<LockId, u32>) {
    let (mut groups, mut places) = (Vec::<LockGroup>::new(), FxHashMap::default());
    let mut groups_of_locks = FxHashMap::default();
    for row in rows.iter().filter(|row| !row.idle) {
        let (kind, name) = (row.lock.kind, row.lock.name.as_deref());
        let known_as = analysis.tables(row.lock.process).lock_title(kind, name.unwrap_or_default());
        let family = match known_as.or(name) {
            _ if kind == LockKind::MallocArena => "",
            Some(name) => name.split("+0x").next().unwrap_or(name),
            None => {
                let known = row
                    .waiters
                    .iter()
                    .find(|waiter| !analysis.capture[waiter.stack].frames.is_empty());
                known.map_or("", |waiter| analysis.site(View::LockWait, waiter.stack))
            }
        };
        let place = *places.entry((kind, family)).or_insert_with(|| {
            groups.push(LockGroup { name: row.name.clone(), known_as, locks: Vec::new() });
            groups.len() - 1
        });
        groups[place].locks.push(row.id);
        groups_of_locks.insert(row.id, place as u32);
    }
    (groups, groups_of_locks)
}
