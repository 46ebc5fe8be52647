//! One figure of two captures.

use crate::analysis::Analysis;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change<'a> {
    pub name: &'a str,
    pub base: f64,
    pub new: f64,
    /// `new - base`, or 0 if that is no more than noise.
    pub delta: f64,
    /// The largest difference that chance explains.
    pub noise: f64,
    /// Whether `base` and `new` are only lower bounds.
    pub lower_bound: [bool; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Per {
    Second,
    Total,
}

impl Per {
    pub fn name(self) -> &'static str {
        match self {
            Self::Second => "second",
            Self::Total => "total",
        }
    }

    /// What the weights of a capture are multiplied by.
    pub fn scale(self, analysis: &Analysis) -> f64 {
        match self {
            Self::Second => analysis.per_second(1),
            Self::Total => 1.0,
        }
    }
}
