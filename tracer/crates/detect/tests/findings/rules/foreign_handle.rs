//! SPY-HANDLE-001

use crate::scenario::*;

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
