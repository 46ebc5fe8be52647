//! The data model of a recording, and its file.

mod model;

pub use model::*;
