//! How far a figure can be trusted.

/// How a figure relates to the truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Exact,
    Estimate,
    LowerBound,
}

impl Trust {
    pub fn new(estimated: bool, lower_bound: bool) -> Self {
        match (estimated, lower_bound) {
            (_, true) => Self::LowerBound,
            (true, false) => Self::Estimate,
            (false, false) => Self::Exact,
        }
    }
}

/// It holds the truth 95 times in 100. A lower bound has no upper end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub low: u64,
    pub high: Option<u64>,
}

impl serde::Serialize for Interval {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.low, self.high).serialize(serializer)
    }
}

/// An amount in some unit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub value: u64,
    pub trust: Trust,
}

impl Figure {
    pub fn new(value: u64, estimated: bool) -> Figure {
        Figure { value, trust: Trust::new(estimated, false) }
    }
}
