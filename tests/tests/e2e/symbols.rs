//! Frames get their names from wherever those are, and never a wrong one.

use stalltrace_tests::*;
use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const BUILD_ID: &str = "ab0123456789abcdef0123456789abcdef012345";
const NAMED: &str = "call_plugin;plugin_entry;first_allocates;hidden_helper;malloc";

/// A library that `changes.c loaded_plugin` calls 100 times.
struct Plugin {
    dir: TempDir,
    library: PathBuf,
}

impl Plugin {
    fn new() -> Self {
        lab::enter();
        let dir = scratch();
        let library = Fixture::plugin("first", &format!("-Wl,--build-id=0x{BUILD_ID}"), dir.path());
        Self { dir, library }
    }

    /// Runs a shell script beside the library.
    fn shell(&self, script: &str) -> String {
        run(command("sh", ["-ec", script]).current_dir(&self.dir))
    }

    /// Strips it, and files its symbols by build id under `debug_dir`.
    fn split(&self, debug_dir: &Path) {
        let folder = debug_dir.join(".build-id").join(&BUILD_ID[..2]);
        fs::create_dir_all(&folder).unwrap();
        let debug_file = folder.join(format!("{}.debug", &BUILD_ID[2..]));
        run(command("objcopy", ["--only-keep-debug"]).arg(&self.library).arg(debug_file));
        self.shell("strip libfirst.so");
    }

    fn start(&self) -> Target {
        Target::fixture("changes.c", &["loaded_plugin", self.dir.path().to_str().unwrap()])
    }

    fn record(&self) -> Recording {
        trace(&mut self.start(), EVERY_ALLOCATION).0
    }
}

#[test]
fn an_inlined_frame_has_its_name_file_and_line() {
    let (recording, _) = trace(&mut Target::fixture("stacks.c", &["inlined"]), EVERY_ALLOCATION);
    recording.folded("alloc-calls").assert_exactly("outer_function;inlined_helper_[i];malloc", 1);
    let source = fs::read_to_string(root().join("tests/programs/stacks.c")).unwrap();
    let line = source.lines().position(|line| line.contains("void inlined_helper")).unwrap() + 1;
    let report = recording.json();
    let site = report.views["alloc-calls"].site("inlined_helper");
    assert!(site.file.as_ref().is_some_and(|file| file.ends_with("stacks.c")), "{site:?}");
    assert_eq!(site.line, Some(line));
}

#[test]
fn a_static_function_of_a_stripped_library_borrows_no_name() {
    let plugin = Plugin::new();
    let start = plugin.shell("nm libfirst.so | awk '/hidden_helper/ { print $1 }'");
    let start = u64::from_str_radix(start.trim(), 16).unwrap();
    plugin.shell("strip libfirst.so");
    let path = NAMED.replace("hidden_helper", &format!("libfirst.so+{start:#x}"));
    plugin.record().folded("alloc-calls").assert_exactly(&path, 100);
}

#[test]
fn a_separate_debug_file_is_found_by_build_id() {
    let plugin = Plugin::new();
    plugin.split(Path::new(lab::DEBUG_FILES));
    plugin.record().folded("alloc-calls").assert_exactly(NAMED, 100);
}

#[test]
fn debians_debug_package_names_libc() {
    lab::reveal_debug_files();
    let (recording, truth) = trace(&mut Target::fixture("counts.c", &[]), EVERY_ALLOCATION);
    let calls = recording.folded("alloc-calls");
    calls.assert_exactly("start_thread;worker;by_malloc;malloc", truth["rounds"]);
}

#[test]
fn a_debug_dir_names_frames_later_when_the_library_is_gone() {
    let (plugin, debug_dir) = (Plugin::new(), scratch());
    plugin.split(debug_dir.path());
    let recording = plugin.record();
    drop(plugin);
    recording.folded("alloc-calls").assert_exactly(NAMED, 0);
    let debug_dir = debug_dir.path().to_str().unwrap();
    let named = ["--format", "folded", "--view", "alloc-calls", "--debug-dir", debug_dir];
    Folded::parse(&recording.report(&named)).assert_exactly(NAMED, 100);
}

#[test]
fn gnu_debugdata_names_a_stripped_library() {
    let plugin = Plugin::new();
    plugin.shell(
        "objcopy --only-keep-debug libfirst.so mini
         objcopy --strip-all --keep-symbol=hidden_helper mini
         xz mini
         strip libfirst.so
         objcopy --add-section .gnu_debugdata=mini.xz libfirst.so",
    );
    plugin.record().folded("alloc-calls").assert_exactly(NAMED, 100);
}

#[test]
fn a_library_replaced_on_disk_is_named_from_the_old_file() {
    let plugin = Plugin::new();
    let mut target = plugin.start();
    fs::rename(Fixture::plugin("other", "", plugin.dir.path()), &plugin.library).unwrap();
    trace(&mut target, EVERY_ALLOCATION).0.folded("alloc-calls").assert_exactly(NAMED, 100);
}

#[test]
fn a_damaged_library_costs_its_names_and_not_the_run() {
    let mut random = fastrand::Rng::with_seed(5);
    for part in [".eh_frame", ".eh_frame_hdr", ".symtab", ".debug_info", ".debug_line", "headers"] {
        let plugin = Plugin::new();
        let mut elf = fs::read(&plugin.library).unwrap();
        let sections = plugin.shell("readelf -SW libfirst.so");
        // The loader reads neither the sections nor the ELF header's pointer to their table.
        random.fill(&mut elf[section_range(&sections, part).unwrap_or(0x28..0x30)]);
        fs::write(&plugin.library, elf).unwrap();

        let calls = plugin.record().folded("alloc-calls");
        calls.assert_exactly("main;loaded_plugin;in_parent", 100);
        assert_eq!(calls.total(), 200, "with a damaged {part}:\n{calls}");
        calls.filter(Stack::is_complete).assert_share("main;loaded_plugin", 1.0);
    }
}

/// Reads a row `[Nr] Name Type Address Offset Size` of readelf's table.
fn section_range(table: &str, name: &str) -> Option<std::ops::Range<usize>> {
    let mut rows = table.lines().filter_map(|line| Some(line.split_once(']')?.1));
    let row = rows.find(|row| row.split_whitespace().next() == Some(name))?;
    let number = |n| usize::from_str_radix(row.split_whitespace().nth(n).unwrap(), 16).unwrap();
    Some(number(3)..number(3) + number(4))
}

#[test]
fn nothing_is_downloaded_before_the_end() {
    let (target, server) =
        (Target::fixture("counts.c", &[]), TcpListener::bind("127.0.0.1:0").unwrap());
    server.set_nonblocking(true).unwrap();
    let (mut asking, cache) = (stalltrace(), scratch());
    asking.env("DEBUGINFOD_URLS", format!("http://{}", server.local_addr().unwrap()));
    asking.env("DEBUGINFOD_TIMEOUT", "1").env("DEBUGINFOD_CACHE_PATH", cache.path());
    let tracer = Tracer::start_with(asking, &["-p", &target.pid().to_string()]);
    wait_until("there is a checkpoint", || tracer.has_checkpoint());
    assert!(server.accept().is_err(), "the checkpoint asked the server");
    tracer.stop();
    assert!(server.accept().is_ok(), "the server was never asked");
}
