//! SA-SKL-MEM-002

use crate::scenario::*;

/// Alice opens five carts and views each. `id` is given the cart's number and the wall clock.
fn carts(id: fn(u64, u64) -> String) -> Scenario {
    let mut s = Scenario::new();
    let carts = s.map("carts");
    for n in 0..5 {
        let id = id(n, s.unix_ms());
        s.issue("alice", "open_cart", carts, &id);
        s.ask("alice", "view_cart", json!({ "id": id }), "empty");
        s.wait_ms(300);
    }
    s
}

#[test]
fn handles_that_count_up_are_critical() {
    carts(|n, _| format!("cart-{}", 100 + n))
        .expect(&["SA-SKL-MEM-002 critical carts"])
        .says("Handles are counters");
}

#[test]
fn handles_from_the_clock_are_critical() {
    carts(|_, unix_ms| format!("T{unix_ms}"))
        .expect(&["SA-SKL-MEM-002 critical carts"])
        .says("Handles are timestamps");
}

#[test]
fn random_handles_are_quiet() {
    carts(|n, _| random_id(n)).expect(&[]);
}

#[test]
fn a_cursor_that_counts_up_and_opens_no_state_is_quiet() {
    let mut s = Scenario::new();
    for page in 0..8 {
        let next = json!({ "cursor": (5 * page + 5).to_string() });
        s.ask("alice", "list", json!({ "cursor": (5 * page).to_string() }), next);
    }
    s.expect(&[]);
}

#[test]
fn bob_is_given_the_entry_behind_alices_handle() {
    let mut s = Scenario::new();
    let (carts, id) = (s.map("carts"), random_id(0));
    let open = s.call("alice", "open_cart", json!({ "address": NOTE }));
    s.insert(carts, &id, NOTE);
    s.reply(open, json!({ "id": id }));
    s.ask("bob", "view_cart", json!({ "id": id }), json!({ "address": NOTE }));
    s.expect(&["SA-SKL-MEM-002 critical carts", "SPY-HANDLE-001 high carts"])
        .says("the entry behind another's handle");
}

/// The whole reply of `start` is a number, which is also the argument of the next call.
fn bare_numbers(is_stored: bool, field: &str) -> Scenario {
    let mut s = Scenario::new();
    let sessions = s.map("sessions");
    for number in (1..8).map(|number| number.to_string()) {
        let start = s.call("alice", "start", json!({}));
        if is_stored {
            s.insert(sessions, &number, "new");
        }
        s.reply(start, number.as_str());
        s.ask("alice", "history", json!({ field: number }), "empty");
        s.wait_ms(300);
    }
    s
}

#[test]
fn a_reply_that_is_only_a_counter_is_a_handle() {
    bare_numbers(true, "sessionId").expect(&["SA-SKL-MEM-002 critical sessions"]);
    bare_numbers(true, "id").expect(&["SA-SKL-MEM-002 critical sessions"]);
}

#[test]
fn a_count_that_equals_an_id_and_opens_no_state_is_quiet() {
    bare_numbers(false, "id").expect(&[]);
}
