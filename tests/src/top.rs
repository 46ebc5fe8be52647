//! `stalltrace top` in a real terminal: a tmux server of the test's own.

use crate::{Process, Target, binary, command, kept, lab, run, scratch, wait_until};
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

pub struct Terminal {
    _server: Process,
    pub dir: TempDir,
}

impl Terminal {
    pub fn top(args: &[&str]) -> Self {
        let (dir, binary) = (scratch(), binary());
        let mut server = tmux(&dir);
        kept::journal(&mut server);
        let server = Process::spawn(server.arg("-D").stdin(Stdio::null()));
        wait_until("tmux listens", || dir.path().join("tmux").exists());
        let session = ["new-session", "-d", "-x", "140", "-y", "40", "sh", "-c", SCRIPT];
        run(tmux(&dir).args(session).arg(binary).args(args));
        Self { _server: server, dir }
    }

    pub fn press(&self, keys: &[&str]) {
        run(tmux(&self.dir).arg("send-keys").args(keys));
    }

    pub fn property(&self, name: &str) -> String {
        run(tmux(&self.dir).args(["display-message", "-p", &format!("#{{{name}}}")])).trim().into()
    }

    pub fn screen(&self) -> String {
        run(tmux(&self.dir).args(["capture-pane", "-p"]))
    }

    /// Waits for a line that holds all the phrases, and returns it.
    #[track_caller]
    pub fn await_line(&self, phrases: &[&str]) -> String {
        let mut found = None;
        wait_until(&format!("a line has {phrases:?}"), || {
            let matches = |line: &&str| phrases.iter().all(|phrase| line.contains(phrase));
            found = self.screen().lines().find(matches).map(str::to_owned);
            found.is_some()
        });
        found.unwrap()
    }

    #[track_caller]
    pub fn assert_restored(&self, status: i32) {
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

/// `showcase.c steady`, at work under `top`.
pub fn steady_target() -> (Target, Terminal) {
    lab::enter();
    let mut target = Target::fixture("showcase.c", &["steady"]);
    target.go();
    let terminal = Terminal::top(&["-p", &target.pid().to_string()]);
    (target, terminal)
}
