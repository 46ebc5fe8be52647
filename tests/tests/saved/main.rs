//! Tests that read only what is in the repository, and need no root.

mod captures;
mod journals;
mod layout;
mod manual;
mod report;
