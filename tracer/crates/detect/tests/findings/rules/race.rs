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

/// What a user writes in a round.
type Written = fn(&str, u32) -> String;

fn role(user: &str, _: u32) -> String {
    if user == "alice" { "orders:read\norders:refund" } else { "orders:read" }.to_owned()
}

/// As `overlapping_writes`, and each request ends by writing what `last` gives.
fn overlapping_twice(path: &str, rounds: u32, first: Written, last: Written) -> Scenario {
    let mut s = Scenario::new();
    let shared = s.variable(path);
    for round in 0..rounds {
        let calls = ["alice", "bob"].map(|user| (user, s.call(user, "work", json!({}))));
        calls.iter().for_each(|&(user, call)| s.writes(call, shared, &first(user, round)));
        s.reads(calls[0].1, shared);
        for (user, call) in calls {
            s.writes(call, shared, &last(user, round));
            s.reply(call, "done");
        }
    }
    s
}

fn tenant_number(user: &str, _: u32) -> String {
    if user == "alice" { "1" } else { "2" }.to_owned()
}

#[test]
fn a_value_that_is_reset_after_each_request_is_high() {
    overlapping_twice("rights", 6, role, |_, _| String::new())
        .expect(&["SA-SKL-SESS-001 high rights"]);
    overlapping_twice("tenant", 6, tenant_number, |_, _| "0".into())
        .expect(&["SA-SKL-SESS-001 high tenant"]);
}

#[test]
fn a_gauge_is_quiet_though_one_user_always_comes_first() {
    let out = |user: &str, _| if user == "alice" { "1" } else { "0" }.to_owned();
    overlapping_twice("inFlight", 20, tenant_number, out).expect(&[]);
}

#[test]
fn a_number_in_a_librarys_private_field_is_quiet() {
    overlapping_twice("cache.#tail", 20, tenant_number, |_, _| "0".into()).expect(&[]);
}

#[test]
fn a_context_with_a_role_and_an_id_of_its_own_is_high() {
    let context: Written = |user, round| format!("{}\n{round}{}", role(user, 0), user.len());
    overlapping_twice("context", 10, context, |_, _| String::new())
        .expect(&["SA-SKL-SESS-001 high context"]);
}

#[test]
fn a_value_that_changes_with_time_is_quiet() {
    let version: Written =
        |user, round| format!("v{}", (2 * round + u32::from(user == "bob") + 1) / 8);
    overlapping_twice("settings", 30, version, version).expect(&[]);
}

#[test]
fn a_boolean_that_goes_with_its_writer_is_high() {
    let mut s = Scenario::new();
    let is_admin = s.variable("isAdmin");
    for _ in 0..5 {
        let calls = ["alice", "bob"].map(|user| s.call(user, "refund", json!({})));
        s.writes_flag(calls[0], is_admin, false);
        s.writes_flag(calls[1], is_admin, true);
        s.reads_flag(calls[0], is_admin, true);
        calls.iter().for_each(|&call| s.reply(call, "done"));
    }
    s.expect(&["SA-SKL-SESS-001 high isAdmin"]);
}

#[test]
fn a_flag_that_goes_with_the_tool_is_quiet() {
    let mut s = Scenario::new();
    let is_dirty = s.variable("isDirty");
    for _ in 0..12 {
        let calls =
            [("alice", "edit"), ("bob", "flush")].map(|(user, tool)| s.call(user, tool, json!({})));
        s.writes_flag(calls[0], is_dirty, true);
        s.writes_flag(calls[1], is_dirty, false);
        s.reads_flag(calls[0], is_dirty, false);
        calls.iter().for_each(|&call| s.reply(call, "done"));
    }
    s.expect(&[]);
}

#[test]
fn a_race_is_found_after_any_number_of_other_accesses() {
    let mut s = Scenario::new();
    let (current, prices) = (s.variable("currentUser"), s.map("prices"));
    let [alice, bob] = ["alice", "bob"].map(|user| s.call(user, "work", json!({})));
    (0..100).for_each(|item| s.looks_up(alice, prices, &item.to_string()));
    s.writes(alice, current, "alice");
    s.writes(bob, current, "bob");
    (100..200).for_each(|item| s.looks_up(alice, prices, &item.to_string()));
    s.reads(alice, current);
    s.reply(alice, "You are bob");
    s.reply(bob, "done");
    s.expect(&["SA-SKL-SESS-001 critical currentUser"]).confidence("proven");
}

