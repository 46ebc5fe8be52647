//! What shapes keep, and what they drop.

use crate::programs::sql::Dialect::{self, MySql, Postgres};
use crate::programs::sql::{is_exclusive, mentions, search_text, shape, table};

fn of(text: &str, dialect: Dialect) -> String {
    shape(text.as_bytes(), dialect).unwrap_or_default()
}

/// Each line is a text and its shape, or a text that is its own shape.
fn assert_shapes(dialects: &[Dialect], lines: &str) {
    let mut wrong = Vec::new();
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (text, expected) = line.split_once(" → ").unwrap_or((line, line));
        let found = dialects.iter().map(|dialect| of(text, *dialect));
        wrong.extend(
            found.filter(|own| own != expected).map(|own| format!("{line}\n  not {own}\n")),
        );
    }
    assert!(wrong.is_empty(), "{}", wrong.concat());
}

#[test]
fn plain_and_prepared_statements_have_one_shape() {
    let shape = "UPDATE t2 SET a = a + ? WHERE id=?";
    assert_eq!(of("UPDATE t2\n  SET a = a + -45 WHERE id=7;", Postgres), shape);
    assert_eq!(of("UPDATE t2 SET a = a + $1 WHERE id=$2", Postgres), shape);
    assert_eq!(of("/* app */ UPDATE t2 SET a = a + ? WHERE id=\"x\"", MySql), shape);
    assert_eq!(of("select d.c - 1 from \"A b\" d", Postgres), "select d.c - ? from \"A b\" d");
}

#[test]
fn lists_fold_into_one() {
    assert_eq!(
        of("select 1 where a in (1, -2, null, 'x') and b is null", MySql),
        "select ? where a in (?) and b is null"
    );
    let rows =
        |count| format!("insert into t values {}", vec!["(1, 'a', now())"; count].join(", "));
    assert_eq!(of(&rows(3), MySql), "insert into t values (?, now())");
    let long = format!("insert into t values {}", ["(12, 'abc')"; 200].join(","));
    for end in 1020..1024 {
        assert_eq!(of(&long[..end], MySql), "insert into t values (?) …");
    }
}

#[test]
fn queries_and_changes_keep_all_their_names() {
    assert_shapes(
        &Dialect::ALL,
        "SELECT DISTINCT c FROM sbtest1 WHERE id BETWEEN ? AND ? ORDER BY c
         SELECT SUM(k) FROM sbtest1 WHERE id BETWEEN ? AND ? OR k BETWEEN ? AND ?
         UPDATE sbtest1 SET k=k+? WHERE id=?
         INSERT INTO pgbench_history (tid, bid, mtime) VALUES (?, CURRENT_TIMESTAMP)
         select count(*) from sbtest1 a, sbtest1 b where a.c < b.pad
         select c, count(*) n from sbtest1 group by c having count(*) > ? order by n desc limit ?
         select o.*, u.name who from orders o left join users as u on u.id = o.user_id where lower(u.email) = ?
         select a from t where (b = ? or (c is not null and d not in (select e from u))) for update skip locked
         select ? from t where exists (select ? from u where u.a = t.a) union all select b from v order by ?
         select case when a > ? then b else ? end as c, b, cast(d as decimal(?)) from t limit ? offset ?
         select row_number() over (partition by a order by b rows between ? preceding and current row) from t
         select extract(year from t.d), round(avg(x), ?), coalesce(max(y), ?) from (select * from u) t
         with recursive r(n) as (select ? union all select n + ? from r where n < ?) select n from r
         update pgbench_branches updating set bbalance = ? where pg_sleep(?) is not null
         delete from t where d < now() - interval ? and (a, b) in ((?))
         insert into t (a, b) select a, b from u where c like ? escape ?
         select count(*) from information_schema.columns
         call shop.settle(?)
         explain analyze select a from t
         begin; update t set a = ?; commit",
    );
    assert_shapes(
        &[Postgres],
        r#"SELECT "shop_order"."id", COUNT("l"."id") AS "n" FROM "shop_order" INNER JOIN "l" ON ("shop_order"."id" = "l"."order_id") WHERE ("shop_order"."paid" AND NOT "l"."gone") GROUP BY "shop_order"."id"
         SELECT ? AS one FROM "users" WHERE "users"."email" = ? LIMIT ?
         INSERT INTO "t" ("a","b") VALUES (?) ON CONFLICT ("a") DO UPDATE SET "b" = EXCLUDED."b" RETURNING "id"
         select distinct on (a) a, b->>?, count(*) filter (where c @> ?::jsonb) from t where id = any(?::int[])
         update t set a = u.b from u where u.id = t.id returning t.*
         merge into t using u on t.a = u.a when matched then update set b = u.b when not matched then insert values (u.a)
         select g from generate_series(?) as s(g) order by g nulls last fetch first ? rows only
         select pg_advisory_lock(?)
         prepare s (int) as select a from t where b = ?
         EXECUTE s(?)"#,
    );
    assert_shapes(
        &[MySql],
        r#"SELECT `u`.`id` FROM `shop`.`users` AS `u` FORCE INDEX (`by_name`) WHERE `u`.`name` = ? LOCK IN SHARE MODE
         INSERT IGNORE INTO `t` (`a`, `b`) VALUES (?) ON DUPLICATE KEY UPDATE `b` = VALUES(`b`) + ?
         update t join u using (id) set t.a = u.a where u.d > date_sub(now(), interval ? day) order by id limit ?
         delete t from t join u on u.id = t.id
         select group_concat(distinct a order by b separator ?) from t where match(a) against (? in boolean mode)
         select "t"."a" from "t" where "t"."b" = ?
         select get_lock(?)
         do sleep(?)
         set statement max_statement_time = ? for select a from t
         SELECT /*!40001 SQL_NO_CACHE */ * FROM `t` → SELECT * FROM `t`
         select /*+ set_var(a = 'b') */ c from t → select c from t"#,
    );
}

