//! The red and blue flame graph of a diff, with its table below it.

use std::io::{self, Write};

use super::layout::Weighted;
use super::picture::{self, Captions, Look};
use super::{amount, blend};
use crate::analysis::Trust;
use crate::analysis::diff::{Diff, Per, StackChange};
use crate::render::paths::{self, Label, Paths};
use crate::render::{self, captions};

const SAME: [u8; 3] = [0xe9, 0xe7, 0xe2];
const GREW: [u8; 3] = [0xf0, 0x62, 0x5d];
const SHRANK: [u8; 3] = [0x5c, 0x9c, 0xf0];
/// A smaller change of a box gets no colour.
const FAINTEST_SHARE: f64 = 0.005;

pub fn write_diff(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let stacks = diff.stacks();
    let paths = Paths::of_changes(&stacks);
    // By the width of one side alone, code that only the other ran would be invisible.
    let lower_bounds = paths::lower_bounds(diff, &stacks);
    let mut weighted: Vec<_> = (stacks.iter().zip(0..))
        .map(|(stack, path)| Weighted { path, width: stack.base + stack.new, extra: stack })
        .collect();
    let look = |label: Option<&Label>, members: &[Weighted<&StackChange>]| {
        let sum = |of: fn(&StackChange) -> f64| members.iter().map(|m| of(m.extra)).sum::<f64>();
        let (base, new) = (sum(|s| s.base), sum(|s| s.new));
        // A box has changed if most of its difference is beyond noise. `page/diff.js` has the same rule.
        let delta = match label {
            None => diff.total.delta,
            Some(_) if new != base && sum(|s| s.delta) / (new - base) >= 0.5 => new - base,
            Some(_) => 0.0,
        };
        let colour = match (delta.abs() / base.max(new)).min(1.0) {
            ..FAINTEST_SHARE => SAME,
            share => blend(SAME, if delta > 0.0 { GREW } else { SHRANK }, 0.2 + 0.8 * share),
        };
        let dense = |side: usize| members.iter().any(|m| lower_bounds[m.path as usize][side]);
        Look { colour, figures: figures(diff, [base, new], delta, [0, 1].map(dense)) }
    };

    let mut table = Vec::new();
    render::diff::text(diff, &mut table)?;
    let total = &diff.total;
    let total = figures(diff, [total.base, total.new], total.delta, total.lower_bound);
    let captions = Captions {
        heading: &format!("{}: what changed in {}", captions::title(diff.new.capture), diff.view),
        subheading: &format!("{total} · red grew, blue shrank · widths are of both captures"),
        table: &String::from_utf8_lossy(&table),
    };
    picture::write(&captions, &paths, &mut weighted, look, out)
}

fn figures(diff: &Diff, sides: [f64; 2], delta: f64, lower_bound: [bool; 2]) -> String {
    let per = if diff.per == Per::Second { "/s" } else { "" };
    let [from, to] = [(0, diff.base), (1, diff.new)].map(|(side, analysis)| {
        let estimated = analysis.estimated(diff.view) && sides[side] > 0.0;
        Trust::new(estimated, lower_bound[side]).mark(amount(diff.view, sides[side]) + per)
    });
    let change = match 100.0 * delta / sides[0] {
        _ if sides[0] == sides[1] => "same".into(),
        _ if delta == 0.0 => "within noise".into(),
        percent if percent.is_infinite() => "new".into(),
        percent => format!("{percent:+.1}%"),
    };
    format!("{from} → {to}, {change}")
}