/// Alice and then Bob prepare a query. `then` is the next call of Alice's.
fn prepared(tool: &str, then: fn(&mut Scenario, Call, Place)) -> Scenario {
    let mut s = Scenario::new();
    let pending = s.variable("pending");
    for (user, query) in [("alice", NOTE), ("bob", OTHER_NOTE)] {
        let prepare = s.call(user, "prepare", json!({ "query": query }));
        s.writes(prepare, pending, query);
        s.reply(prepare, "ready");
    }
    let next = s.call("alice", tool, json!({}));
    s.reads(next, pending);
    then(&mut s, next, pending);
    s
}

#[test]
fn a_call_that_runs_what_another_user_prepared_is_high() {
    prepared("execute", |s, call, _| s.reply(call, "3 rows"))
        .expect(&["SA-SKL-SESS-001 high pending"])
        .says("in place of its own session's");
}

#[test]
fn so_is_one_that_then_clears_the_variable() {
    let take = |s: &mut Scenario, call, pending| {
        s.writes(call, pending, "");
        s.reply(call, "3 rows");
    };
    prepared("execute", take).expect(&["SA-SKL-SESS-001 high pending"]);
}

#[test]
fn a_call_that_gives_the_prepared_value_away_has_one_finding() {
    prepared("execute", |s, call, _| s.reply(call, OTHER_NOTE))
        .expect(&["SA-SKL-MEM-001 critical pending"]);
}

#[test]
fn a_call_that_sees_the_value_is_anothers_and_does_without_it_is_quiet() {
    prepared("execute", |s, call, _| s.refuse(call, "prepare again")).expect(&[]);
    prepared("execute", |s, call, _| s.reply(call, NOTE)).expect(&[]);
    let replace = |s: &mut Scenario, call, pending| {
        s.writes(call, pending, NOTE);
        s.reply(call, "3 rows");
    };
    prepared("execute", replace).expect(&[]);
}

#[test]
fn a_tool_that_reports_on_the_whole_server_is_quiet() {
    prepared("server_stats", |s, call, _| s.reply(call, "busy")).expect(&[]);
}

/// Each user stores a number in one call, and Alice's next call reads Bob's.
fn stored_numbers(writer: &str, reader: &str) -> Scenario {
    let mut s = Scenario::new();
    let amount = s.variable("amount");
    for round in 0..6 {
        for (user, number) in [("alice", 10 + round), ("bob", 50 + round)] {
            let call = s.call(user, writer, json!({ "amount": number }));
            s.writes(call, amount, &number.to_string());
            s.reply(call, "noted");
        }
        let call = s.call("alice", reader, json!({}));
        s.reads(call, amount);
        s.reply(call, "done");
    }
    s
}

#[test]
fn a_number_that_one_call_stores_for_the_next_is_high() {
    stored_numbers("quote", "confirm").expect(&["SA-SKL-SESS-001 high amount"]);
}

#[test]
fn a_shared_setting_and_its_getter_are_quiet() {
    stored_numbers("set_volume", "get_volume").expect(&[]);
}

#[test]
fn a_list_that_is_copied_to_add_to_it_is_quiet() {
    let mut s = Scenario::new();
    let recent = s.variable("recent");
    let mut items = Vec::new();
    for round in 0..12 {
        for user in ["alice", "bob", "bob"] {
            let item = 100 + items.len();
            let call = s.call(user, "view", json!({ "item": item, "round": round }));
            items.insert(0, item.to_string());
            s.writes(call, recent, &items[..items.len().min(2)].join("\n"));
            s.reply(call, "seen");
        }
        let call = s.call("alice", "trending", json!({}));
        s.reads(call, recent);
        s.reply(call, "two items");
    }
    s.expect(&[]);
}
