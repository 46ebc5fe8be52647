//! No piece of a value is in a shape, however the text is cut, quoted or encoded. In these tables
//! each `W` stands for a word and each `D` for a number that must not be kept.

use crate::programs::sql::Dialect::{self, MySql, Postgres};
use crate::programs::sql::lex::{Ending, tokens};
use crate::programs::sql::shape;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use stalltrace_common::fingerprint::fingerprint;
use stalltrace_common::requests::TEXT_BYTES;

type Table = &'static [&'static [u8]];

/// What people write. The last ones are in Latin-1, UTF-8, SJIS, GBK and BIG5, of which three have
/// a backslash or a backtick as a character's second half.
#[rustfmt::skip]
const PROSE: Table = &[
    b"W", b"W W W", b"D W W", b"D, W W", b"W, W, W", b"W and W or W", b"W.W", b"W@W.W", b"W (W)", b"W; W",
    b"W: D-D", b"W''s W", b"W\\'s W", b"W\\\\", b"W\nW", b"#D W", b"W - W/W", b"{W: [W, D]}",
    b"\xe9 W", b"W\xc3\xa9 W", b"\xe2\x80\x98W\xe2\x80\x99", b"W\x95\\", b"W\x83` W", b"W\xbf\\", b"W\xa5\\ W",
];
/// What reads as SQL once it is outside its quotes.
#[rustfmt::skip]
const CODE: Table = &[
    b"select W from W", b"W and W = W", b"W, W = D", b"D or W = D", b"W(W)", b"W from W", b"W as W",
    b"W /* W */ W", b"D); drop table W", b"W order by W",
];
/// Each `_` is what it holds.
#[rustfmt::skip]
const LITERALS: Table = &[
    b"'_'", b"N'_'", b"'a\0 _'", b"date '_'", b"'_' '_'", b"'W \"_\" W'", b"'W `_` W'", b"'W $$_$$ W'", b"'/* _'", b"x'D'",
    b"b'D'", b"D", b"-D.D", b".De-D", b"0xD", b"0bD", b"/* _ */ D", b"/* it's _ */ D", b"-- W\nD",
    b"-- it's W\nD", b"-- W\r W\nD", b"D+/*_*/D", b"D*/*_*/D", b"D<-- W\nD", b"/* /* _ */ _ */ D",
];
#[rustfmt::skip]
const OF_POSTGRES: Table = &[
    b"E'_'", b"U&'_'", b"$$_$$", b"$W$_$W$", b"$a$ $$ _ $a$", b"$a$ it's _ $a$", b"D--W\n", b"D@--W\n",
    b"$\xe2\x82\xac$_$\xe2\x82\xac$", b"$\xe9$_$\xe9$", b"D||/*_*/D", b"'_'::text", b"0oD", b"array['_', D]",
];
#[rustfmt::skip]
const OF_MYSQL: Table = &[
    b"\"_\"", b"\"it's _\"", b"\"W\\\" _\"", b"\"W\"\" _\"", b"# W\nD", b"#it's W\nD", b"D<#> W\nD",
    b"\x5futf8mb4'_'", b"\x5fbinary '_'", b"/*! _ */ D", b"/*!99999 '_' */ D", b"/*M! _ */ D", b"/*+ _ */ D",
    b"/*! 'a*/ _' */ D", b"/*!80000 , \"it's\", 'x */ _ y' */", b"/*! # */ W\n*/ D", b"--\x01 W\nD", b"--W\nD",
    b"$$ _ $$", b"@'_'",
];
/// Values with the wrong quotes, or none.
#[rustfmt::skip]
const SLIPS: Table = &[
    b"_", b"\"_\"", b"`_`", b"'W O'W _'", b"'W' _'", b"'W '_' W'", b"@W", b"U&\"_\"", b"\"W\".\"W\"",
];

