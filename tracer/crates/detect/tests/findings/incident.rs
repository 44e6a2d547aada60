//! The exposure list, the findings' ids, and the comparison of two traces.

use crate::scenario::*;
use skillspy_analysis::diff::Diff;

const LEAK: [&str; 1] = ["SA-SKL-MEM-001 critical last"];

/// Alice saves a note, and each reader then gets it, or nothing if the server is fixed.
fn notes(readers: &[User], is_fixed: bool) -> Scenario {
    let mut s = Scenario::new();
    let last = s.variable("last");
    let save = s.call("alice", "save", json!({ "text": NOTE }));
    if !is_fixed {
        s.set(last, NOTE);
    }
    s.reply(save, "saved");
    for reader in readers {
        s.ask(reader, "show", json!({}), if is_fixed { "nothing" } else { NOTE });
    }
    s
}

fn users<const N: usize>(names: [&str; N]) -> [User; N] {
    names.map(User::from)
}

/// The numbers of new, fixed and remaining findings, and the reasons why others were not exercised.
fn compare(old: Scenario, new: Scenario) -> ([usize; 3], Vec<String>) {
    let (old, new) = (old.end(), new.end());
    let (old, new) = (old.analysis(), new.analysis());
    let diff = Diff::of(&old, &new);
    let reasons = diff.not_exercised.iter().map(|(_, reason)| reason.clone()).collect();
    ([diff.new.len(), diff.fixed.len(), diff.remaining.len()], reasons)
}

fn faulty() -> Scenario {
    notes(&users(["bob"]), false)
}

#[test]
fn each_wrong_reply_has_a_row_with_its_request_id() {
    let id = |n: usize| format!("req-{n:04}");
    let readers = ["bob", "carol", "alice"].into_iter().cycle().take(300).enumerate();
    let readers = readers.map(|(n, name)| User::from(name).with("X-Request-Id", &id(n)));
    let outcome = notes(&Vec::from_iter(readers), false).expect(&LEAK);
    let analysis = outcome.analysis();
    let replies = &analysis.wrong_replies;
    let listed = replies.rows.iter().map(|row| row.ids.request_id.as_deref().unwrap().to_owned());
    assert_eq!(Vec::from_iter(listed), Vec::from_iter((0..300).filter(|n| n % 3 != 2).map(id)));
    assert_eq!(
        (replies.count, replies.count_is_exact, analysis.findings[0].count),
        (200, true, 200)
    );
    let [owner] = &replies.by_owner()[..] else { panic!("not one owner") };
    assert_eq!((&**owner.user, owner.readers.len(), owner.replies), ("alice", 2, 200));
}

#[test]
fn after_lost_traffic_the_count_is_not_exact() {
    let mut s = faulty();
    s.wait_ms(3000);
    s.lose_events(3, 0);
    assert!(!s.expect(&LEAK).analysis().wrong_replies.count_is_exact);
}

#[test]
fn a_request_id_that_holds_the_credential_is_not_kept() {
    let bob = User::from("bob").with("X-Request-Id", &token_of("bob"));
    let outcome = notes(&[bob], false).expect(&LEAK);
    assert_eq!(outcome.analysis().wrong_replies.rows[0].ids.request_id, None);
}

#[test]
fn a_finding_has_one_id_whoever_is_exposed() {
    let id = |s: Scenario| s.expect(&LEAK).analysis().findings[0].id.clone();
    assert_eq!(id(faulty()), id(notes(&users(["carol", "dave"]), false)));
}

#[test]
fn a_finding_is_new_fixed_or_remaining() {
    let fixed = || notes(&users(["bob", "carol"]), true);
    assert_eq!(compare(fixed(), faulty()), ([1, 0, 0], vec![]));
    assert_eq!(compare(faulty(), fixed()), ([0, 1, 0], vec![]));
    assert_eq!(compare(faulty(), faulty()), ([0, 0, 1], vec![]));
}

#[test]
fn it_is_not_fixed_unless_the_new_trace_could_have_shown_it() {
    let mut with_gap = notes(&users(["bob"]), true);
    with_gap.lose_events(3, 0);
    for (new, reason) in [
        (notes(&[], true), "no call of show"),
        (notes(&users(["alice"]), true), "only 1 user called"),
        (with_gap, "a gap that can hide it"),
    ] {
        let (counts, reasons) = compare(faulty(), new);
        assert!(counts == [0; 3] && reasons[0].contains(reason), "{reason}: {reasons:?}");
    }
}
