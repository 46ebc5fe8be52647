//! Findings: what is wrong, in words, with the evidence, the code at fault and a remedy.

use super::{Analysis, View};
use crate::capture::LockId;

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// Such as `lock-contention`.
    pub id: &'static str,
    /// The evidence and the code at fault. It holds names from the target, unescaped.
    pub text: String,
    pub advice: String,
    pub evidence: Evidence,
    /// The thread time that it cost, by which findings are ordered.
    pub cost_ns: u64,
}

/// Where a report shows what a finding rests on.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub view: View,
    /// A function to look for in that view.
    pub site: Option<String>,
    pub lock: Option<LockId>,
}

impl Analysis<'_> {
    /// The costliest first. A healthy process has none.
    pub fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }
}