/// Each `{}` is a place where a name could not be told from a column's.
const AMONG_COLUMNS: &[&str] =
    &["select a, {}, lower({}) as b from t", "select a from t where {} = b order by {}, {}"];
/// Each `{}` is a place for a value.
const STATEMENTS: &[&str] = &[
    "select a from t where b = {} and c in ({}, {}) order by a",
    "select \"t\".\"a\" from \"t\" where \"t\".\"b\" like {} or c between {} and {} limit {}",
    "select a from t join u on (t.a = u.a and u.b <> {}) order by field(c, {})",
    "select case when a > {} then {} else {} end, coalesce(b, {}) from t",
    "select {}, f({}, {})",
    "insert into t (a, b) values ({}, {}), ({}, now()) on duplicate key update a = {}",
    "insert into t select {}, {} where not exists (select a from t)",
    "update t set a = {}, b = b + {} where c = {}",
    "with u as (delete from t where a = {} returning b) select b from u where lower(b) = lower({})",
    "begin; set local a.b = {}; call p({}); commit",
    "set time zone {}",
    "set a to {}, {}",
    "set names {} collate {}",
    "set session authorization {}",
    "set password for u = {}",
    "set @a = {}, global b = {}",
    "alter system set a = {}",
    "alter role r with login password {} valid until {}",
    "create user u identified with p by {}",
    "create function f() returns int set a.b = {} as {}",
    "create server s options (password {}, host {})",
    "create subscription s connection {} publication p",
    "create table t (a text default {}, b enum({}))",
    "create index i on t (a) where b = {}",
    "alter table t add c text default {}, comment {}",
    "alter type e add value {}",
    "comment on table t is {}",
    "change master to master_host = {}, master_password = {}",
    "copy t from program {} with (null {})",
    "load data infile {} into table t set a = {}",
    "select a from t into outfile {}",
    "listen {}",
    "notify {}, {}",
    "prepare s from {}",
    "prepare s as select a from t where b = {}",
    "prepare transaction {}",
    "execute s({}, {})",
    "execute immediate {} using {}",
    "xa start {}, {}",
    "savepoint {}",
    "do {}",
    "kill query {}",
    "show tables like {}",
    "explain analyze delete from t where a = {}",
];

fn replaced(text: &[u8], sign: u8, with: &[u8]) -> Vec<u8> {
    text.split(|byte| *byte == sign).collect::<Vec<_>>().join(with)
}

/// A statement with marked values in its places, each of which holds one of `contents`.
fn texts(
    statements: Vec<&'static str>,
    contents: Vec<&'static [u8]>,
) -> impl Strategy<Value = (Dialect, Vec<u8>)> {
    let dialect = select(vec![(Postgres, OF_POSTGRES), (MySql, OF_MYSQL)]);
    let values = prop::collection::vec((any::<Index>(), any::<Index>(), any::<bool>()), 4);
    (dialect, select(statements), values).prop_map(move |((dialect, own), statement, values)| {
        let value = |&(form, content, slips): &(Index, Index, bool)| {
            let (form, content) = match slips && !AMONG_COLUMNS.contains(&statement) {
                true => (*form.get(SLIPS), *content.get(PROSE)),
                false => (*form.get(&[LITERALS, own].concat()), *content.get(&contents)),
            };
            // A prefix such as `_binary` begins with an underscore of its own.
            let (prefix, form) = form.split_at(usize::from(form.len() > 1 && form[0] == b'_'));
            let value = [prefix, &replaced(form, b'_', content)].concat();
            replaced(&replaced(&value, b'W', b"ZQZQ"), b'D', b"7171")
        };
        let (mut parts, mut text) = (statement.split("{}"), Vec::new());
        text.extend(parts.next().unwrap().bytes());
        parts.zip(&values).for_each(|(part, own)| text.extend([value(own), part.into()].concat()));
        (dialect, text)
    })
}

