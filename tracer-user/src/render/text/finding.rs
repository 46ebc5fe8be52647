//! A finding on a terminal: a headline, and up to four labelled lines.

use super::layout::{WIDTH, clip, wrap};
use crate::analysis::Finding;
use crate::capture::Capture;
use crate::render::printable;
use crate::render::words::Wording;

pub struct Lines {
    lead: String,
    wording: Wording,
}

impl Lines {
    pub fn new(capture: &Capture, number: usize, finding: &Finding) -> Lines {
        Lines { lead: format!("{number}. "), wording: Wording::of(capture, finding) }
    }

    /// All of it that a lighter finding shows.
    pub fn headline(&self) -> String {
        clip(&format!("{}{}", self.lead, self.wording.headline), WIDTH)
    }

    /// With the headline, what is wrong and why.
    pub fn facts(&self) -> Vec<String> {
        let lines =
            self.wording.lines().into_iter().flat_map(|(label, text)| self.line(label, text));
        [self.headline()].into_iter().chain(lines).collect()
    }

    pub fn advice(&self, finding: &Finding) -> Vec<String> {
        let steps = finding.advice.0.iter().enumerate().flat_map(|(place, step)| {
            let commands =
                step.commands.iter().map(|text| self.command("", &format!("    {text}")));
            self.line(if place == 0 { "Do" } else { "" }, &step.sentence())
                .into_iter()
                .chain(commands)
        });
        steps.collect()
    }

    pub fn line(&self, label: &str, text: &str) -> Vec<String> {
        wrap(&self.labelled(label), text)
    }

    /// One that was broken over lines could not be pasted.
    pub fn command(&self, label: &str, text: &str) -> String {
        self.labelled(label) + &printable(text)
    }

    fn labelled(&self, label: &str) -> String {
        format!("{:1$}{label:<9}", "", self.lead.len())
    }
}
