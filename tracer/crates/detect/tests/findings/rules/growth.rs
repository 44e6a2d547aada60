//! Growth, which is filed under SA-SKL-MEM-002 for a store of handles and else under SA-SKL-MEM-004.

use crate::scenario::*;

/// Two users make 60 calls, `pause_ms` apart. `size` gives the collection's size after each.
fn traffic(pause_ms: u64, entry_bytes: u64, size: fn(u64) -> u64) -> Scenario {
    let mut s = Scenario::new();
    let timings = s.map("timings");
    for n in 0..60 {
        s.ask(["alice", "bob"][n as usize % 2], "work", json!({}), "done");
        s.measure(timings, size(n), entry_bytes);
        s.wait_ms(pause_ms);
    }
    s
}

#[test]
fn a_collection_that_only_grows_is_suspected() {
    traffic(500, 100, |n| n).expect(&["SA-SKL-MEM-004 medium timings"]).confidence("suspected");
}

#[test]
fn ten_minutes_of_growth_that_would_fill_the_heap_in_a_day_are_high() {
    traffic(11_000, 1 << 20, |n| n)
        .expect(&["SA-SKL-MEM-004 high timings"])
        .says("would use up the memory within a day");
}

#[test]
fn growth_that_is_long_but_slow_or_fast_but_short_stays_medium() {
    traffic(11_000, 100, |n| n).expect(&["SA-SKL-MEM-004 medium timings"]);
    traffic(500, 1 << 20, |n| n).expect(&["SA-SKL-MEM-004 medium timings"]);
}

#[test]
fn a_rise_of_under_twenty_seconds_or_twenty_entries_is_quiet() {
    traffic(250, 100, |n| n).expect(&[]);
    traffic(500, 100, |n| n / 4).expect(&[]);
}

#[test]
fn a_collection_that_levels_off_is_quiet() {
    traffic(1000, 100, |n| n.min(40)).expect(&[]);
}

#[test]
fn a_collection_that_is_swept_is_quiet() {
    traffic(1000, 100, |n| n % 45).expect(&[]);
}

#[test]
fn one_entry_for_each_user_is_quiet() {
    let mut s = Scenario::new();
    let profiles = s.map("profiles");
    for n in 0..60 {
        s.ask(format!("user{n}").as_str(), "work", json!({}), "done");
        s.measure(profiles, n, 100);
        s.wait_ms(500);
    }
    s.expect(&[]);
}

#[test]
fn a_growing_collection_of_several_users_data_is_high() {
    let mut s = Scenario::new();
    let audit = s.array("audit");
    for n in 0..60 {
        let user = ["alice", "bob"][n as usize % 2];
        let call = s.call(user, "complain", json!({ "text": random_id(n) }));
        s.push(audit, &random_id(n));
        s.reply(call, "noted");
        s.measure(audit, n, 100);
        s.wait_ms(500);
    }
    s.expect(&["SA-SKL-MEM-004 high audit"]).says("gathers several users' own data");
}

#[test]
fn handles_that_pile_up_are_filed_under_their_store() {
    let mut s = Scenario::new();
    let carts = s.map("carts");
    for n in 0..60 {
        s.issue("alice", "open_cart", carts, &random_id(n));
        s.ask("alice", "view_cart", json!({ "id": random_id(n) }), "empty");
        s.measure(carts, n, 100);
        s.wait_ms(500);
    }
    s.expect(&["SA-SKL-MEM-002 medium carts"]).says("Entries pile up");
}
