//! SA-SKL-MEM-001

use crate::scenario::*;

#[test]
fn bob_gets_what_alice_left_in_a_variable() {
    let mut s = Scenario::new();
    let last = s.variable("last");
    let save = s.call("alice", "save", json!({ "text": NOTE }));
    s.set(last, NOTE);
    s.reply(save, "saved");
    s.ask("bob", "show", json!({}), NOTE);
    s.expect(&["SA-SKL-MEM-001 critical last"]).confidence("observed").verdict("Data is crossing");
}

#[test]
fn of_two_variables_the_one_that_was_read_is_blamed() {
    let mut s = Scenario::new();
    let [last, backup] = ["last", "backup"].map(|name| s.variable(name));
    let save = s.call("alice", "save", json!({ "text": NOTE }));
    s.set(last, NOTE);
    s.set(backup, NOTE);
    s.reply(save, "saved");
    let show = s.call("bob", "show", json!({}));
    s.reads(show, last);
    s.reply(show, NOTE);
    s.expect(&["SA-SKL-MEM-001 critical last"]).confidence("proven");
}

#[test]
fn a_value_under_each_users_key_is_quiet() {
    let mut s = Scenario::new();
    let last = s.map("last");
    for (user, text) in [("alice", NOTE), ("bob", OTHER_NOTE)] {
        let save = s.call(user, "save", json!({ "text": text }));
        s.insert(last, user, text);
        s.reply(save, "saved");
    }
    s.ask("alice", "show", json!({}), NOTE);
    s.ask("bob", "show", json!({}), OTHER_NOTE);
    s.expect(&[]);
}

/// In each round one user searches, and the other is given that search's result.
fn searches(rounds: u64) -> Scenario {
    let mut s = Scenario::new();
    let results = s.variable("lastResults");
    for round in 0..rounds {
        let [searcher, other] = if round % 2 == 0 { ["alice", "bob"] } else { ["bob", "alice"] };
        let search = s.call(searcher, "search", json!({ "page": round }));
        s.set(results, &random_id(round));
        s.reply(search, random_id(round));
        s.ask(other, "first_result", json!({}), random_id(round));
        s.wait_ms(100);
    }
    s
}

#[test]
fn results_that_users_keep_replacing_are_high() {
    searches(3).expect(&["SA-SKL-MEM-001 high lastResults"]);
}

#[test]
fn results_that_were_replaced_only_twice_are_quiet() {
    searches(2).expect(&[]);
}

#[test]
fn one_result_is_enough_for_a_private_tool() {
    let mut s = searches(1);
    s.policy.private_tools.push("first_result".into());
    s.expect(&["SA-SKL-MEM-001 high lastResults"]);
}

#[test]
fn a_public_value_that_whoever_comes_refreshes_is_quiet() {
    let mut s = Scenario::new();
    let rates = s.variable("rates");
    for (round, [first, second]) in (0..).zip([["alice", "bob"], ["bob", "alice"]].repeat(2)) {
        let refresh = s.call(first, "rates", json!({}));
        s.set(rates, &random_id(round));
        s.reply(refresh, random_id(round));
        s.ask(second, "rates", json!({}), random_id(round));
        s.wait_ms(100);
    }
    s.expect(&[]);
}

#[test]
fn a_name_that_was_kept_before_the_trace_is_suspected() {
    let mut s = Scenario::new();
    let badge = s.variable("badge");
    s.held_at_attach(badge, "", "alice");
    s.ask("alice", "ping", json!({}), "pong");
    s.ask("bob", "badge", json!({}), "Badge of alice");
    s.expect(&["SA-SKL-MEM-001 medium badge"]).confidence("suspected");
}
