//! `report`, `diff`, `completions` and `man` as commands, on saved captures and without root.

use serde_json::Value;
use stalltrace_tests::*;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

fn capture(name: &str) -> PathBuf {
    root().join(format!("tests/captures/{name}.stall"))
}

fn report(name: &str, args: &[&str]) -> Command {
    let mut report = stalltrace();
    report.arg("report").arg(capture(name)).args(args);
    report
}

fn total(mut report: Command, view: &str) -> u64 {
    let json: json::Report = serde_json::from_str(&run(report.args(["--format", "json"]))).unwrap();
    json.views[view].total
}

#[test]
fn the_extension_chooses_the_format_unless_a_flag_does() {
    let dir = scratch();
    for (file, flags, start) in [
        ("a.JSON", &[][..], "{"),
        ("a.html", &[], "<!doctype html"),
        ("a.folded", &["--view", "Lock-Wait"], "locks;"),
        ("a.tree", &["--view", "lock-wait"], "# lock-wait"),
        ("a.json", &["--format", "text"], "stalled: "),
    ] {
        let path = dir.path().join(file);
        assert_eq!(run(report("chain", flags).arg("-o").arg(&path)), "");
        assert!(fs::read_to_string(&path).unwrap().to_lowercase().starts_with(start), "{file}");
    }
    assert_fails(report("chain", &["-o"]).arg(dir.path().join("a.png")), 2, &["--format", ".svg"]);
}

#[test]
fn a_missing_view_names_its_flag_and_an_empty_one_its_reason() {
    assert_fails(&mut report("chain", &["--view", "live-bytes"]), 1, &["--lifetimes --exact"]);
    assert_fails(&mut report("chain", &["--format", "timeline"]), 1, &["--timeline"]);
    let empty = report("consolidation", &["--format", "folded", "--view", "lock-wait"]).output();
    let empty = empty.unwrap();
    assert!(empty.status.success() && empty.stdout.is_empty());
    assert_mentions(&String::from_utf8_lossy(&empty.stderr), &["lock-wait view is empty: no"]);
}

#[test]
fn wrong_arguments_say_what_is_wrong() {
    for (args, status, phrase) in [
        (&["--view", "lockwait"][..], 2, "lock-wait"),
        (&["--from", "-1"], 2, "negative"),
        (&["--from", "2", "--to", "1"], 2, "before --to"),
        (&["--from", "1 hour"], 1, "past the end"),
        (&["--thread", "nobody"], 1, "one of: locks"),
        (&["--debug-dir", "/no/such/place"], 1, "not a directory"),
        (&["/no/such/capture"], 1, "does not exist"),
    ] {
        assert_fails(&mut report("chain", args), status, &[phrase]);
    }
}

#[test]
fn a_capture_is_never_overwritten_by_its_own_report() {
    let dir = scratch();
    let copy = dir.path().join("only.stall");
    fs::copy(capture("chain"), &copy).unwrap();
    let mut report = stalltrace();
    report.args(["report", "--format", "text", "-o"]).args([&copy, &copy]);
    assert_fails(&mut report, 2, &["would overwrite"]);
    assert_eq!(fs::read(&copy).unwrap(), fs::read(capture("chain")).unwrap());
}

#[test]
fn ranges_split_a_total_and_merging_adds_totals() {
    let whole = total(report("chain", &[]), "off-cpu");
    let [early, late] =
        ["--to", "--from"].map(|flag| total(report("chain", &[flag, "2 s"]), "off-cpu"));
    assert!(early > 0 && late > 0);
    assert_eq!(early + late, whole);

    let mut both = report("chain", &[]);
    both.arg(capture("postgres"));
    assert_eq!(total(both, "off-cpu"), whole + total(report("postgres", &[]), "off-cpu"));
}

#[test]
fn a_closed_pipe_is_quiet_and_keeps_the_exit_status() {
    let mut gate = stalltrace();
    gate.args(["diff", "--fail-over", "10"]).args([capture("before"), capture("after")]);
    for (mut command, status) in [(report("mariadb", &[]), 0), (gate, 3)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = command.stdout(writer.try_clone().unwrap()).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(!String::from_utf8_lossy(&output.stderr).contains("error"));
        assert_eq!(command.stderr(writer).status().unwrap().code(), Some(status));
    }
}

#[test]
fn a_full_standard_output_is_an_error() {
    let full = Stdio::from(File::options().write(true).open("/dev/full").unwrap());
    assert_fails(report("chain", &[]).stdout(full), 1, &["no space"]);
}

