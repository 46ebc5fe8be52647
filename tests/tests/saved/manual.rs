//! The manual against the program: its endings, its flags, and its links.

use stalltrace_tests::{root, run, scratch, stalltrace};
use std::collections::BTreeSet;
use std::fs;

fn page(name: &str) -> String {
    fs::read_to_string(root().join(name)).unwrap()
}

fn quoted(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

fn flags(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
    words
        .filter(|word| {
            word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_alphabetic))
        })
        .collect()
}

#[test]
fn each_listed_ending_gives_its_format() {
    let (dir, formats) = (scratch(), page("docs/formats.md"));
    let rows = formats.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let mut tried = 0;
    for row in rows.take_while(|line| line.starts_with('|')) {
        let cells: Vec<&str> = row.split('|').collect();
        let format = quoted(cells[1]).next().unwrap();
        let write = |file: &str, flags: &[&str]| {
            let mut report = stalltrace();
            report.arg("report").arg(root().join("tests/captures/chain.stall")).args(["-o", file]);
            let output = report.args(flags).current_dir(&dir).output().unwrap();
            let (written, complaint) =
                (fs::read(dir.path().join(file)), String::from_utf8(output.stderr).unwrap());
            // This capture has no timeline, which both ways must say alike.
            assert!(
                output.status.success() || complaint.contains("with --timeline"),
                "{file}: {complaint}"
            );
            (output.status.success(), written.unwrap_or_default())
        };
        let by_flag = write(format, &["--format", format]);
        for ending in quoted(cells[2]) {
            assert!(write(&format!("out{ending}"), &[]) == by_flag, "{ending}");
            tried += 1;
        }
    }
    assert!(tried >= 16, "{tried}");
}

#[test]
fn each_command_has_the_flags_of_its_synopsis_and_the_manual_has_all_flags() {
    let commands = page("docs/commands.md");
    let manual = commands.clone() + &page("docs/watch.md");
    let (synopses, target) = commands.split("```").nth(1).unwrap().split_once("TARGET is").unwrap();
    let mut all_help = String::new();
    for synopsis in synopses.split("\nstalltrace ").skip(1) {
        let name = synopsis.split_whitespace().next().unwrap();
        let help = run(stalltrace().args([name, "--help"]));
        let mut listed = flags(synopsis);
        listed.extend(flags(target).into_iter().filter(|_| synopsis.contains("TARGET")));
        assert_eq!(&listed - &flags(&help), BTreeSet::new(), "unknown to {name}");
        all_help += &help;
    }
    assert_eq!(
        &flags(&all_help) - &flags(&manual),
        BTreeSet::from(["--help"]),
        "not in the manual"
    );
    assert_eq!(&flags(&manual) - &flags(&all_help), BTreeSet::new(), "only in the manual");
}

#[test]
fn each_link_leads_to_a_page_and_a_heading() {
    let pages = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut broken = Vec::new();
    for path in pages.filter(|path| path.is_file()).chain([root().join("README.md")]) {
        let text = fs::read_to_string(&path).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { path.clone() } else { path.with_file_name("").join(file) };
            let is_heading = |line: &str| {
                let title = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
                line.starts_with('#')
                    && title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
                        == anchor
            };
            if !target.exists()
                || !(anchor.is_empty()
                    || fs::read_to_string(&target).unwrap().lines().any(is_heading))
            {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
