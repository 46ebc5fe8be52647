//! MongoDB. Its names are its own, so they need no recognising, and the method finds the rest.

use super::{Meaning, Patterns, Program};

pub struct MongoDb;

impl Program for MongoDb {
    fn name(&self) -> &'static str {
        "MongoDB"
    }

    fn frames(&self) -> &'static [(Meaning, Patterns)] {
        // Each driver keeps one `hello` open, which is answered when the topology changes.
        &[(Meaning::Idle, &["mongo::*CmdHello::*"])]
    }
}
