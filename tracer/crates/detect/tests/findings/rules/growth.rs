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
    traffic(500, 100, |n| n).expect(&["SA-SKL-MEM-004 low timings"]).confidence("suspected");
}

#[test]
fn ten_minutes_of_growth_that_would_fill_the_heap_in_a_day_are_high() {
    traffic(11_000, 1 << 20, |n| n)
        .expect(&["SA-SKL-MEM-004 high timings"])
        .says("would use up the memory within a day");
}

#[test]
fn growth_is_medium_after_ten_minutes_or_at_a_gigabyte_a_day() {
    traffic(11_000, 100, |n| n).expect(&["SA-SKL-MEM-004 medium timings"]);
    traffic(9000, 100, |n| n).expect(&["SA-SKL-MEM-004 low timings"]);
    // Two entries a second are about 170,000 a day.
    traffic(500, 7000, |n| n).expect(&["SA-SKL-MEM-004 medium timings"]);
    traffic(500, 5000, |n| n).expect(&["SA-SKL-MEM-004 low timings"]);
}

/// For eleven minutes, each collection gains this many entries of 1 kB with each call, and may have a cap.
fn growing(collections: &[(&str, u64, Option<u64>)]) -> Scenario {
    let mut s = Scenario::new();
    let places: Vec<_> = collections.iter().map(|(path, ..)| s.map(path)).collect();
    for n in 0..60 {
        s.ask(["alice", "bob"][n as usize % 2], "work", json!({}), "done");
        for (&place, &(_, gain, cap)) in places.iter().zip(collections) {
            s.measure_capped(place, n * gain, 1000, cap);
        }
        s.wait_ms(11_000);
    }
    s
}

#[test]
fn a_cache_that_is_filling_up_to_its_cap_is_quiet_and_so_are_its_parts() {
    let parts = [("cache.keys", 1, None), ("cache.entries[*].rows", 9, None)];
    growing(&[&[("cache.entries", 1, Some(500))], &parts[..]].concat()).expect(&[]);
}

#[test]
fn a_cap_does_not_cover_what_grows_faster_or_elsewhere() {
    growing(&[("app.recent", 1, Some(500)), ("app.all", 3, None), ("log", 1, None)])
        .expect(&["SA-SKL-MEM-004 medium app.all", "SA-SKL-MEM-004 medium log"]);
}

#[test]
fn a_cap_that_the_memory_would_not_reach_is_low() {
    growing(&[("cache", 1, Some(100_000_000))])
        .expect(&["SA-SKL-MEM-004 low cache"])
        .says("its cap of 100000000");
}

#[test]
fn collections_that_grow_together_under_one_variable_are_one_finding() {
    growing(&[("stats.times", 1, None), ("stats.names", 2, None), ("statsLog", 1, None)])
        .expect(&["SA-SKL-MEM-004 medium stats.names", "SA-SKL-MEM-004 medium statsLog"]);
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

fn complaints(cap: Option<u64>) -> Scenario {
    let mut s = Scenario::new();
    let audit = s.array("audit");
    for n in 0..60 {
        let user = ["alice", "bob"][n as usize % 2];
        let call = s.call(user, "complain", json!({ "text": random_id(n) }));
        s.push(audit, &random_id(n));
        s.reply(call, "noted");
        s.measure_capped(audit, n, 100, cap);
        s.wait_ms(500);
    }
    s
}

#[test]
fn a_growing_collection_of_several_users_data_is_high_unless_it_has_a_cap() {
    complaints(None).expect(&["SA-SKL-MEM-004 high audit"]).says("gathers several users' own data");
    complaints(Some(1000)).expect(&[]);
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
    s.expect(&["SA-SKL-MEM-002 low carts"]).says("Entries pile up");
}
