//! Debug data that is not in the traced file.

use super::fixtures::{Workshop, inlined_call, open, run};
use crate::binary::symbolize::{DebugFiles, Debuginfod, hex, resymbolize_from};
use crate::binary::{Binary, ElfAddress, Symbolizer, resymbolize};
use crate::capture::{Capture, Frame, FrameId, Module, ModuleId, Stack};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

const FULL: [&str; 2] = ["with_alloca", "inlined_sort"];

/// A stripped program, and its debug file where nothing would look.
struct Split {
    workshop: Workshop,
    stripped: Binary,
    debug_file: PathBuf,
    address: ElfAddress,
}

impl Split {
    fn new(flags: &str) -> Split {
        let workshop = Workshop::new();
        let program = workshop.build(&format!("gcc -O2 -g {flags}"), "frames.c");
        fs::create_dir(workshop.path("hidden")).unwrap();
        let debug_file = workshop.copy(&program, "--only-keep-debug", "hidden/app.debug");
        let flags = format!("--strip-all --add-gnu-debuglink={}", debug_file.display());
        let stripped = open(workshop.copy(&program, &flags, "app"));
        Split { address: inlined_call(&open(&program)), workshop, stripped, debug_file }
    }

    fn by_build_id(&self, dir: &str) -> PathBuf {
        let id = hex(self.stripped.build_id().unwrap());
        let path = self.workshop.path(&format!("{dir}/.build-id/{}/{}.debug", &id[..2], &id[2..]));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn frames(&self, dirs: &[&str], roots: &[&str]) -> Vec<Frame> {
        let paths =
            |names: &[&str]| names.iter().map(|name| self.workshop.path(name)).collect::<Vec<_>>();
        Symbolizer::new(&paths(dirs))
            .frames(&self.stripped, &paths(roots), &[self.address])
            .remove(0)
    }

    /// The names, or nothing if the frame has none.
    fn names(&self, dirs: &[&str], roots: &[&str]) -> Vec<String> {
        self.frames(dirs, roots)
            .into_iter()
            .filter(|frame| frame.named)
            .map(|frame| frame.name)
            .collect()
    }

    fn capture(&self) -> Capture {
        let build_id = self.stripped.build_id().map(hex);
        let other = |name: &str| Frame { name: name.into(), named: true, ..Frame::default() };
        let unnamed = Frame { module: Some(ModuleId(0)), ..self.frames(&[], &[]).remove(0) };
        Capture {
            modules: vec![Module {
                build_id,
                debug_package: Some("app-dbgsym".into()),
                ..Module::default()
            }],
            frames: vec![other("main"), unnamed, other("qsort")],
            stacks: vec![Stack { frames: [0, 1, 2].map(FrameId).into(), incomplete: None }],
            ..Capture::default()
        }
    }
}

fn stack_names(capture: &Capture) -> Vec<&str> {
    capture.stacks[0].frames.iter().map(|id| capture[*id].name.as_str()).collect()
}

#[test]
fn a_debug_file_is_found_by_build_id_or_lying_loose() {
    let split = Split::new("");
    assert!(split.names(&[], &[]).is_empty());
    assert_eq!(split.names(&["hidden"], &[]), FULL);
    fs::copy(&split.debug_file, split.by_build_id("tree")).unwrap();
    assert_eq!(split.names(&["tree"], &[]), FULL);
    fs::copy(&split.debug_file, split.by_build_id("root/usr/lib/debug")).unwrap();
    assert_eq!(split.names(&[], &["root"]), FULL);
}

#[test]
fn a_debug_link_counts_only_with_its_checksum() {
    let split = Split::new("-Wl,--build-id=none");
    let beside = split.workshop.path("app.debug");
    fs::copy(&split.debug_file, &beside).unwrap();
    assert_eq!(split.names(&[], &[]), FULL);
    fs::copy(&Split::new("-O1 -Wl,--build-id=none").debug_file, &beside).unwrap();
    assert!(split.names(&[], &[]).is_empty());
}

#[test]
fn another_builds_file_and_a_fifo_are_passed_over() {
    let split = Split::new("");
    fs::copy(&Split::new("-O1").debug_file, split.by_build_id("tree")).unwrap();
    run(Command::new("mkfifo").arg(split.workshop.path("app.debug")));
    assert!(split.names(&["tree"], &[]).is_empty());
}

#[test]
fn what_dwz_has_moved_to_a_shared_file_is_found() {
    let split = Split::new("");
    let [twin, shared] =
        ["hidden/twin.debug", "shared.debug"].map(|name| split.workshop.path(name));
    // The two have the name of the inlined function in common, but not its entry.
    fs::copy(split.workshop.build("gcc -O2 -g -Dnumbers=others", "frames.c"), &twin).unwrap();
    run(Command::new("dwz").arg("-m").args([&shared, &split.debug_file, &twin]));
    assert_eq!(split.names(&["hidden"], &[]), FULL);
    fs::remove_file(&shared).unwrap();
    assert!(!split.names(&["hidden"], &[]).contains(&FULL[1].into()));
}

#[test]
fn a_capture_is_named_later_and_only_once() {
    let split = Split::new("");
    let mut capture = split.capture();
    resymbolize(&mut capture, &[]);
    assert_eq!(capture, split.capture());
    for _ in 0..2 {
        resymbolize(&mut capture, &[split.workshop.path("hidden")]);
        assert_eq!(stack_names(&capture), ["main", FULL[0], FULL[1], "qsort"]);
    }
    assert_eq!(capture.modules[0].debug_package, None);
    assert_eq!(capture[capture.stacks[0].frames[2]].module, Some(ModuleId(0)));
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn named_through(split: &Split, servers: Debuginfod) -> bool {
    let mut capture = split.capture();
    resymbolize_from(&mut capture, &mut DebugFiles::with_servers(&[], servers));
    stack_names(&capture)[1..3] == FULL
}

fn client(url: &str, cache: &Path) -> Debuginfod {
    Debuginfod::new(url, Some(cache.into()))
}

#[test]
fn debuginfod_serves_a_file_and_the_cache_keeps_it() {
    let split = Split::new("");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut command = Command::new("debuginfod");
    command
        .args(["-F", "-d", ":memory:", "-p", &port.to_string()])
        .arg(split.workshop.path("hidden"));
    let server = Server(
        command
            .env_remove("DEBUGINFOD_URLS")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let (url, cache) = (format!("http://127.0.0.1:{port}/"), split.workshop.path("cache"));
    let deadline = Instant::now() + Duration::from_secs(60);
    while !named_through(&split, client(&url, &cache)) {
        assert!(Instant::now() < deadline, "the server never served the file");
        // It answers 404 until it has made its index, and that would be remembered.
        let _ = fs::remove_dir_all(&cache);
        std::thread::sleep(Duration::from_millis(100));
    }
    drop(server);
    assert!(named_through(&split, client(&url, &cache)));
    assert!(!named_through(&split, client("", &cache)));
}

#[test]
fn a_served_file_with_another_build_id_is_dropped() {
    let split = Split::new("");
    let dir =
        split.workshop.path(&format!("served/buildid/{}", hex(split.stripped.build_id().unwrap())));
    fs::create_dir_all(&dir).unwrap();
    let url = format!("file://{}", split.workshop.path("served").display());
    let cache = split.workshop.path("cache");
    fs::copy(&Split::new("-O1").debug_file, dir.join("debuginfo")).unwrap();
    assert!(!named_through(&split, client(&url, &cache)));
    assert_eq!(fs::read_dir(&cache).unwrap().count(), 0);
    fs::copy(&split.debug_file, dir.join("debuginfo")).unwrap();
    assert!(named_through(&split, client(&url, &cache)));
}

#[test]
fn a_server_that_never_answers_is_asked_once() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut servers = Debuginfod::new(&format!("http://{}", listener.local_addr().unwrap()), None);
    servers.stall_seconds = 1;
    for build_id in ["aa01", "aa02"] {
        assert_eq!(servers.fetch(build_id, |_| Some(())), None);
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.incoming().map_while(Result::ok).count(), 1);
}

/// A server that answers each request with the next of these statuses. Also gives its count of requests.
fn answering(statuses: &'static [u32]) -> (String, Arc<AtomicUsize>) {
    let (listener, asked) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicUsize>::default());
    let (url, count) = (format!("http://{}", listener.local_addr().unwrap()), asked.clone());
    std::thread::spawn(move || {
        for (mut socket, status) in listener.incoming().flatten().zip(statuses.iter().cycle()) {
            BufReader::new(&socket).lines().map_while(Result::ok).find(String::is_empty);
            count.fetch_add(1, Ordering::SeqCst);
            write!(socket, "HTTP/1.0 {status} X\r\nContent-Length: 1\r\n\r\nx").unwrap();
        }
    });
    (url, asked)
}

#[test]
fn a_miss_is_remembered_and_a_busy_server_is_asked_again() {
    for (statuses, policy, found, requests) in [
        (&[404][..], "", [false, false], 1),
        (&[503, 200], "", [true, true], 2),
        (&[503, 503, 503, 200], "", [false, true], 4),
        (&[200], "ima:enforcing", [false, false], 0),
        (&[200], "ima:ignore", [true, true], 1),
    ] {
        let ((url, asked), workshop) = (answering(statuses), Workshop::new());
        let fetch = |()| {
            let mut servers = client(&format!("{policy} {url}"), &workshop.path("cache"));
            servers.fetch("aa01", |file| fs::read(file).ok()).is_some()
        };
        assert_eq!(
            ([(); 2].map(fetch), asked.load(Ordering::SeqCst)),
            (found, requests),
            "{statuses:?}"
        );
    }
}
