//! Views, locks, findings and diffs, as pure functions of a capture.
