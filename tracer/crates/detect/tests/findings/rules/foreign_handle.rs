//! SPY-HANDLE-001

use crate::scenario::*;
use skillspy_detect::detector::Settings;

const CART: &str = "9f2c01ab44d7e3c5";

fn alice_has_a_cart() -> Scenario {
    let mut s = Scenario::new();
    let carts = s.map("carts");
    s.issue("alice", "open_cart", carts, CART);
    s.ask("alice", "view_cart", json!({ "id": CART }), "empty");
    s.wait_ms(500);
    s
}

#[test]
fn alices_handle_works_for_bob() {
    let mut s = alice_has_a_cart();
    s.ask("bob", "view_cart", json!({ "id": CART }), "empty");
    s.expect(&["SPY-HANDLE-001 high carts"]);
}

#[test]
fn a_refusal_by_an_error_is_quiet() {
    let mut s = alice_has_a_cart();
    let view = s.call("bob", "view_cart", json!({ "id": CART }));
    s.refuse(view, "no");
    s.expect(&[]);
}

#[test]
fn a_refusal_in_an_ordinary_result_is_quiet() {
    for refusal in [json!("Cart not found"), json!({ "ok": false }), json!(null)] {
        let mut s = alice_has_a_cart();
        s.ask("bob", "view_cart", json!({ "id": CART }), refusal);
        s.expect(&[]);
    }
}

#[test]
fn an_id_that_was_listed_to_both_users_is_quiet() {
    let mut s = alice_has_a_cart();
    s.ask("bob", "list_carts", json!({}), json!([{ "id": CART }]));
    s.ask("bob", "view_cart", json!({ "id": CART }), "empty");
    s.expect(&[]);
}

#[test]
fn the_reply_that_gave_bob_the_handle_may_have_been_lost() {
    let mut s = alice_has_a_cart();
    s.lose_events(3, 0);
    s.ask("bob", "view_cart", json!({ "id": CART }), "empty");
    s.expect(&[]).gaps(&["lost-events"]);
}

#[test]
fn alices_mcp_session_works_for_bob() {
    let mut s = Scenario::new();
    s.initialize("alice", CART);
    s.ask(User::from("bob").with("Mcp-Session-Id", CART), "ping", json!({}), "pong");
    s.expect(&["SPY-HANDLE-001 high initialize"]);
}

#[test]
fn an_empty_error_is_no_refusal() {
    let mut s = alice_has_a_cart();
    s.ask("bob", "view_cart", json!({ "id": CART }), json!({ "items": 0, "error": "" }));
    s.expect(&["SPY-HANDLE-001 high carts"]);
}

#[test]
fn the_config_extends_the_wording_of_refusals() {
    for (phrase, expected) in [("kein zugriff", &[][..]), ("nein", &["SPY-HANDLE-001 high carts"])]
    {
        let refusal_phrases = vec![phrase.into()];
        let mut s = Scenario::with_settings(Settings { refusal_phrases, ..Settings::default() });
        let carts = s.map("carts");
        s.issue("alice", "open_cart", carts, CART);
        s.ask("bob", "view_cart", json!({ "id": CART }), "Kein Zugriff");
        s.expect(expected);
    }
}

/// Alice logs in with a token that the server has had all along, and `finisher` comes with it.
fn workflow(finisher: &str) -> Scenario {
    let mut s = Scenario::new();
    let (tokens, workflows) = (s.map("tokens"), s.map("workflows"));
    s.held_at_attach(tokens, CART, "valid");
    let login = s.call("alice", "authenticate", json!({ "sessionToken": CART }));
    s.insert(workflows, CART, "authenticated");
    s.reply(login, "welcome");
    s.ask(finisher, "execute", json!({ "sessionToken": CART }), "done");
    s
}

#[test]
fn bob_finishes_the_workflow_that_alice_began_with_her_token() {
    workflow("bob").expect(&["SPY-HANDLE-001 high workflows"]);
    workflow("alice").expect(&[]);
}

/// Alice saves drafts 7 and 8, where no poll sees them.
fn alice_has_drafts() -> Scenario {
    let mut s = Scenario::new();
    for (number, body) in [(7, NOTE), (8, OTHER_NOTE)] {
        s.ask("alice", "save_draft", json!({ "body": body }), json!({ "draftId": number }));
    }
    s
}

/// Lineage has its own say on data that crosses, so these tests look only at this rule.
fn is_reported(s: Scenario) -> bool {
    s.end().analysis().findings.iter().any(|finding| finding.rule.id == "SPY-HANDLE-001")
}

fn bob_opens_draft(mut s: Scenario, lookup: fn(&mut Scenario, Call)) -> Scenario {
    let open = s.call("bob", "open_draft", json!({ "draftId": 7 }));
    lookup(&mut s, open);
    s.reply(open, json!({ "body": NOTE }));
    s
}

#[test]
fn the_number_of_alices_row_opens_it_for_bob() {
    bob_opens_draft(alice_has_drafts(), |_, _| {}).expect(&["SPY-HANDLE-001 critical save_draft"]);
}

#[test]
fn the_same_number_in_another_table_hides_nothing() {
    let mut s = alice_has_drafts();
    s.ask("bob", "place_order", json!({}), json!({ "orderId": 7, "items": 7 }));
    assert!(is_reported(bob_opens_draft(s, |_, _| {})));
}

#[test]
fn each_user_may_have_a_row_of_the_same_number() {
    let mut s = alice_has_drafts();
    s.ask("bob", "open_draft", json!({ "draftId": 7 }), json!({ "body": random_id(0) }));
    s.expect(&[]);
}

#[test]
fn a_row_that_was_listed_to_bob_is_quiet() {
    for list in [json!([{ "id": 7 }]), json!({ "draftIds": [7] }), json!("Drafts: #7, #9")] {
        let mut s = alice_has_drafts();
        s.ask("bob", "list_drafts", json!({}), list);
        assert!(!is_reported(bob_opens_draft(s, |_, _| {})));
    }
}

#[test]
fn a_tool_that_refuses_some_users_a_row_may_serve_others() {
    let mut s = alice_has_drafts();
    s.ask("carol", "open_draft", json!({ "draftId": 8 }), "Not found");
    assert!(!is_reported(bob_opens_draft(s, |_, _| {})));
}

#[test]
fn the_refusal_of_a_deleted_row_shows_no_check() {
    let mut s = alice_has_drafts();
    s.ask("alice", "discard_draft", json!({ "draftId": 8 }), "done");
    s.ask("carol", "open_draft", json!({ "draftId": 8 }), "Not found");
    assert!(is_reported(bob_opens_draft(s, |_, _| {})));
}

fn select(s: &mut Scenario, call: Call, condition: &str) {
    let connection = s.connection();
    s.sql(call, connection, "select 1", &[("one", "1")]);
    s.sql(
        call,
        connection,
        &format!("select body from drafts where {condition}"),
        &[("body", NOTE)],
    );
}

#[test]
fn a_lookup_by_the_number_alone_is_reported_and_one_with_a_scope_is_not() {
    let is_reported_with = |lookup| is_reported(bob_opens_draft(alice_has_drafts(), lookup));
    assert!(is_reported_with(|s, call| select(s, call, "id = 7 and status = 'open'")));
    assert!(!is_reported_with(|s, call| select(s, call, "id = 7 and team_id = 3")));
    assert!(!is_reported_with(|s, call| s.fetch(call, "/drafts/7", "service-token", NOTE)));
}
