//! The surroundings of a test: the binary under test, scratch space and private mounts.

use crate::{command, run};
use std::cell::OnceCell;
use std::env;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use tempfile::TempDir;

pub const DEBUG_FILES: &str = "/usr/lib/debug";
pub const NOBODY: u32 = 65534;
const TRACEFS: &str = "/sys/kernel/tracing";

/// The root of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The binary under test: `$STALLTRACE`, or else a fresh debug build.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("STALLTRACE") {
        Some(path) => root().join(path),
        None => {
            run(cargo().args(["build", "--quiet", "--package", "stalltrace"]));
            root().join("target/debug/stalltrace")
        }
    });
    &BINARY
}

/// Cargo without the variables that it gave this test, which would make it rebuild crates.
pub fn cargo() -> Command {
    let mut cargo = Command::new("cargo");
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|p| name.to_string_lossy().starts_with(p)) {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(root());
    cargo
}

/// The binary under test, deaf to the settings of whoever runs the tests.
pub fn stalltrace() -> Command {
    let mut command = Command::new(binary());
    for name in ["DEBUGINFOD_URLS", "SUDO_UID", "SUDO_GID", "SUDO_USER"] {
        command.env_remove(name);
    }
    command
}

/// The same, as a user with no privileges. It runs from a copy in `dir`, which that user can reach.
pub fn stalltrace_as_nobody(dir: &Path) -> Command {
    fs::copy(binary(), dir.join("stalltrace")).unwrap();
    let mut command = Command::new(dir.join("stalltrace"));
    command.uid(NOBODY).gid(NOBODY).current_dir(dir);
    command
}

/// A directory that any user can enter, and that is removed when dropped.
pub fn scratch() -> TempDir {
    scratch_in(&env::temp_dir())
}

/// The same, where a flush reaches a disk. On many systems `/tmp` is in memory.
pub fn scratch_on_disk() -> TempDir {
    let dir = scratch_in(Path::new("/var/tmp"));
    let filesystem = run(command("stat", ["-f", "-c", "%T"]).arg(dir.path()));
    assert!(!["tmpfs", "ramfs"].contains(&filesystem.trim()), "/var/tmp is not on a disk");
    dir
}

fn scratch_in(parent: &Path) -> TempDir {
    let dir = TempDir::with_prefix_in("stalltrace-test-", parent).unwrap();
    fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
    dir
}

/// Gives this thread, and what it starts, the machine to itself and mounts of its own.
///
/// Debug packages are hidden there, since the hosts that people trace seldom have them.
pub fn enter() {
    static MACHINE: Mutex<()> = Mutex::new(());
    thread_local!(static TURN: OnceCell<MutexGuard<'static, ()>> = const { OnceCell::new() });
    TURN.with(|turn| {
        turn.get_or_init(|| {
            // A build may take minutes, which a scene that has been set up cannot wait for.
            binary();
            let turn = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: takes no pointer, and affects this thread only.
            let unshared = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0;
            assert!(unshared, "tracing needs root: {}", std::io::Error::last_os_error());
            run(&mut command("mount", ["--make-rprivate", "/"]));
            if Path::new(DEBUG_FILES).is_dir() {
                mount_tmpfs(Path::new(DEBUG_FILES), "16m");
            }
            turn
        });
    });
}

/// Where `scripts/setup` keeps what it has fetched.
pub fn cache() -> PathBuf {
    let home_cache = || env::home_dir().expect("no home directory").join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home_cache, PathBuf::from).join("stalltrace")
}

/// The servers from conda-forge, at a path that any user can reach. A home directory is often closed.
pub fn conda_servers() -> &'static Path {
    enter();
    let (installed, open) = (cache().join("servers"), Path::new("/run/stalltrace-servers"));
    assert!(installed.join("stripped").is_dir(), "run scripts/setup incidents");
    fs::create_dir_all(open).unwrap();
    run(command("mount", ["--bind", "-o", "ro"]).arg(installed).arg(open));
    open
}

/// Lets this test see the debug packages again.
pub fn reveal_debug_files() {
    enter();
    run(&mut command("umount", [DEBUG_FILES]));
}

pub fn mount_tmpfs(at: &Path, size: &str) {
    run(command("mount", ["-t", "tmpfs", "-o", &format!("size={size}"), "none"]).arg(at));
}

/// Makes tracefs visible to this test and to what it starts.
pub fn mount_tracefs() {
    enter();
    if !Path::new(TRACEFS).join("uprobe_events").exists() {
        run(&mut command("mount", ["-t", "tracefs", "none", TRACEFS]));
    }
}

/// The uprobes that stalltrace has defined in the kernel, one a line.
pub fn probe_definitions() -> Vec<String> {
    mount_tracefs();
    let all = fs::read_to_string(Path::new(TRACEFS).join("uprobe_events")).unwrap();
    all.lines().filter(|line| line.contains(":stalltrace_")).map(str::to_owned).collect()
}

/// Removes an event, as a starting tracer does, unless it is in use.
pub fn sweep_definition(name: &str) {
    let all = fs::OpenOptions::new().append(true).open(Path::new(TRACEFS).join("uprobe_events"));
    _ = all.unwrap().write_all(format!("-:{name}\n").as_bytes());
}
