//! SA-SKL-SESS-002

use crate::scenario::*;
use skillspy_analysis::policy::Workflow;

/// Runs `count` orders through `first_step` and `ship`, and then opens one more, whose id it returns.
/// Only `pay` changes an order.
fn orders(count: u64, first_step: &str) -> (Scenario, String) {
    let mut s = Scenario::new();
    let orders = s.map("orders");
    for id in (0..count).map(random_id) {
        s.issue("alice", "order", orders, &id);
        let call = s.call("alice", first_step, json!({ "id": id }));
        if first_step == "pay" {
            s.insert(orders, &id, "paid");
        }
        s.reply(call, "done");
        s.ask("alice", "ship", json!({ "id": id }), "shipped");
    }
    s.issue("alice", "order", orders, &random_id(count));
    s.wait_ms(500);
    (s, random_id(count))
}

fn declare_the_order(s: &mut Scenario) {
    s.policy.workflows.push(Workflow { steps: ["order", "pay", "ship"].map(String::from).into() });
}

#[test]
fn skipping_a_step_that_the_config_declares_is_critical() {
    let (mut s, id) = orders(0, "pay");
    declare_the_order(&mut s);
    s.ask("alice", "ship", json!({ "id": id }), "shipped");
    s.expect(&["SA-SKL-SESS-002 critical orders"]).says("ship succeeds without pay");
}

#[test]
fn skipping_a_step_that_came_first_in_eight_flows_is_suspected() {
    let (mut s, id) = orders(8, "pay");
    s.ask("alice", "ship", json!({ "id": id }), "shipped");
    s.expect(&["SA-SKL-SESS-002 medium orders"]).says("in 8 of 9 flows").confidence("suspected");
}

#[test]
fn seven_flows_teach_no_order() {
    let (mut s, id) = orders(7, "pay");
    s.ask("alice", "ship", json!({ "id": id }), "shipped");
    s.expect(&[]);
}

#[test]
fn skipping_a_step_that_only_reads_is_quiet() {
    let (mut s, id) = orders(8, "preview");
    s.ask("alice", "ship", json!({ "id": id }), "shipped");
    s.expect(&[]);
}

#[test]
fn a_step_that_is_refused_out_of_turn_is_quiet() {
    let (mut s, id) = orders(8, "pay");
    declare_the_order(&mut s);
    let ship = s.call("alice", "ship", json!({ "id": id }));
    s.refuse(ship, "pay first");
    s.expect(&[]);
}

#[test]
fn the_missing_step_may_have_been_lost() {
    let (mut s, id) = orders(0, "pay");
    declare_the_order(&mut s);
    s.lose_events(2, 0);
    s.ask("alice", "ship", json!({ "id": id }), "shipped");
    s.expect(&[]);
}
