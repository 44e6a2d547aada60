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
