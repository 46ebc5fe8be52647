//! More shapes of statement than a capture keeps.

use super::Scenario;
use crate::database::Postgres;
use crate::*;

pub static MANY: Scenario = Scenario {
    name: "many-statements",
    record: || {
        let db = Postgres::start(&[]);
        let [mut holder, mut waiter] = [(); 2].map(|()| db.session());
        let pid = holder.query("select pg_backend_pid()")[0].parse().unwrap();
        let tracer = Tracer::attach(db.0.pid(), &["--exact", "--only", "wait"]);
        let trivial = "select 'select pg_sleep(0.001) as a' || n from generate_series(1, 5500) n";
        holder.query(&format!("{trivial} \\gexec\nselect pg_sleep(0.5) as slow"));
        holder.send_alone("begin; update pgbench_branches set bbalance = 7 where bid = 1");
        let is_idle = "select count(*) from pg_stat_activity \
                       where state = 'idle in transaction' and query like 'update%'";
        wait_until("it holds the row", || waiter.query(is_idle) == ["1"]);
        holder.block(&mut waiter, "delete from pgbench_branches", || db.lock_waiters() == 1);
        (tracer.stop(), [("blocker".to_owned(), pid)].into_iter().collect())
    },
    check: |recording, truth| {
        let report = recording.json();
        assert_eq!(u64::from(report.blockers[0].session), truth["blocker"]);
        assert_eq!(
            report.blockers[0].statement.as_deref(),
            Some("update pgbench_branches set bbalance = ? where bid = ?")
        );
        for text in
            ["delete from pgbench_branches", "select pg_sleep(?) as slow", "[other statements]"]
        {
            assert_eq!(
                report.statements.iter().filter(|row| row.text == text).count(),
                1,
                "{text}"
            );
        }
        let capture = unpack(recording.capture());
        assert_between(
            "the trivial ones",
            capture.matches("pg_sleep(?) as a").count() as u64,
            4900,
            5000,
        );
        assert_eq!(capture.matches("\"[other statements]\"").count(), 1);
    },
};
