//! What the files of database servers say about their locks.

mod postgres;

pub use postgres::{Postgres, PostgresWait};
