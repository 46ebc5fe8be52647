//! Saved observations, run through `profile` and `analysis` again. `tests/journals/README.md` says how
//! each was made.

use stalltrace_tests::incidents::{Diagnosis, INCIDENTS};
use stalltrace_tests::scenarios::SCENARIOS;
use stalltrace_tests::*;
use std::collections::BTreeSet;
use std::fs;

#[test]
fn journals_replay_to_their_summaries() {
    for name in ["demo", "deadlock", "mariadb-healthy-flat-out", "postgres-slow-transaction"] {
        let recording = Recording::saved(name);
        let summary = recording.stdout.replace(recording.capture().to_str().unwrap(), "FILE");
        insta::with_settings!({
            snapshot_path => "../../journals",
            prepend_module_to_snapshot => false,
            omit_expression => true,
        }, { insta::assert_snapshot!(name, summary) });
    }
}

#[test]
fn the_journal_of_every_incident_gets_its_diagnosis() {
    let faults = INCIDENTS.iter().flat_map(|incident| {
        let diagnosis =
            Diagnosis::parse(&Recording::saved(incident.name).report(&["--format", "json"]));
        incident
            .expectation
            .grade(&diagnosis)
            .into_iter()
            .map(|fault| format!("{}: {fault}", incident.name))
    });
    assert_eq!(faults.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_slice_of_the_demo_has_the_holder_of_its_own_waits() {
    let demo = Recording::saved("demo");
    for quarter in 0..16 {
        let [from, to] = [quarter, quarter + 1].map(|quarter| format!("{}ms", 250 * quarter));
        let text = demo.report(&["--from", &from, "--to", &to, "--format", "json"]);
        let report: json::Report = serde_json::from_str(&text).unwrap();
        let [waited_ns, held_ns] =
            ["lock-wait", "lock-holder"].map(|view| report.views[view].total);
        assert!(
            waited_ns > 0 && held_ns.abs_diff(waited_ns) < 100,
            "{from}: {held_ns} of {waited_ns}"
        );
        assert!(report.lock("cache_lock").holders[0].stack.has("flush_cache"), "{from}");
        assert!(!text.contains("before cache_lookup"), "{from}");
    }
}

#[test]
fn the_holder_in_the_demo_sleeps_for_nearly_all_of_the_waiting() {
    let report = Recording::saved("demo").json();
    let lock = report.lock("cache_lock");
    let asleep = lock.holder_waits.iter().filter(|wait| wait.on.contains("timer"));
    let asleep_ns: u64 = asleep.map(|wait| wait.wait_ns).sum();
    assert_between("the holder's sleep", asleep_ns, lock.wait_ns / 10 * 9, lock.wait_ns);
}

#[test]
fn the_journal_of_every_scenario_agrees_with_its_truth() {
    for scenario in SCENARIOS {
        println!("== {}", scenario.name);
        scenario.replay();
    }
}

fn first_word(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric()).next().unwrap()
}

#[test]
fn every_kind_of_observation_is_in_some_journal() {
    let source = fs::read_to_string(root().join("tracer-user/src/observation/mod.rs")).unwrap();
    let body = source.split_once("pub enum Observation {").unwrap().1.split_once("\n}").unwrap().0;
    let variants = body.lines().filter_map(|line| line.strip_prefix("    ")).map(first_word);
    let kinds: BTreeSet<_> = variants.filter(|name| !name.is_empty()).map(str::to_owned).collect();

    let mut seen = BTreeSet::new();
    for path in
        fs::read_dir(root().join("tests/journals")).unwrap().map(|file| file.unwrap().path())
    {
        if path.extension().is_some_and(|extension| extension == "journal") {
            let text = unpack(path);
            let observed = text.lines().filter_map(|line| line.strip_prefix(r#"{"Observed":"#));
            seen.extend(
                observed.map(|json| first_word(json.trim_start_matches(['{', '"'])).to_owned()),
            );
        }
    }
    assert_eq!(seen, kinds, "add a scenario in which the missing kind occurs");
}
