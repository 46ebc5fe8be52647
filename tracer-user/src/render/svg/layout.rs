//! Merges weighted paths into the boxes of a flame graph.

use crate::render::paths::Paths;

/// Narrower boxes are left out, which bounds the file whatever the number of stacks.
const NARROWEST_SHARE: f64 = 0.0002;

/// A path, its width, and whatever else is summed over the paths of a box.
pub struct Weighted<T> {
    pub path: u32,
    pub width: f64,
    pub extra: T,
}

pub struct FlameBox<'a, T> {
    /// `None` for the root.
    pub label: Option<u32>,
    pub depth: usize,
    /// As shares of the root.
    pub left: f64,
    pub width: f64,
    pub members: &'a [Weighted<T>],
}

/// Visits the boxes, each before its children, and those in the order of their names.
pub fn visit<T>(paths: &Paths, all: &mut [Weighted<T>], mut visitor: impl FnMut(FlameBox<T>)) {
    let sum = |members: &[Weighted<T>]| members.iter().map(|member| member.width).sum::<f64>();
    let total = sum(all);
    let labels = &paths.labels.values;
    let mut by_name: Vec<u32> = (0..labels.len() as u32).collect();
    by_name.sort_by_key(|&label| &labels[label as usize].name);
    let mut ranks = vec![0; labels.len()];
    for (rank, &label) in by_name.iter().enumerate() {
        ranks[label as usize] = rank as u32;
    }

    let mut pending = if total > 0.0 { vec![(None, 0, 0.0, 1.0, all)] } else { Vec::new() };
    while let Some((label, depth, left, width, members)) = pending.pop() {
        visitor(FlameBox { label, depth, left, width, members });
        let next = |member: &Weighted<T>| {
            let step = paths.get(member.path).get(depth)?;
            Some(paths.steps.values[*step as usize].label)
        };
        // Paths that end here come last, and leave their width empty.
        let rank = |member: &Weighted<T>| next(member).map_or(u32::MAX, |l| ranks[l as usize]);
        members.sort_by_cached_key(rank);
        let (mut right, mut rest) = (left + width, members);
        // A search, because each look at a path of a large graph misses the cache.
        while let Some(last) = rest.last().map(rank) {
            let members;
            (rest, members) = rest.split_at_mut(rest.partition_point(|m| rank(m) < last));
            let (label, width) = (next(&members[0]), sum(members) / total);
            right -= width;
            if label.is_some() && width >= NARROWEST_SHARE {
                pending.push((label, depth + 1, right.max(0.0), width, members));
            }
        }
    }
}
