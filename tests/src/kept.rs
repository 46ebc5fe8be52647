//! What a test leaves for the study of its failure, in `target/kept/SUITE/TEST`, until it runs again.

use crate::root;
use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

const VARIABLE: &str = "STALLTRACE_JOURNAL";

thread_local! {
    static DIR: OnceCell<PathBuf> = const { OnceCell::new() };
    static JOURNALS: Cell<u32> = const { Cell::new(0) };
}

/// `suite` is the name of a test binary, and `test` that of a test in it.
pub fn dir_of(suite: &str, test: &str) -> PathBuf {
    root().join("target/kept").join(suite).join(test.replace("::", "/"))
}

/// This test's, which is empty at first. Its thread has its name.
pub fn dir() -> PathBuf {
    let make = || {
        let binary = env::current_exe().unwrap();
        let suite = binary.file_name().unwrap().to_str().unwrap().split('-').next().unwrap();
        let dir = dir_of(suite, thread::current().name().unwrap());
        fs::remove_dir_all(&dir).ok();
        fs::create_dir_all(&dir).unwrap();
        eprintln!("journals and captures are kept in {}", dir.display());
        dir
    };
    DIR.with(|dir| dir.get_or_init(make).clone())
}

/// Has the recording that this command makes write a journal, unless it has been given one.
pub fn journal(command: &mut Command) {
    // A benchmark runs on the main thread, and must not pay for a journal.
    let is_test = thread::current().name() != Some("main");
    if is_test && command.get_envs().all(|(name, _)| name != VARIABLE) {
        JOURNALS.set(JOURNALS.get() + 1);
        command.env(VARIABLE, last_journal());
    }
}

/// Those of a test are numbered from 1.
pub fn last_journal() -> PathBuf {
    dir().join(format!("{}.journal", JOURNALS.get()))
}
