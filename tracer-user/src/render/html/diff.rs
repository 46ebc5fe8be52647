//! The page that compares two captures, as `DiffData` in `page/types.d.ts` describes it.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::columns::Columns;
use super::document::{Page, list, page_files};
use crate::analysis::diff::{Change, Diff, Per};
use crate::render::paths::{self, Paths};
use crate::render::text::subject;
use crate::render::{captions, notes};

const PAGE: Page = Page { scripts: page_files!["diff.js"], styles: page_files!["diff.css"] };
const FUNCTIONS_LISTED: usize = 1000;

pub fn write_diff(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let stacks = diff.stacks();
    let sides = [("Base", diff.base), ("New", diff.new)];
    let warnings = sides.iter().flat_map(|(side, analysis)| {
        notes(analysis).into_iter().map(move |note| format!("{side}: {note}"))
    });
    let (mut columns, lower_bounds) = (Columns::default(), paths::lower_bounds(diff, &stacks));
    let lower_bounds = [0, 1].map(|side| columns.add(lower_bounds.iter().map(|of| of[side])));
    let data = json!({
        "title": format!("{}: what changed", captions::title(diff.new.capture)),
        "facts": sides.map(|(side, analysis)| (side, subject(analysis.capture))),
        "warnings": list(warnings, Value::from),
        "view": diff.view.name(),
        "about": diff.view.description(),
        "unit": diff.view.unit().name(),
        "per_second": diff.per == Per::Second,
        "estimated": sides.map(|(_, analysis)| analysis.estimated(diff.view)),
        "total": change(&diff.total),
        "functions": list(diff.functions.iter().take(FUNCTIONS_LISTED), change),
        "functions_left_out": diff.functions.len().saturating_sub(FUNCTIONS_LISTED),
        "base": list(&stacks, |stack| stack.base.into()),
        "new": list(&stacks, |stack| stack.new.into()),
        "delta": list(&stacks, |stack| stack.delta.into()),
        "lower_bound": lower_bounds,
    });
    PAGE.write(data, &Paths::of_changes(&stacks), columns, out)
}

fn change(change: &Change) -> Value {
    let Change { name, base, new, delta, lower_bound, .. } = change;
    json!({"name": name, "base": base, "new": new, "delta": delta, "lower_bound": lower_bound})
}
