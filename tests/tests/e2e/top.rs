//! `stalltrace top`: its screen, its keys, and the terminal that it leaves.

use stalltrace_tests::database::Postgres;
use stalltrace_tests::top::{Terminal, steady_target};
use stalltrace_tests::*;

#[test]
fn it_shows_tables_opens_stacks_saves_and_quits() {
    let (mut target, terminal) = steady_target();
    terminal.await_line(&["f</script><img src=x onerror=alert(1)>]]>&", "← reader"]);
    terminal.await_line(&["?]0;owned??[2J", "← reader"]);
    assert!(!terminal.property("pane_title").contains("owned"), "a name set the title");
    terminal.await_line(&["│", "malloc_consolidate", "in rebuild"]);

    terminal.await_line(&["cache_lock", "held by evict"]);

    terminal.press(&["Tab", "Enter"]);
    terminal.await_line(&["holder", "evict ← contend"]);
    terminal.await_line(&["waiter", "lookup ← reader"]);
    terminal.await_line(&["evict", "showcase.c:"]);

    terminal.press(&["s"]);
    let notice = terminal.await_line(&["Saved"]);
    let file = notice.split_whitespace().find(|word| word.ends_with(".stall")).expect(&notice);
    let saved = run(stalltrace().args(["report", file]).current_dir(&terminal.dir));
    assert_mentions(&saved, &["cache_lock", "evict"]);

    terminal.press(&["q"]);
    terminal.assert_restored(0);
    assert!(target.process.is_alive());
}

#[test]
fn statements_are_listed_by_shape_with_what_they_spend_their_time_on() {
    let db = Postgres::start(&[]);
    let [mut holder, mut waiter] = [db.session(), db.session()];
    holder.query("begin; lock table pgbench_branches");
    waiter.send_alone("select bid as stuck from pgbench_branches where bbalance = 8675309");
    let terminal = Terminal::top(&["-p", &db.0.pid().to_string()]);
    terminal.await_line(&["THREADS", "SPENT ON", "STATEMENT"]);
    terminal.await_line(&[
        "1.00",
        "locks 100%",
        "as stuck from pgbench_branches where bbalance = ?",
    ]);
    assert!(!terminal.screen().contains("8675309"));
}

#[test]
fn a_signal_restores_the_terminal() {
    let (_target, terminal) = steady_target();
    terminal.await_line(&["cache_lock"]);
    let shell = terminal.property("pane_pid").parse().unwrap();
    signal(children_of(shell)[0], libc::SIGTERM);
    terminal.assert_restored(0);
}

#[test]
fn the_last_figures_stay_when_the_target_ends() {
    let (target, terminal) = steady_target();
    terminal.await_line(&["cache_lock"]);
    drop(target);
    terminal.await_line(&["ended"]);
    terminal.await_line(&["cache_lock"]);
    terminal.press(&["s"]);
    terminal.await_line(&["Saved"]);
    terminal.press(&["C-c"]);
    terminal.assert_restored(0);
}

#[test]
fn errors_come_before_the_screen() {
    lab::enter();
    let terminal = Terminal::top(&["-n", "no-such-program"]);
    terminal.assert_restored(1);
    terminal.await_line(&["error", "no-such-program"]);

    let target = Target::fixture("showcase.c", &["steady"]);
    let mut piped = stalltrace();
    assert_fails(piped.args(["top", "-p", &target.pid().to_string()]), 2, &["terminal", "record"]);
}