#[test]
fn administration_keeps_its_keywords_and_tables() {
    assert_shapes(
        &Dialect::ALL,
        "BEGIN
         START TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY
         SAVEPOINT s1 → SAVEPOINT ?
         ROLLBACK TO SAVEPOINT s1 → ROLLBACK TO SAVEPOINT ?
         LOCK TABLES a READ, b AS c WRITE, d e READ LOCAL
         lock table only a, b in access exclusive mode nowait
         UNLOCK TABLES
         FLUSH TABLES WITH READ LOCK
         FLUSH LOCAL TABLES a, b FOR EXPORT
         OPTIMIZE TABLE a, db.b
         REPAIR NO_WRITE_TO_BINLOG TABLE a EXTENDED
         ANALYZE TABLE a
         TRUNCATE a CASCADE
         RENAME TABLE a TO b, c TO a
         DROP TABLE IF EXISTS a, b
         drop index i on t
         ALTER TABLE t ADD COLUMN c varchar(?) NOT NULL, ADD INDEX i (a, b), ALGORITHM=INPLACE, LOCK=NONE
         alter table t add constraint f foreign key (a) references u
         alter table t alter c set default 0 → alter table t alter c set default ?
         alter table t comment 'altered' → alter table t comment ?
         CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS i ON t USING btree (a, lower(b) DESC)
         create index on t (a)
         create table t (a int default 5) → create table t …
         create table t as select a from u
         refresh materialized view concurrently v
         REINDEX TABLE CONCURRENTLY t
         VACUUM
         VACUUM (VERBOSE, ANALYZE) t
         vacuum full t
         autovacuum: VACUUM ANALYZE public.t (to prevent wraparound)
         CHECKPOINT
         COPY t (a, b) FROM STDIN
         load data local infile ? into table t
         show full processlist
         KILL QUERY ?
         xa commit ?",
    );
}

#[test]
fn a_word_where_a_value_may_stand_is_dropped() {
    assert_shapes(
        &[Postgres],
        r#"select $€$secret$€$ → select ?
         SET TIME ZONE secret → SET TIME ZONE ?
         CREATE FUNCTION f() RETURNS int SET app.key = secret AS 'select 1' → CREATE FUNCTION f …
         select a from t where name = "someone@example.com" → select a from t where name = ?
         select a from t where name = "someone" or name = john.doe → select a from t where name = ? or name = ?
         select a from t where "someone" = any(b) → select a from t where ? = any(?)
         select a from t where host = secret.t.com → select a from t where host = ?
         select "secret", md5(secret) → select ?, md5(?)
         alter role r password "secret" login → alter role r password …
         set app.key to secret, secret → set app.key to ?
         select password from users"#,
    );
    assert_shapes(
        &[MySql],
        r#"select a /*!80000 , "it's", 'x */ secret y' */ from t → select …
         select 1; create user u identified by secret → select ?; create user u identified …
         select "secret" from t → select ? from t"#,
    );
    assert_eq!(shape(b"hunter2;", Postgres), None);
}

#[test]
fn a_text_that_does_not_fit_ends_before_its_values() {
    assert_shapes(
        &Dialect::ALL,
        r"insert into t values ('Pat O'Brien', '12 Elm Road', 'tested positive') → insert into t values …
         update t set a = 12 and secret = 5' → update t set a = …
         select a from t where b = 'x' and secret is out → select a from t where b = …
         select f('x') from t where b = 5 unheard of → select f(?) from t where b = …
         update t set a = 'x', b = 'it\'s' where c = 5 → update t set a = ?, b = …",
    );
}

#[test]
fn a_long_list_of_columns_is_kept_though_its_table_is_cut_off() {
    let text = format!("SELECT {} FROM \"t\"", ["\"t\".\"column\""; 99].join(", "));
    assert!(of(&text[..1023], Postgres).starts_with(&text[..1000]));
}

#[test]
fn deep_nesting_neither_overflows_the_stack_nor_takes_forever() {
    for opening in ["(", "sum(", "(select ", "lower((", "case when (", "a between "] {
        for ending in ["", "?? ("] {
            for depth in [30, 1000 / opening.len()] {
                let text = format!("select a from t where {}{ending}", opening.repeat(depth));
                assert!(of(&text, MySql).starts_with("select a from t where"), "{text}");
            }
        }
    }
}

#[test]
fn a_part_of_a_statement_is_searched_for_without_its_literals() {
    assert_eq!(search_text("set a = -5 where b in ('x', 'y')", MySql), "set a = ? where b in (?)");
}

#[test]
fn a_statement_names_its_table() {
    let texts =
        ["ALTER TABLE IF EXISTS db.`t` add a int", "update t set a = 1", "create index i on t(a)"];
    let shapes = texts.map(|text| of(text, MySql));
    assert_eq!(shapes.each_ref().map(|shape| table(shape)), [Some("t"); 3]);
    assert_eq!(shapes.each_ref().map(|shape| is_exclusive(shape)), [true, false, true]);
    assert_eq!(table("FLUSH TABLES WITH READ LOCK"), None);
    assert!(
        mentions("select count(*) from u a, db.t b", "t") && !mentions("select * from t2", "t")
    );
}
