//! A flame graph as one SVG file, with its root at the top.

mod diff;
mod layout;
mod picture;

use std::io::{self, Write};

use super::captions;
use super::paths::{Kind, Label, Paths};
use crate::analysis::{Analysis, Total, Trust, Unit, View, WeightedStack, share};
use crate::capture::Capture;
use crate::render::quantity;
pub use diff::write_diff;
use layout::Weighted;
use picture::{Captions, Look};

pub fn write(capture: &Capture, view: View, out: &mut dyn Write) -> io::Result<()> {
    let analysis = Analysis::new(capture);
    let mut paths = Paths::default();
    let mut maker = paths.of(capture);
    let weigh = |stack: WeightedStack| Weighted {
        path: maker.path(Some(stack.process), stack.stack),
        width: stack.value as f64,
        extra: stack,
    };
    let mut weighted: Vec<_> = analysis.stacks(view).into_iter().map(weigh).collect();
    let (total, estimated) = (analysis.total(view), analysis.estimated(view));
    let look = |label: Option<&Label>, members: &[Weighted<WeightedStack>]| {
        let value = members.iter().map(|member| member.extra.value).sum();
        let trust = Trust::new(estimated, members.iter().any(|member| member.extra.lower_bound));
        let part = quantity::percent(share(value, total));
        let figures = format!("{}, {part}", trust.mark(amount(view, trust.round(value) as f64)));
        Look { colour: colour(label), figures }
    };
    let heading = format!("{}: {view}", captions::title(capture));
    let subheading = analysis.total_of(view).map(|p| summary(capture, &p)).unwrap_or_default();
    let captions = Captions { heading: &heading, subheading: &subheading, table: "" };
    picture::write(&captions, &paths, &mut weighted, look, out)
}

fn amount(view: View, value: f64) -> String {
    match view.unit() {
        unit @ (Unit::Calls | Unit::Faults) => format!("{} {}", unit.format(value), unit.name()),
        unit => unit.format(value),
    }
}

fn summary(capture: &Capture, profile: &Total) -> String {
    let about = profile.view.description();
    if let Some(reason) = &profile.empty_because {
        return format!("{about}. Empty: {reason}.");
    }
    let total =
        profile.trust().say(amount(profile.view, profile.trust().round(profile.total) as f64));
    let duration = quantity::time(capture.duration_ns as f64);
    let complete = quantity::percent(profile.complete_share);
    let lost = match profile.lost {
        0 => String::new(),
        lost => format!(" · {} lost", quantity::counted(lost, "stack")),
    };
    format!("{about}: {total} in {duration} · {complete} complete stacks{lost}")
}

/// The light theme of the HTML report: a colour for each kind, and a shade for each name.
fn colour(label: Option<&Label>) -> [u8; 3] {
    let base = match label.map_or(Kind::Process, |label| label.kind) {
        Kind::Program => [0xf8, 0xa8, 0x65],
        Kind::Library => [0x9f, 0xd6, 0xc2],
        Kind::Kernel => [0xa9, 0xc2, 0xf0],
        Kind::Unnamed => [0xdd, 0xd3, 0xc4],
        Kind::Incomplete => [0xf4, 0xa3, 0xb4],
        Kind::Process => [0xe6, 0xe4, 0xdf],
    };
    let shade = label.map_or(0, |label| label.name.bytes().fold(0, u8::wrapping_add) % 4);
    blend(base, [0xff, 0xf6, 0xd8], f64::from(shade) / 10.0)
}

fn blend(from: [u8; 3], to: [u8; 3], part: f64) -> [u8; 3] {
    std::array::from_fn(|i| (f64::from(from[i]) * (1.0 - part) + f64::from(to[i]) * part) as u8)
}