fn any_texts() -> impl Strategy<Value = (Dialect, Vec<u8>)> {
    texts([STATEMENTS, AMONG_COLUMNS].concat(), [PROSE, CODE].concat())
}

fn check(text: &[u8], dialect: Dialect) -> Result<(), TestCaseError> {
    let shape = shape(text, dialect).unwrap_or_default();
    let source = text.trim_ascii_start().escape_ascii();
    prop_assert!(!shape.contains(['Z', 'Q', '7', '1']), "{shape} from {source}");
    Ok(())
}

/// A server's own limit cuts without a trace. Ours leaves the buffer full.
fn check_each_cut(text: &[u8], dialect: Dialect) -> Result<(), TestCaseError> {
    (0..=text.len()).try_for_each(|end| {
        check(&text[..end], dialect)?;
        check(&[&vec![b' '; TEXT_BYTES - 1 - end], &text[..end]].concat(), dialect)
    })
}

/// The text with each of its quotes removed, and with each quote added at each place.
fn misquoted(text: &[u8]) -> Vec<Vec<u8>> {
    let quotes = (0..text.len()).filter(|at| b"'\"`$".contains(&text[*at]));
    let removed = quotes.map(|at| [&text[..at], &text[at + 1..]].concat());
    let with = |at: usize| b"'\"`".map(|quote| [&text[..at], &[quote], &text[at..]].concat());
    removed.chain((0..=text.len()).flat_map(with)).collect()
}

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(17);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_marker_is_kept_wherever_the_text_is_cut((dialect, text) in any_texts()) {
        check_each_cut(&text, dialect)?;
    }

    #[test]
    fn no_marker_is_kept_wherever_a_quote_is_added_or_removed(
        (dialect, text) in texts([STATEMENTS, AMONG_COLUMNS].concat(), PROSE.into()),
    ) {
        misquoted(&text).iter().try_for_each(|text| check(text, dialect))?;
    }

    /// Only the quote that is left over shows that it is no SQL, so the text must be read that far.
    #[test]
    fn nor_is_a_value_that_reads_as_sql(
        (dialect, text) in texts([STATEMENTS, AMONG_COLUMNS].concat(), CODE.into()),
    ) {
        let is_read = |text: &&Vec<u8>| !text.contains(&0) && tokens(text, dialect).1 != Ending::Cut;
        misquoted(&text).iter().filter(is_read).try_for_each(|text| check(text, dialect))?;
    }

    /// A value that is itself SQL, or that stands among columns, would make a valid statement here.
    #[test]
    fn no_marker_is_kept_if_a_quote_is_wrong_and_the_text_is_cut(
        (dialect, text) in texts(STATEMENTS.into(), PROSE.into()), slip in any::<Index>(),
    ) {
        check_each_cut(slip.get::<Vec<u8>>(&misquoted(&text)), dialect)?;
    }

    #[test]
    fn texts_of_one_fingerprint_have_one_shape(
        (dialect, text) in any_texts(),
        extra in select(vec![&b"5"[..], b"\"", b"`", b"\xe9", b"\r", b"\n", b" x", b"$$", b"#", &[b'5'; 1023]]),
    ) {
        let own = (fingerprint(&text), shape(&text, dialect));
        for at in 0..text.len() {
            let mut other = [&text[..at], extra, &text[at..]].concat();
            other.truncate(TEXT_BYTES - 1);
            if fingerprint(&other) == own.0 {
                prop_assert_eq!(&shape(&other, dialect), &own.1, "{}", other.escape_ascii());
            }
        }
    }

    #[test]
    fn any_bytes_are_taken(
        bytes in prop::collection::vec(select(b"a1 '\"`$-/*#\\(),;.e@\n\xc3".to_vec()), 0..40),
    ) {
        for dialect in Dialect::ALL {
            let shape = shape(&[b"select ", &bytes[..]].concat(), dialect).unwrap();
            prop_assert!(shape.starts_with("select") && !shape.contains('\''), "{shape}");
        }
    }
}
