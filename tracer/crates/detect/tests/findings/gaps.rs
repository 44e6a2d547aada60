//! A trace that could have missed a leak does not pass as quiet, and a gap makes up no finding.

use crate::scenario::*;
use skillspy_event::gaps::GapCode;
use skillspy_observation::Change;

fn two_quiet_users() -> Scenario {
    let mut s = Scenario::new();
    s.ask("alice", "echo", json!({ "text": NOTE }), NOTE);
    s.ask("bob", "echo", json!({ "text": OTHER_NOTE }), OTHER_NOTE);
    s
}

#[test]
fn two_users_and_no_gap_pass() {
    two_quiet_users().expect(&[]).gaps(&[]).verdict("No leak seen between 2 users");
}

#[test]
fn one_user_is_too_little_to_tell() {
    let mut s = Scenario::new();
    s.ask("alice", "echo", json!({ "text": NOTE }), NOTE);
    s.expect(&[]).gaps(&["too-few-users"]).verdict("Too little seen to tell");
}

#[test]
fn lost_traffic_is_too_little_to_tell() {
    let mut s = two_quiet_users();
    s.lose_events(1, 0);
    s.expect(&[]).gaps(&["lost-events"]).verdict("Too little seen to tell");
}

#[test]
fn a_pause_is_too_little_to_tell() {
    let mut s = two_quiet_users();
    s.lose_events(0, 0);
    s.expect(&[]).gaps(&["paused"]).verdict("Too little seen to tell");
}

#[test]
fn lost_samples_hide_no_leak() {
    let mut s = two_quiet_users();
    s.lose_events(0, 5);
    s.expect(&[]).gaps(&[]).verdict("No leak seen");
}

#[test]
fn the_config_can_accept_a_gap() {
    let mut s = two_quiet_users();
    s.lose_events(1, 0);
    s.policy.accept_gaps.push(GapCode::LostEvents);
    s.expect(&[]).verdict("No leak seen between 2 users (1 gap accepted)");
}

/// Bob gets what Alice sent, and no place is seen to hold it.
fn unplaced_crossing(s: &mut Scenario) {
    s.ask("alice", "save", json!({ "text": NOTE }), "saved");
    s.ask("bob", "show", json!({}), NOTE);
    s.wait_ms(3000);
}

#[test]
fn data_that_crossed_may_be_in_state_that_is_too_large_to_read() {
    let mut s = Scenario::new();
    s.change(Change::Unread);
    unplaced_crossing(&mut s);
    s.expect(&["SPY-LEAK-001 critical show"]).gaps(&["unplaced-data"]);
}

#[test]
fn data_that_crossed_may_be_in_state_that_no_survey_found() {
    let mut s = Scenario::new();
    s.change(Change::Surveyed { has_found_all: false });
    unplaced_crossing(&mut s);
    s.expect(&["SPY-LEAK-001 critical show"]).gaps(&["unplaced-data"]);
}

#[test]
fn first_surveys_that_met_a_garbage_collection_leave_no_gap() {
    let mut s = Scenario::new();
    s.change(Change::Surveyed { has_found_all: false });
    s.change(Change::Surveyed { has_found_all: false });
    unplaced_crossing(&mut s);
    s.change(Change::Surveyed { has_found_all: true });
    unplaced_crossing(&mut s);
    s.expect(&["SPY-LEAK-001 low show"]).gaps(&[]);
}

/// Alice saves `sent`, of which the variable keeps her note. `between` runs, and Bob gets `received`.
fn leak(
    sent: serde_json::Value,
    between: fn(&mut Scenario),
    received: serde_json::Value,
) -> Scenario {
    let mut s = Scenario::new();
    let last = s.variable("last");
    let save = s.call("alice", "save", json!({ "text": sent }));
    s.set(last, NOTE);
    s.reply(save, "saved");
    between(&mut s);
    s.ask("bob", "show", json!({}), received);
    s
}

#[test]
fn bob_may_have_sent_the_value_himself_in_lost_traffic() {
    leak(json!(NOTE), |s| s.lose_events(1, 0), json!(NOTE)).expect(&[]).gaps(&["lost-events"]);
}

#[test]
fn a_leak_that_was_settled_before_a_loss_stands() {
    let mut s = leak(json!(NOTE), |_| {}, json!(NOTE));
    s.wait_ms(2000);
    s.lose_events(1, 0);
    s.expect(&["SA-SKL-MEM-001 critical last"]).verdict("Data is crossing");
}

#[test]
fn a_value_at_the_end_of_a_long_text_is_followed() {
    let long = json!(format!("{} {NOTE}", "lorem ipsum ".repeat(50_000)));
    leak(long.clone(), |_| {}, json!(NOTE)).expect(&["SA-SKL-MEM-001 critical last"]).gaps(&[]);
    leak(json!(NOTE), |_| {}, long).expect(&["SA-SKL-MEM-001 critical last"]).gaps(&[]);
}

#[test]
fn a_value_after_many_other_fields_is_followed() {
    let mut rows = vec![json!({ "title": "row" }); 10_000];
    rows.push(json!({ "title": NOTE }));
    leak(json!(rows), |_| {}, json!(NOTE)).expect(&["SA-SKL-MEM-001 critical last"]).gaps(&[]);
    leak(json!(NOTE), |_| {}, json!(rows)).expect(&["SA-SKL-MEM-001 critical last"]).gaps(&[]);
}
