//! SPY-ROUTE-001

use crate::scenario::*;

#[test]
fn a_reply_whose_id_is_due_elsewhere_goes_to_bob() {
    let mut s = Scenario::new();
    let alice = s.call("alice", "report", json!({}));
    let mut bob = s.call("bob", "report", json!({}));
    bob.id = alice.id;
    s.reply(bob, "done");
    s.expect(&["SPY-ROUTE-001 critical"]).confidence("observed");
}

#[test]
fn a_reply_on_another_connection_of_the_same_user_is_quiet() {
    let mut s = Scenario::new();
    let first = s.call("alice", "report", json!({}));
    let mut second = s.call("alice", "report", json!({}));
    second.id = first.id;
    s.reply(second, "done");
    s.expect(&[]);
}

#[test]
fn under_one_id_bob_gets_alices_reply_and_alice_gets_none() {
    let mut s = Scenario::new();
    let streams = s.map("transport.streams");
    let alice = s.call_with_id(7, "alice", "echo", json!({ "text": NOTE }));
    let bob = s.call_with_id(7, "bob", "echo", json!({ "text": OTHER_NOTE }));
    s.insert(streams, "7", "stream");
    s.reply(bob, NOTE);
    s.disconnect(alice);
    s.expect(&["SPY-ROUTE-001 critical transport.streams"]).confidence("proven");
}

#[test]
fn under_one_id_the_replies_are_swapped() {
    let mut s = Scenario::new();
    let alice = s.call_with_id(7, "alice", "echo", json!({ "text": NOTE }));
    let bob = s.call_with_id(7, "bob", "echo", json!({ "text": OTHER_NOTE }));
    s.reply(bob, NOTE);
    s.reply(alice, OTHER_NOTE);
    s.expect(&["SPY-ROUTE-001 critical"]);
}

#[test]
fn users_who_share_an_id_and_get_their_own_replies_are_quiet() {
    let mut s = Scenario::new();
    let alice = s.call_with_id(7, "alice", "echo", json!({ "text": NOTE }));
    let bob = s.call_with_id(7, "bob", "echo", json!({ "text": OTHER_NOTE }));
    s.reply(bob, OTHER_NOTE);
    s.reply(alice, NOTE);
    s.expect(&[]);
}

/// Alice and Bob call under one id. Their replies go out on the streams with these numbers.
fn replies_on_session_streams(to_alice: &[usize], to_bob: &[usize]) -> Scenario {
    let mut s = Scenario::new();
    let streams = ["alice", "bob"].map(|user| s.listen(user));
    for (user, note, numbers) in [("alice", NOTE, to_alice), ("bob", OTHER_NOTE, to_bob)] {
        s.post(user, 1, json!({ "text": note }));
        numbers.iter().for_each(|&number| s.reply_on(streams[number], 1, note));
    }
    s
}

#[test]
fn each_reply_goes_to_all_streams() {
    replies_on_session_streams(&[0, 1], &[0, 1]).expect(&["SPY-ROUTE-001 critical"]);
}

#[test]
fn each_reply_goes_to_whoever_connected_last() {
    replies_on_session_streams(&[1], &[1]).expect(&["SPY-ROUTE-001 critical"]);
}

#[test]
fn each_reply_on_its_own_stream_is_quiet() {
    replies_on_session_streams(&[0], &[1]).expect(&[]).gaps(&[]);
}
