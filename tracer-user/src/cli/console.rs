//! Standard output and error, either of which may have been closed. `println!` would panic.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};

use anyhow::anyhow;

use crate::render::printable;

/// An error in the arguments that clap cannot see. It gives exit status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Writes a message and a newline to standard error, free of terminal escapes.
pub fn say(message: impl Display) {
    let text: String =
        message.to_string().lines().map(|l| printable(l).into_owned() + "\n").collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes data to standard output. A reader that has left, as `head` does, is no error.
pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::with_capacity(128 << 10, io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(anyhow!("cannot write to standard output: {error}. Name a file with -o"))
        }
        _ => Ok(()),
    }
}
