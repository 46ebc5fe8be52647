//! The readers of sessions and locks, on images of a server's memory.

mod locks;
mod server;
mod sessions;