#[test]
fn the_limit_of_a_diff_applies_to_the_growth_of_the_total() {
    let diff = |args: &[&str]| {
        let mut diff = stalltrace();
        diff.args(["diff", "--per", "total"])
            .args([capture("before"), capture("after")])
            .args(args);
        diff
    };
    // A round has 12 allocations before, and 20 after.
    let status = |limit| diff(&["--fail-over", limit]).output().unwrap().status.code();
    assert_eq!(["66 %", "67"].map(status), [Some(3), Some(0)]);
    let json: Value = serde_json::from_str(&run(&mut diff(&["--format", "json"]))).unwrap();
    assert_eq!([&json["base_total"], &json["new_total"]], [12_000, 20_000]);
    assert_eq!(json["functions"][0]["name"], "parse");
    assert_eq!(json["functions"][0]["delta"], 8000);
}

#[test]
fn completions_and_the_manual_know_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(stalltrace().args(["completions", shell]));
        assert_mentions(&script, &["fail-over", "lock-holder", "lifetimes"]);
    }
    let page = run(stalltrace().arg("man"));
    assert_mentions(&page, &[".TH stalltrace 1", "STALLTRACE RECORD", r"fail\-over"]);
}

#[test]
fn a_slip_gets_the_command_that_was_meant() {
    for (typed, meant) in [
        ("1234", "-p 1234"),
        ("x.stall", "report x.stall"),
        ("-d 5 ./server", "-d 5 -- ./server"),
        ("--view Locks", "report FILE --view lock-wait"),
        ("report x.stall --view Locks", "report x.stall --view lock-wait"),
    ] {
        assert_fails(stalltrace().args(typed.split(' ')), 2, &[&format!("stalltrace {meant}\n")]);
    }
}

#[test]
fn a_capture_is_read_from_standard_input() {
    let mut piped = stalltrace();
    piped.args(["report", "-"]).stdin(File::open(capture("chain")).unwrap());
    assert_eq!(total(piped, "off-cpu"), total(report("chain", &[]), "off-cpu"));
}

#[test]
fn the_extensions_of_pprof_and_perfetto() {
    let dir = scratch();
    run(report("chain", &["-o"]).arg(dir.path().join("a.pprof.gz")));
    assert!(fs::read(dir.path().join("a.pprof.gz")).unwrap().starts_with(b"\x1f\x8b"));
    assert_fails(report("chain", &["-o"]).arg(dir.path().join("a.perfetto")), 1, &["--timeline"]);
}

#[test]
fn a_capture_that_is_given_twice_counts_once() {
    let twice = || report("chain", &[capture("chain").to_str().unwrap()]);
    assert_eq!(total(twice(), "off-cpu"), total(report("chain", &[]), "off-cpu"));
    assert_mentions(&run(&mut twice()), &["counts once"]);
}

#[test]
fn an_exact_capture_with_a_sampled_one_is_not_called_exact() {
    let is_exact = |mut report: Command| run(&mut report).contains("every event recorded");
    assert!(is_exact(report("before", &[])));
    for [first, second] in [["before", "mariadb"], ["mariadb", "before"]] {
        assert!(!is_exact(report(first, &[capture(second).to_str().unwrap()])));
    }
}

#[test]
fn a_file_that_unpacks_to_gigabytes_is_refused_in_little_memory() {
    let (dir, header) = (scratch(), fs::read(capture("chain")).unwrap()[..20].to_vec());
    let pack =
        r#"{ head -c 1400000 /dev/urandom | tr -d '{['; head -c 1500M /dev/zero; } | zstd -1"#;
    let body = command("sh", ["-c", pack]).output().unwrap().stdout;
    fs::write(dir.path().join("huge.stall"), [header, body].concat()).unwrap();
    let mut limited = command("prlimit", ["--data=200000000"]);
    limited.arg(binary()).arg("report").arg(dir.path().join("huge.stall"));
    assert_fails(&mut limited, 1, &["huge.stall", "unpacks"]);
}

/// Whether `report -o` writes over a file. One that it refuses must be as it was.
fn replaces(path: &Path) -> bool {
    let before = fs::read(path).unwrap();
    let output = report("after", &["-f", "json", "-o"]).arg(path).output().unwrap();
    if !output.status.success() {
        assert_eq!(output.status.code(), Some(1));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["it exists", "Move it away"]);
        assert_eq!(fs::read(path).unwrap(), before);
    }
    output.status.success()
}

#[test]
fn each_output_of_ours_is_replaced() {
    let dir = scratch();
    let (path, timeline) = (dir.path().join("out"), "ce868a9/timeline");
    let mut writers = vec![report(timeline, &["-f", "timeline"]), report("mariadb", &[])];
    for format in ["text", "json", "html", "svg", "folded", "pprof", "pprof-store", "tree"] {
        writers.push(report("chain", &["-f", format]));
        writers.push(report("before", &["-f", format, "--view", "cpu"]));
        // This view is empty.
        writers.push(report("before", &["-f", format, "--view", "lock-wait"]));
    }
    for (format, per) in [("text", "second"), ("text", "total")]
        .into_iter()
        .chain(["json", "html", "svg"].map(|format| (format, "second")))
    {
        let mut diff = stalltrace();
        diff.args(["diff", "-f", format, "--per", per]).args(["before", "after"].map(capture));
        writers.push(diff);
    }
    for mut writer in writers {
        run(writer.arg("-o").arg(&path));
        assert!(replaces(&path), "{writer:?}");
    }
}

