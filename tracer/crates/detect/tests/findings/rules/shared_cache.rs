//! SA-SKL-MEM-003

use crate::scenario::*;

const STATEMENT: &str = "balance-90417-eur";

/// Alice's call fills the cache from upstream, and Bob's same call is served from it.
fn cached_fetch(request_headers: &[(&str, &str)], response_headers: &[(&str, &str)]) -> Scenario {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    let fill = s.call("alice", "statement", json!({ "month": "may" }));
    s.upstream(fill, "/statement", request_headers, response_headers, STATEMENT);
    s.insert(cache, "may", STATEMENT);
    s.reply(fill, STATEMENT);
    s.ask("bob", "statement", json!({ "month": "may" }), STATEMENT);
    s
}

#[test]
fn an_entry_with_its_fillers_own_data_is_critical() {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    let fill = s.call("alice", "profile", json!({ "note": NOTE }));
    s.insert(cache, "profile", NOTE);
    s.reply(fill, NOTE);
    let hit = s.call("bob", "profile", json!({ "note": OTHER_NOTE }));
    s.looks_up(hit, cache, "profile");
    s.reply(hit, NOTE);
    s.expect(&["SA-SKL-MEM-003 critical cache"]).says("holds that user's own data");
}

#[test]
fn an_entry_that_upstream_calls_private_is_critical() {
    for header in [("Cache-Control", "private"), ("Vary", "Authorization")] {
        cached_fetch(&[], &[header])
            .expect(&["SA-SKL-MEM-003 critical cache"])
            .says("upstream marked as private");
    }
}

#[test]
fn an_entry_of_a_private_tool_is_critical() {
    let mut s = cached_fetch(&[], &[]);
    s.policy.private_tools.push("statement".into());
    s.expect(&["SA-SKL-MEM-003 critical cache"]).says("the config calls private");
}

#[test]
fn an_entry_that_a_third_user_is_denied_is_critical() {
    let mut s = cached_fetch(&[], &[]);
    let denied = s.call("carol", "statement", json!({ "month": "may" }));
    s.refuse(denied, "forbidden");
    s.expect(&["SA-SKL-MEM-003 critical cache"]).says("depends on who asks");
}

#[test]
fn an_entry_that_was_fetched_with_a_users_credential_is_medium() {
    cached_fetch(&[("Authorization", &format!("Bearer {}", token_of("alice")))], &[])
        .expect(&["SA-SKL-MEM-003 medium cache"])
        .verdict("Data may be crossing");
}

#[test]
fn an_entry_that_may_be_public_is_low() {
    cached_fetch(&[], &[]).expect(&["SA-SKL-MEM-003 low cache"]);
}

#[test]
fn an_entry_from_before_the_trace_that_names_another_user_is_suspected() {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    s.held_at_attach(cache, "profile", "alice");
    s.ask("alice", "ping", json!({}), "pong");
    s.ask("bob", "profile", json!({}), "Profile of alice");
    s.expect(&["SA-SKL-MEM-003 medium cache"]).confidence("suspected");
}

#[test]
fn a_key_with_the_user_in_it_is_quiet() {
    let mut s = Scenario::new();
    let cache = s.map("cache");
    for (user, statement) in [("alice", STATEMENT), ("bob", "balance-11302-eur")] {
        let fill = s.call(user, "statement", json!({ "month": "may" }));
        s.fetch(fill, "/statement", &token_of(user), statement);
        s.insert(cache, &format!("{user}:may"), statement);
        s.reply(fill, statement);
        s.ask(user, "statement", json!({ "month": "may" }), statement);
    }
    s.expect(&[]);
}

#[test]
fn an_entry_that_another_user_later_fetches_alike_is_withdrawn() {
    let mut s = cached_fetch(&[], &[]);
    s.wait_ms(2000);
    let refill = s.call("carol", "statement", json!({ "month": "may" }));
    s.fetch(refill, "/statement", &token_of("carol"), STATEMENT);
    s.reply(refill, STATEMENT);
    s.expect(&[]);
}

/// Two shops' users read order 7 through Redis, under the key that `key` gives for a shop.
fn through_redis(key: fn(u64) -> String) -> Scenario {
    let mut s = Scenario::new();
    let (pool, redis) = (s.connection(), s.connection());
    s.wait_ms(500);
    let mut cached = std::collections::BTreeMap::<String, String>::new();
    for (user, shop, id) in [("alice", 1, 7), ("bob", 2, 8), ("bob", 2, 7), ("alice", 1, 7)] {
        let (call, key) =
            (s.call(user, "get_order", json!({ "id": id })), format!("{}:{id}", key(shop)));
        s.redis(call, redis, &["GET", &key], cached.get(&key).map(String::as_str));
        let order = cached.entry(key.clone()).or_insert_with(|| {
            let order = random_id(10 * shop + id);
            s.sql(
                call,
                pool,
                &format!("select label from orders where tenant = {shop} and id = {id}"),
                &[("label", &order)],
            );
            s.redis(call, redis, &["SET", &key, &order], None);
            order
        });
        s.reply(call, order.as_str());
    }
    s
}

#[test]
fn a_key_in_redis_without_the_tenant_is_the_place() {
    through_redis(|_| "order".into())
        .expect(&["SA-SKL-MEM-003 high redis order:*"])
        .counts(1, &["alice", "bob"]);
    through_redis(|shop| format!("order:{shop}")).expect(&[]).gaps(&[]);
}

#[test]
fn an_entry_is_high_where_answers_differ_between_users_and_not_for_one() {
    let mut s = cached_fetch(&[("Authorization", &format!("Bearer {}", token_of("alice")))], &[]);
    for _ in 0..2 {
        let call = s.call("carol", "export", json!({}));
        s.fetch(call, "/statement", &token_of("carol"), "balance-11302-eur");
        s.reply(call, "exported");
    }
    s.expect(&["SA-SKL-MEM-003 high cache"]).says("depends on who asks");
}

#[test]
fn an_answer_that_is_worked_out_anew_and_kept_as_scratch_is_only_info() {
    let mut s = Scenario::new();
    let visited = s.map("visited");
    for user in ["alice", "bob"] {
        let call = s.call(user, "describe", json!({ "part": 7 }));
        s.insert(visited, "", "Part 7 fits frame F-55433");
        s.reply(call, "Part 7 fits frame F-55433");
    }
    s.expect(&["SA-SKL-MEM-003 info visited"]);
}
