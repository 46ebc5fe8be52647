//! `stalltrace top` in a real terminal: a tmux server of the test's own.

use stalltrace_tests::database::Postgres;
use stalltrace_tests::{
    Process, Target, assert_fails, assert_mentions, binary, children_of, command, lab, run,
    scratch, signal, stalltrace, wait_until,
};
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// Runs `top`, then says how it ended and whether the terminal's modes are as before.
const SCRIPT: &str = r#"
    before=$(stty -g)
    env -u SUDO_UID -u SUDO_GID "$0" top "$@"
    echo "status $?"
    [ "$(stty -g)" = "$before" ] && echo "modes restored" || echo "modes changed"
    exec sleep 600
"#;

struct Terminal {
    _server: Process,
    dir: TempDir,
}

impl Terminal {
    fn top(args: &[&str]) -> Self {
        let (dir, binary) = (scratch(), binary());
        let server = Process::spawn(tmux(&dir).arg("-D").stdin(Stdio::null()));
        wait_until("tmux listens", || dir.path().join("tmux").exists());
        let session = ["new-session", "-d", "-x", "140", "-y", "40", "sh", "-c", SCRIPT];
        run(tmux(&dir).args(session).arg(binary).args(args));
        Self { _server: server, dir }
    }

    fn press(&self, keys: &[&str]) {
        run(tmux(&self.dir).arg("send-keys").args(keys));
    }

    fn property(&self, name: &str) -> String {
        run(tmux(&self.dir).args(["display-message", "-p", &format!("#{{{name}}}")])).trim().into()
    }

    fn screen(&self) -> String {
        run(tmux(&self.dir).args(["capture-pane", "-p"]))
    }

    /// Waits for a line that holds all the phrases, and returns it.
    #[track_caller]
    fn await_line(&self, phrases: &[&str]) -> String {
        let mut found = None;
        wait_until(&format!("a line has {phrases:?}"), || {
            let matches = |line: &&str| phrases.iter().all(|phrase| line.contains(phrase));
            found = self.screen().lines().find(matches).map(str::to_owned);
            found.is_some()
        });
        found.unwrap()
    }

    #[track_caller]
    fn assert_restored(&self, status: i32) {
        assert_eq!(self.await_line(&["status "]), format!("status {status}"));
        assert_eq!(self.await_line(&["modes "]), "modes restored");
        assert_eq!([self.property("alternate_on"), self.property("cursor_flag")], ["0", "1"]);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.screen());
        }
    }
}

fn tmux(dir: &TempDir) -> Command {
    let mut tmux = command("tmux", ["-u", "-f", "/dev/null", "-S"]);
    tmux.arg(dir.path().join("tmux")).current_dir(dir);
    tmux
}

fn steady_target() -> (Target, Terminal) {
    lab::enter();
    let mut target = Target::fixture("showcase.c", &["steady"]);
    target.go();
    let terminal = Terminal::top(&["-p", &target.pid().to_string()]);
    (target, terminal)
}

#[test]
fn it_shows_rates_opens_stacks_saves_and_quits() {
    let (mut target, terminal) = steady_target();
    terminal.await_line(&["f</script><img src=x onerror=alert(1)>]]>&", "← reader"]);
    terminal.await_line(&["?]0;owned??[2J", "← reader"]);
    assert!(!terminal.property("pane_title").contains("owned"), "a name set the title");
    terminal.await_line(&["│", "malloc_consolidate", "in rebuild"]);

    // One thread waits for the lock nearly all the time.
    terminal.await_line(&["rates of the last 5 s"]);
    let lock = terminal.await_line(&["cache_lock", "held by evict"]);
    let words: Vec<&str> = lock.trim_start_matches(['│', ' ', '~']).split_whitespace().collect();
    let waited_ms = words[0].parse::<f64>().unwrap() * if words[1] == "s" { 1e3 } else { 1.0 };
    assert!((700.0..1050.0).contains(&waited_ms), "{lock}");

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
