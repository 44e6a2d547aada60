//! SA-SKL-SESS-001

use crate::scenario::*;

#[test]
fn a_reply_names_the_user_who_overwrote_the_variable() {
    let mut s = Scenario::new();
    let current = s.variable("currentUser");
    let alice = s.call("alice", "whoami", json!({}));
    s.writes(alice, current, "alice");
    let bob = s.call("bob", "whoami", json!({}));
    s.writes(bob, current, "bob");
    s.reads(alice, current);
    s.reply(alice, "You are bob");
    s.reply(bob, "You are bob");
    s.expect(&["SA-SKL-SESS-001 critical currentUser"]).confidence("proven");
}

#[test]
fn polls_alone_find_a_race_on_data_that_was_sent() {
    let mut s = Scenario::new();
    let draft = s.variable("draft");
    let alice = s.call("alice", "sign", json!({ "text": NOTE }));
    s.set(draft, NOTE);
    let bob = s.call("bob", "sign", json!({ "text": OTHER_NOTE }));
    s.set(draft, OTHER_NOTE);
    s.reply(alice, OTHER_NOTE);
    s.reply(bob, OTHER_NOTE);
    s.expect(&["SA-SKL-SESS-001 critical draft"]);
}

#[test]
fn an_overwrite_that_reaches_no_reply_is_high() {
    let mut s = Scenario::new();
    let current = s.variable("currentUser");
    let alice = s.call("alice", "work", json!({}));
    s.writes(alice, current, "alice");
    let bob = s.call("bob", "work", json!({}));
    s.writes(bob, current, "bob");
    s.reads(alice, current);
    s.reply(alice, "done");
    s.reply(bob, "done");
    s.expect(&["SA-SKL-SESS-001 high currentUser"]).confidence("observed");
}

/// Alice and Bob overlap five times. `value` gives what each of them writes in a round.
fn overlapping_writes(value: fn(&str, u32) -> String) -> Scenario {
    let mut s = Scenario::new();
    let shared = s.variable("shared");
    for round in 0..5 {
        let alice = s.call("alice", "work", json!({}));
        s.writes(alice, shared, &value("alice", round));
        let bob = s.call("bob", "work", json!({}));
        s.writes(bob, shared, &value("bob", round));
        s.reads(alice, shared);
        s.reply(alice, "done");
        s.reply(bob, "done");
    }
    s
}

#[test]
fn a_value_that_always_goes_with_its_writer_is_high() {
    let role = |user: &str, _| if user == "alice" { "admin" } else { "guest" }.to_owned();
    overlapping_writes(role).expect(&["SA-SKL-SESS-001 high shared"]);
}

#[test]
fn a_counter_is_quiet() {
    let count = |user: &str, round: u32| (2 * round + u32::from(user == "bob")).to_string();
    overlapping_writes(count).expect(&[]);
}

#[test]
fn requests_that_read_their_own_value_back_are_quiet() {
    let mut s = Scenario::new();
    let current = s.variable("currentUser");
    for user in ["alice", "bob", "alice"] {
        let call = s.call(user, "whoami", json!({}));
        s.writes(call, current, user);
        s.reads(call, current);
        s.reply(call, format!("You are {user}"));
    }
    s.expect(&[]).verdict("No leak seen between 2 users");
}

/// Three users overlap in `greet`, and polls see only one write in three. `named` picks whom the first
/// caller's reply names, from the two later callers.
fn sparsely_polled(named: fn(usize) -> usize) -> Scenario {
    let mut s = Scenario::new();
    let acting = s.variable("process.env.ACTING_USER");
    let mut users = ["alice", "bob", "carol"];
    // A directory has every name, so no name in the variable is new to the server.
    let members = s.array("members");
    users.iter().for_each(|user| s.held_at_attach(members, "", user));
    for round in 0..12 {
        users.rotate_left(1);
        let calls = users.map(|user| s.call(user, "greet", json!({})));
        s.set(acting, if round % 4 == 0 { users[2] } else { users[0] });
        s.reply(calls[0], format!("Hello {}", users[named(round)]));
        calls[1..].iter().for_each(|&call| s.reply(call, "Hello"));
        s.set(acting, "nobody");
        s.wait_ms(200);
    }
    s
}

#[test]
fn replies_that_name_the_last_caller_are_a_race_though_polls_miss_most_names() {
    sparsely_polled(|_| 2).expect(&["SA-SKL-SESS-001 critical process.env.ACTING_USER"]);
}

#[test]
fn replies_that_name_any_other_caller_blame_no_variable() {
    sparsely_polled(|round| 2 - round % 2).expect(&[]);
}
