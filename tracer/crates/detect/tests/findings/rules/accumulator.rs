//! SA-SKL-MEM-004

use crate::scenario::*;

/// Alice's note is added to each of these arrays, and Bob's reply holds it.
fn chat(arrays: &[&str]) -> Scenario {
    let mut s = Scenario::new();
    let arrays: Vec<Place> = arrays.iter().map(|path| s.array(path)).collect();
    let alice = s.call("alice", "chat", json!({ "text": NOTE }));
    for array in arrays {
        s.push(array, NOTE);
    }
    s.reply(alice, json!([NOTE]));
    s.ask("bob", "chat", json!({ "text": OTHER_NOTE }), json!([NOTE, OTHER_NOTE]));
    s
}

#[test]
fn a_shared_history_gives_alices_note_to_bob() {
    chat(&["history"]).expect(&["SA-SKL-MEM-004 critical history"]).confidence("observed");
}

#[test]
fn with_no_read_seen_the_first_to_gain_it_is_blamed_and_the_other_is_a_candidate() {
    let outcome = chat(&["server.history", "server.branches"])
        .expect(&["SA-SKL-MEM-004 critical server.history"]);
    let candidates = &outcome.analysis().findings[0].candidates;
    assert_eq!(Vec::from_iter(candidates.iter().map(|place| &*place.path)), ["server.branches"]);
}

#[test]
fn a_collection_is_not_blamed_for_data_that_came_from_a_database() {
    let mut s = Scenario::new();
    let audit = s.array("audit");
    let post = s.call("alice", "post", json!({ "text": NOTE }));
    s.push(audit, NOTE);
    s.reply(post, "posted");
    let feed = s.call("bob", "feed", json!({}));
    s.read_from_database(feed, NOTE);
    s.reply(feed, NOTE);
    s.expect(&["SPY-LEAK-001 low feed"]);
}

#[test]
fn a_history_for_each_user_is_quiet() {
    let mut s = Scenario::new();
    let histories = s.map("histories");
    for (user, text) in [("alice", NOTE), ("bob", OTHER_NOTE)] {
        let call = s.call(user, "chat", json!({ "text": text }));
        s.insert(histories, user, text);
        s.reply(call, json!([text]));
    }
    s.expect(&[]);
}

#[test]
fn a_list_of_all_members_is_quiet() {
    let mut s = Scenario::new();
    for user in ["alice", "bob", "carol"].repeat(2) {
        s.ask(user, "members", json!({}), json!(["alice", "bob", "carol"]));
    }
    s.expect(&[]);
}

#[test]
fn an_id_from_a_catalogue_is_quiet() {
    let mut s = Scenario::new();
    let catalogue = s.map("catalogue");
    s.held_at_attach(catalogue, "sku-70012345", "Teapot");
    s.ask("alice", "view", json!({ "product": "sku-70012345" }), "Teapot");
    s.ask("bob", "list", json!({}), json!(["sku-70012345"]));
    s.expect(&[]);
}

#[test]
fn a_value_that_both_users_sent_is_quiet() {
    let mut s = Scenario::new();
    let history = s.array("history");
    for user in ["alice", "bob"] {
        let call = s.call(user, "chat", json!({ "text": NOTE }));
        s.push(history, NOTE);
        s.reply(call, json!([NOTE]));
    }
    s.expect(&[]);
}

#[test]
fn state_that_the_config_calls_shared_is_silenced() {
    let mut s = chat(&["board.posts"]);
    s.policy.shared_state.push("board".into());
    s.expect(&[]).verdict("No leak seen between 2 users (1 silenced)");
}

#[test]
fn no_tool_that_was_only_open_by_chance_is_said_to_add() {
    let mut s = Scenario::new();
    let feedback = s.array("feedback");
    for round in 0..4 {
        let text = random_id(round);
        let send = s.call("alice", "send_feedback", json!({ "text": text }));
        let close = s.call("alice", "close_cart", json!({}));
        s.push(feedback, &format!("alice\n{text}"));
        s.reply(send, "thanks");
        s.wait_ms(10);
        s.push(feedback, "alice");
        s.reply(close, "closed");
        s.wait_ms(500);
    }
    let outcome = s.expect(&[]);
    let model = outcome.analysis().model;
    let adders = model.state.rows().into_iter().flat_map(|row| model.state.adders(row)).flatten();
    let tools = adders.filter_map(|((root, _), count)| match root {
        skillspy_analysis::model::Root::Request { operation, .. } => Some((&**operation, *count)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(tools), [("send_feedback", 4)]);
}
