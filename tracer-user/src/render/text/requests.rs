//! The rows of statements, sessions and blockers.

use super::layout::{WIDTH, clip};
use super::rows;
use crate::analysis::{Analysis, Followers, Served, Trust, View, share};
use crate::capture::{Blocker, Session, SessionId, StatementId};
use crate::render::quantity::percent;
use crate::render::words;

const HEADINGS: &str = "   CPU locks  disk alloc other";

/// `title` stands over the figures of the load.
pub fn heading(title: &str) -> String {
    format!("{title:<22}{HEADINGS}")
}

fn served<K>(analysis: &Analysis, served: &Served<K>, text: &str) -> String {
    let threads = format!("{:.2} threads", share(served.ns, analysis.capture.duration_ns));
    let column = |part: f64| match part >= 0.005 {
        true => format!("{:>5.0}%", part * 100.0),
        false => format!("{:>6}", "-"),
    };
    let split: String = served.split().into_iter().map(column).collect();
    clip(&format!("{threads:>16} {:>5}{split}  {text}", percent(served.share)), WIDTH)
}

pub fn statement(analysis: &Analysis, row: &Served<StatementId>) -> String {
    served(analysis, row, &analysis.capture[row.key])
}

pub fn session(analysis: &Analysis, row: &Served<SessionId>) -> String {
    served(analysis, row, &words::client(analysis.capture, row.key))
}

/// A view's weight by statement.
pub fn by_statement(analysis: &Analysis, view: View, most: usize) -> Vec<String> {
    let (total, trust) = (analysis.total(view), Trust::new(analysis.estimated(view), false));
    let row = |(statement, weight): (StatementId, u64)| {
        rows::row(
            &trust.figure(view.unit(), weight),
            share(weight, total),
            &analysis.capture[statement],
        )
    };
    analysis.by_statement(view).into_iter().take(most).map(row).collect()
}

/// The root, its stack, and then each group behind it.
pub fn tree(analysis: &Analysis, root: &Blocker) -> Vec<String> {
    let capture = analysis.capture;
    let text =
        |id: Option<StatementId>| id.map(|id| format!(": {}", capture[id])).unwrap_or_default();
    let mark = if root.certain { "" } else { "candidate " };
    let verb = match (root.state == Session::ACTIVE, capture[root.session].keeps_last_statement()) {
        (true, _) => "runs",
        (false, true) => "last ran",
        (false, false) => "last seen to run",
    };
    let mut lines = vec![format!(
        "{mark}{}, {}",
        words::client(capture, root.session),
        words::blocker_state(root)
    )];
    lines.extend(root.statement.map(|id| format!("  {verb} {}", capture[id])));
    if let Some(sample) = analysis.blocker_sample(root) {
        let site = analysis.sites_of(View::OffCpu, [(sample.stack, 1, false)], 1).pop();
        lines.extend(site.map(|site| format!("  in {}", rows::chain(&site, WIDTH - 20))));
    }
    for group in Followers::of(root) {
        let (indent, name) =
            ("  ".repeat(group.depth.min(8)), words::followers(capture, root, &group));
        lines.push(format!("{indent}└ {name}{}", text(group.statement)));
    }
    lines
}
