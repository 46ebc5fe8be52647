use super::*;
use crate::incidents::INCIDENTS;
use serde_json::{Value, json};

const ROWS: Expectation = Expectation::finding(&["lock-contention", "hang"], 0.5)
    .says(&["row|tuple", "commit"])
    .never_says(&["add CPUs"])
    .stalled()
    .verdict_says(&["8"])
    .lock_kind("innodb-row")
    .covers_all_locks()
    .sites(&[("lock-wait", "update_row")])
    .episode(31_000, 800);

fn finding(id: &str, share: f64) -> Value {
    json!({"id": id, "share": share, "text": "Pid 812 holds Rows.", "advice": "Commit sooner.", "commands": []})
}

fn right_report() -> Value {
    json!({
        "verdict": {"state": "stalled", "text": "8 threads were blocked."},
        "load": {"parts": [{"class": "lock", "share": 0.7}, {"class": "cpu", "share": 0.3}]},
        "findings": [finding("lock-contention", 0.7)],
        "episodes": [{"from_ns": 31_100_000_000u64, "to_ns": 32_000_000_000u64, "text": "At 14:02:11"}],
        "locks": [{"kind": "innodb-row"}],
        "views": {"lock-wait": {"sites": [{"name": "lock_wait", "callers": ["update_row"]}]}},
    })
}

fn changed(pointer: &str, value: Value) -> Diagnosis {
    let mut report = right_report();
    *report.pointer_mut(pointer).unwrap() = value;
    Diagnosis::parse(&report.to_string())
}

fn with_findings(findings: &[Value]) -> Diagnosis {
    changed("/findings", json!(findings))
}

#[test]
fn the_right_diagnosis_passes() {
    assert_eq!(ROWS.grade(&Diagnosis::parse(&right_report().to_string())), [""; 0]);
    assert_eq!(ROWS.grade(&changed("/findings/0/id", json!("hang"))), [""; 0]);
}

#[test]
fn each_flaw_is_one_fault() {
    let right_one_second = json!([finding("cpu-starvation", 0.8), finding("hang", 0.7)]);
    for (pointer, value, fault) in [
        ("/findings", json!([]), "no finding"),
        ("/views/lock-wait/sites/0/callers", json!([]), "no site under update_row"),
        ("/findings", right_one_second, "the first finding is cpu-starvation"),
        ("/findings/0/text", json!("The heap grows."), "lacks `row|tuple`"),
        ("/findings/0/advice", json!("Commit, or Add CPUs."), "says `add CPUs`"),
        ("/findings/0/commands", json!([{"text": "KILL 7", "risk": "ends it"}]), "offers `KILL 7`"),
        ("/findings/0/advice", json!("Commit in [unknown]."), "[unknown]"),
        ("/findings/0/share", json!(0.4), "share is 40%"),
        ("/findings/0/share", Value::Null, "share is none"),
        ("/load/parts/1/class", json!("lock"), "under 90%"),
        ("/verdict", Value::Null, "no verdict"),
        ("/verdict/state", json!("unknown"), "the verdict is unknown"),
        ("/verdict/text", json!("18 threads, 80%, 0.8 s, 8.5 s"), "the verdict lacks `8`"),
        ("/verdict/text", json!("8 wait in [unknown]"), "[unknown]"),
        ("/locks/0/kind", json!("futex"), "kind is futex"),
        ("/episodes", Value::Null, "no episode"),
        ("/episodes/0/to_ns", json!(34_000_000_000u64), "no episode"),
        ("/episodes/0", json!({"from_ns": 0, "to_ns": 800_000_000, "text": ""}), "no episode"),
        ("/episodes/0/text", json!("At 31.1 s"), "no time of day"),
    ] {
        let faults = ROWS.grade(&changed(pointer, value));
        assert!(faults.len() == 1 && faults[0].contains(fault), "{pointer}: {faults:?}");
    }
}

#[test]
fn a_healthy_load_may_have_only_the_findings_that_are_allowed() {
    let flat_out = Expectation::nothing_but(&["cpu-starvation"]).stalled();
    let (starvation, churn) = (finding("cpu-starvation", 0.6), finding("allocation-churn", 0.1));
    assert!(flat_out.grade(&with_findings(&[])).is_empty());
    assert!(flat_out.grade(&with_findings(std::slice::from_ref(&starvation))).is_empty());
    let faults = flat_out.grade(&with_findings(&[starvation, churn]));
    assert_eq!(faults, ["a false finding: allocation-churn"]);
    let faults = Expectation::nothing_but(&[]).grade(&with_findings(&[]));
    assert_eq!(faults, ["the verdict is stalled, not busy or idle"]);
}

#[test]
fn a_remedy_must_end_the_finding_or_halve_its_share() {
    let before = with_findings(&[finding("lock-contention", 0.8)]);
    let works = |after: &[Value]| ROWS.grade_remedy(&before, &with_findings(after)).is_none();
    assert!(works(&[]));
    assert!(works(&[finding("cpu-starvation", 0.9), finding("lock-contention", 0.4)]));
    assert!(!works(&[finding("cpu-starvation", 0.5), finding("lock-contention", 0.45)]));
    assert!(!works(&[finding("hang", 0.8)]));
    assert!(ROWS.grade_remedy(&before, &changed("/findings/0/share", Value::Null)).is_some());
}

#[test]
fn a_chain_must_be_whole_and_the_only_finding() {
    let expected = Expectation::finding(&["hang"], 0.0).only_chain(&["put", "log_lock", "disk"]);
    let links = [
        json!({"kind": "thread", "site": "put"}),
        json!({"kind": "lock", "name": "log_lock"}),
        json!({"kind": "disk"}),
    ];
    let faults = |links: &[Value], findings: usize| {
        let mut first = finding("hang", 1.0);
        first["chain"] = json!(links);
        expected.grade(&with_findings(&vec![first; findings])).len()
    };
    assert_eq!([faults(&links, 1), faults(&links[..2], 1), faults(&links, 2)], [0, 1, 1]);
}

#[test]
fn the_culprits_pid_must_be_named_whole() {
    let diagnosis = with_findings(&[finding("hang", 1.0)]);
    assert!(diagnosis.fails_to_name("812").is_none());
    assert!(diagnosis.fails_to_name("81").is_some());
}

#[test]
fn every_incident_has_its_own_name_and_fails_a_false_alarm() {
    let false_alarm = with_findings(&[finding("allocation-churn", 1.0)]);
    for (index, incident) in INCIDENTS.iter().enumerate() {
        assert!(INCIDENTS[..index].iter().all(|earlier| earlier.name != incident.name));
        let faults = incident.expectation.grade(&false_alarm);
        // Without tables only the stack is graded, whatever the finding is called.
        let fault =
            if incident.name.ends_with("-no-tables") { "lacks" } else { "allocation-churn" };
        assert!(faults[0].contains(fault), "{}: {faults:?}", incident.name);
    }
}
