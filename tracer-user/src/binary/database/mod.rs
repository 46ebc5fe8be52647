//! What the files of database servers say about their locks.

mod mariadb;
mod postgres;

pub use mariadb::find_row_lock_waits;
pub use postgres::{Postgres, PostgresWait};
