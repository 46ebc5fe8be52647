//! A diff as a table, and as JSON.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::text::{WIDTH, clip, subject};
use crate::analysis::diff::{Change, Diff, Per};
use crate::analysis::{Class, Trust, Unit, View, shorten};
use crate::render::quantity::counted;

const MAX_ROWS: usize = 40;

/// The totals of every view that both captures hold, then the functions of the diff's own.
pub fn text(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}", clip(&format!("base: {}", subject(diff.base.capture)), WIDTH))?;
    writeln!(out, "{}\n", clip(&format!("new:  {}", subject(diff.new.capture)), WIDTH))?;
    let per = if diff.per == Per::Second { "per second" } else { "in total" };
    heading(&format!("view, {per}"), out)?;
    let mut changed_views = Vec::new();
    for view in View::recorded(diff.base.capture).filter(|v| v.table(diff.new.capture).is_some()) {
        let other = (view != diff.view).then(|| Diff::new(diff.base, diff.new, view, diff.per));
        let of_view = other.as_ref().unwrap_or(diff);
        if other.is_none() || of_view.total.base + of_view.total.new > 0.0 {
            row(of_view, &Change { name: view.name(), ..of_view.total }, out)?;
        }
        if other.as_ref().is_some_and(|other| other.functions.iter().any(|f| f.delta != 0.0)) {
            changed_views.push(view.name());
        }
    }

    let load = Diff::new(diff.base, diff.new, View::Load, diff.per);
    let whole = load.total.base.max(load.total.new);
    let mut parts = diff.load_parts();
    parts.retain(|(.., change)| change.delta != 0.0 || change.base.max(change.new) >= 0.01 * whole);
    if !parts.is_empty() {
        writeln!(out)?;
        heading(&format!("part of the load, {per}"), out)?;
    }
    for (class, name, change) in parts.iter().take(MAX_ROWS) {
        row(&load, &Change { name: &format!("{}: {name}", class.name()), ..*change }, out)?;
    }

    let changed = diff.functions.iter().take_while(|change| change.delta != 0.0).count();
    writeln!(out)?;
    if changed == 0 {
        writeln!(out, "No function changed in {} by more than noise.", diff.view)?;
    } else {
        heading(&format!("function, {} {per}", diff.view), out)?;
        diff.functions
            .iter()
            .take(changed.min(MAX_ROWS))
            .try_for_each(|change| row(diff, change, out))?;
        if changed > MAX_ROWS {
            writeln!(out, "{} more changed; --format json has them all.", changed - MAX_ROWS)?;
        }
        if let steady @ 1.. = diff.functions.len() - changed {
            writeln!(out, "{} stayed within noise.", counted(steady as u64, "other function"))?;
        }
    }
    if !changed_views.is_empty() {
        writeln!(
            out,
            "For the functions of other views, give --view {}.",
            changed_views.join(", ")
        )?;
    }
    Ok(())
}

fn heading(name: &str, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{:>17} {:>17} {:>12} {:>8}  {name}", "base", "new", "change", "")
}

fn row(diff: &Diff, change: &Change, out: &mut dyn Write) -> io::Result<()> {
    let unit = diff.view.unit();
    let format = |trust: Trust, amount: f64| match unit {
        Unit::Calls | Unit::Faults => trust.rate(amount),
        Unit::Bytes | Unit::Nanoseconds => unit.format(amount),
    };
    let figure = |amount: f64, side: usize| {
        let estimated = [diff.base, diff.new][side].estimated(diff.view) && amount > 0.0;
        let trust = Trust::new(estimated, change.lower_bound[side]);
        trust.mark(format(trust, amount))
    };
    let (delta, percent) = if change.delta == 0.0 {
        let verdict = match (change.new - change.base).abs() {
            0.0 => "same",
            difference if difference > change.noise => "same total",
            _ => "within noise",
        };
        (verdict.into(), String::new())
    } else {
        let sign = if change.delta > 0.0 { '+' } else { '-' };
        let percent = match change.delta / change.base * 100.0 {
            percent if percent.is_infinite() => "new".into(),
            percent if percent.abs() < 1000.0 => format!("{percent:+.1}%"),
            percent => format!("{percent:+.0}%"),
        };
        let trust =
            Trust::new(diff.base.estimated(diff.view) || diff.new.estimated(diff.view), false);
        (format!("{sign}{}", format(trust, change.delta.abs())), percent)
    };
    let (base, new, name) = (figure(change.base, 0), figure(change.new, 1), shorten(change.name));
    writeln!(out, "{base:>17} {new:>17} {delta:>12} {percent:>8}  {}", super::printable(&name))
}

pub fn json(diff: &Diff, out: &mut dyn Write) -> io::Result<()> {
    let number = |amount: f64| -> Value {
        let whole = amount.fract() == 0.0 && amount.abs() < i64::MAX as f64;
        if whole { (amount as i64).into() } else { amount.into() }
    };
    let function = |change: &Change| {
        json!({
            "name": change.name,
            "base": number(change.base),
            "new": number(change.new),
            "delta": number(change.delta),
            "noise": number(change.noise),
            "significant": change.delta != 0.0,
            "lower_bound": change.lower_bound.contains(&true),
        })
    };
    let part = |(class, name, change): &(Class, String, Change)| {
        let mut entry = function(&Change { name, ..*change });
        entry["class"] = class.name().into();
        entry
    };
    let report = json!({
        "schema": 1,
        "view": diff.view.name(),
        "unit": diff.view.unit().name(),
        "per": diff.per.name(),
        "estimated": diff.base.estimated(diff.view) || diff.new.estimated(diff.view),
        "base_total": number(diff.total.base),
        "new_total": number(diff.total.new),
        "growth": diff.growth(),
        "load_parts": diff.load_parts().iter().map(part).collect::<Value>(),
        "functions": diff.functions.iter().map(function).collect::<Value>(),
    });
    super::json::print(&report, out)
}