#[test]
fn so_is_each_of_the_first_release_and_an_empty_file() {
    let (dir, released) = (scratch(), root().join("tests/outputs/ce868a9"));
    let mut files: Vec<_> = fs::read_dir(released).unwrap().map(|f| f.unwrap().path()).collect();
    assert_eq!(files.len(), 12);
    files.extend([capture("ce868a9/leak"), "/dev/null".into()]);
    for file in files {
        let path = dir.path().join(file.file_name().unwrap());
        fs::write(&path, fs::read(&file).unwrap()).unwrap();
        assert!(replaces(&path), "{}", file.display());
    }
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let dir = scratch();
    fs::write(dir.path().join("plain"), bytes).unwrap();
    command("gzip", ["-c", "plain"]).current_dir(&dir).output().unwrap().stdout
}

#[test]
fn no_file_of_anybody_elses_is_replaced_even_in_a_format_of_ours() {
    // A type of sample, a sample, a mapping that ends at 4096, and the string "process".
    let profile = b"\x0a\x00\x12\x00\x1a\x03\x18\x80\x20\x32\x07process";
    let dir = scratch();
    let path = dir.path().join("theirs");
    for theirs in [
        &b"INSERT INTO orders VALUES (1);\n"[..],
        b"\n",
        b"<!doctype html>\n<html lang=\"en\">\n<title>stalltrace</title><p>Our notes on it",
        b"<?xml version='1.0' encoding='UTF-8'?>\n<svg xmlns='http://www.w3.org/2000/svg'/>",
        b"{\n  \"schema\": 1,\n  \"tool_version\": \"2\"\n}\n",
        b"Stalled: the database, since 14:02.\nCalled the vendor.\n",
        b"# Notes\n\nmysqld (pid 812) was slow\n",
        b"server;main;a 30\nserver;main;b 20\nserver;main;c 10\n",
        b"server;main;c 10\nserver;main;b 20\nserver;main;a 30\n",
        &gzipped(profile),
        &gzipped(&fs::read(capture("before")).unwrap()),
    ] {
        fs::write(&path, theirs).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(!replaces(&path), "{}", String::from_utf8_lossy(theirs));
    }
    let mut diff = stalltrace();
    diff.arg("diff").args(["before", "after"].map(capture)).arg("-o").arg(&path);
    assert_fails(&mut diff, 1, &["it exists"]);
}

#[test]
fn a_gzipped_capture_opens_and_another_packed_one_names_its_unpacker() {
    let (dir, plain) = (scratch(), fs::read(capture("chain")).unwrap());
    let of = |bytes: &[u8]| {
        fs::write(dir.path().join("packed"), bytes).unwrap();
        let mut report = stalltrace();
        report.arg("report").arg(dir.path().join("packed"));
        report
    };
    let packed = gzipped(&plain);
    assert_eq!(total(of(&packed), "off-cpu"), total(report("chain", &[]), "off-cpu"));
    assert_fails(&mut of(&packed[..packed.len() / 2]), 1, &["truncated", "again"]);
    assert_fails(&mut of(&gzipped(&[&plain[..20], &vec![0; 40 << 20]].concat())), 1, &["unpacks"]);
    for (packer, remedy) in [(&["tar", "-cz"][..], "`tar -xf`"), (&["zstd", "-c"], "`unzstd`")] {
        let packed = command(packer[0], &packer[1..]).arg(capture("chain")).output().unwrap();
        assert_fails(&mut of(&packed.stdout), 1, &[remedy]);
    }
}

#[test]
fn names_are_taken_as_people_type_them() {
    for (typed, meant) in [
        (["LOCK_WAIT", "txt"], ["lock-wait", "text"]),
        ([" Lock Wait\r", ".Collapsed"], ["lock-wait", "folded"]),
    ] {
        let with =
            |[view, format]: [&str; 2]| run(&mut report("chain", &["--view", view, "-f", format]));
        assert_eq!(with(typed), with(meant));
    }
    let mut diff = stalltrace();
    diff.arg("diff").args(["before", "after"].map(capture));
    let text = run(diff.args(["-f", "TXT", "--view", "alloc_bytes", "--per", "Total "]));
    assert_mentions(&text, &["function, alloc-bytes in total"]);
    assert_fails(&mut report("chain", &["-f", "PNG"]), 2, &["'PNG'", "folded"]);
}
