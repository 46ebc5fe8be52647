use super::Dialect::{MySql, Postgres};
use super::*;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use stalltrace_common::fingerprint::fingerprint;

/// Each `W` is a word and each `D` a number that must not be kept.
const COMMON: &[&[u8]] = &[
    b"'W'",
    b"'it''s W'",
    b"N'W'",
    b"x'D'",
    b"X'D'",
    b"D",
    b"-D.D",
    b".De-D",
    b"0xD",
    b"0bD",
    b"D_D",
    b"/* W */ D",
    b"/* it's W */ D",
    b"-- W\nD",
    b"-- it's W\nD",
    b"date 'W'",
    b"D+/*W*/D",
    b"D*/*W*/D",
    b"D<-- W\nD",
    b"'\xe9 W'",
    b"'\x95\\', 'W'",
    b"'\xbf\\' W'",
    b"'a\\\\', 'W'",
    b"'a\\', 'W'",
    b"'a\\' W'",
    b"'\xc3\xa9 W'",
    b"'a\0 W'",
    b"'--', 'W'",
    b"'/*', 'W'",
];
const OF_POSTGRES: &[&[u8]] = &[
    b"E'a\\' W'",
    b"E'W\\n'",
    b"U&'W'",
    b"B'D'",
    b"$$W$$",
    b"$a$ $$ W $a$",
    b"$a$ it's W $a$",
    b"/* /* W */ W */ D",
    b"D--W\n",
    b"D@--W\n",
    b"D||/*W*/D",
    b"'W'::text",
    b"0oD",
    b"array[D, D]",
];
const OF_MYSQL: &[&[u8]] = &[
    b"\"W\"",
    b"\"a\\\" W\"",
    b"\"it's W\"",
    b"# W\nD",
    b"#it's W\nD",
    b"_utf8mb4'W'",
    b"b'D'",
    b"_binary'\xff W'",
    b"/*! W */ D",
    b"/*!99999 W */ D",
    b"/*M! W */ D",
    b"/*+ W */ D",
    b"/*! 'a*/ W' */ D",
    b"--\x01 W\nD",
    b"$$ W $$",
    b"@'W'",
];
const FRAMES: &[&str] = &[
    "select a from t where b = {} and c in ({}, {})",
    "insert into t values ({}, {}), ({}, now())",
    "alter user u password {}; select {}, {}",
];

fn of(text: &str, dialect: Dialect) -> String {
    shape(text.as_bytes(), dialect).unwrap_or_default()
}

fn planted(frame: &str, literals: &[&[u8]], (word, digits): (&str, &str)) -> Vec<u8> {
    let filled = |literal: &&[u8]| -> Vec<u8> {
        let marked = |byte: &u8| match byte {
            b'W' => word.as_bytes().to_vec(),
            b'D' => digits.as_bytes().to_vec(),
            other => vec![*other],
        };
        literal.iter().flat_map(marked).collect()
    };
    let literals = literals.iter().map(filled).chain([Vec::new()]);
    frame
        .split("{}")
        .zip(literals)
        .flat_map(|(part, literal)| [part.into(), literal])
        .flatten()
        .collect()
}

fn cases() -> impl Strategy<Value = (Dialect, &'static str, Vec<&'static [u8]>)> {
    select(vec![(Postgres, OF_POSTGRES), (MySql, OF_MYSQL)]).prop_flat_map(|(dialect, own)| {
        (Just(dialect), select(FRAMES), prop::collection::vec(select([COMMON, own].concat()), 3))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 600, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn no_marker_is_kept_wherever_the_text_is_cut((dialect, frame, literals) in cases()) {
        let text = planted(frame, &literals, ("ZQZQ", "1010"));
        for end in 0..=text.len() {
            let shape = shape(&text[..end], dialect).unwrap_or_default();
            let source = String::from_utf8_lossy(&text[..end]);
            prop_assert!(!shape.contains(['Z', 'Q', '1', '0']), "{shape} from {source}");
        }
    }

    #[test]
    fn texts_of_one_fingerprint_have_one_shape((dialect, frame, literals) in cases()) {
        let texts = [("ZQZQ", "1010"), ("other", "11")].map(|m| planted(frame, &literals, m));
        if fingerprint(&texts[0]) == fingerprint(&texts[1]) {
            prop_assert_eq!(shape(&texts[0], dialect), shape(&texts[1], dialect));
        }
    }

    #[test]
    fn any_bytes_are_taken(bytes in prop::collection::vec(select(b"a1 '\"`$-/*#\\(),;.e\n\xc3".to_vec()), 0..40)) {
        for dialect in Dialect::ALL {
            let shape = shape(&[b"select ", &bytes[..]].concat(), dialect).unwrap();
            prop_assert!(shape.starts_with("select") && !shape.contains('\''), "{shape}");
        }
    }
}

#[test]
fn plain_and_prepared_statements_have_one_shape() {
    let shape = "UPDATE t2 SET a = a + ? WHERE id=?";
    assert_eq!(of("UPDATE t2\n  SET a = a + -45 WHERE id=7;", Postgres), shape);
    assert_eq!(of("UPDATE t2 SET a = a + $1 WHERE id=$2", Postgres), shape);
    assert_eq!(of("/* app */ UPDATE t2 SET a = a + ? WHERE id=\"x\"", MySql), shape);
    assert_eq!(
        of("select \"A b\".c - 1 from `d`", Postgres).split(" from").next(),
        Some("select \"A b\".c - ?")
    );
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
fn secrets_without_quotes_are_dropped() {
    assert_eq!(of("alter role r password \"ZQ\" login", Postgres), "alter role r password …");
    assert_eq!(
        of("select 1; create user u identified by ZQ", MySql),
        "select ?; create user u identified …"
    );
    assert_eq!(of("set app.key to ZQ, ZQ", Postgres), "set app.key to ?");
    assert_eq!(of("select password from users", Postgres), "select password from users");
    assert_eq!(shape(b"hunter2;", Postgres), None);
}

#[test]
fn a_statement_names_its_table() {
    let tables =
        ["ALTER TABLE IF EXISTS db.`t` add a int", "update t set a = ?", "create index i on t(a)"];
    assert_eq!(tables.map(table), [Some("t"); 3]);
    assert_eq!(table("FLUSH TABLES WITH READ LOCK"), None);
    assert!(
        mentions("select count(*) from u a, db.t b", "t") && !mentions("select * from t2", "t")
    );
}
