//! Scopes, tenants and places: what the wire decides, whichever rule then reports it.

use crate::scenario::*;
use skillspy_detect::detector::Settings;

/// Alice and Amir are in shop 1, and Bob is in shop 2.
const USERS: [(&str, u64); 3] = [("alice", 1), ("amir", 1), ("bob", 2)];

fn order(shop: u64, id: u64) -> String {
    random_id(100 * shop + id)
}

/// A whole call that reads an order of the user's own shop from Postgres.
fn get_order(s: &mut Scenario, pool: Connection, (user, shop): (&str, u64), id: u64) {
    let call = s.call(user, "get_order", json!({ "id": id }));
    let statement = format!("select label from orders where shop = {shop} and id = {id}");
    s.sql(call, pool, &statement, &[("label", &order(shop, id))]);
    s.reply(call, order(shop, id));
}

/// Each user has read enough orders for their shop to be learnt.
fn shops() -> (Scenario, Connection) {
    let mut s = Scenario::new();
    let pool = s.connection();
    for (id, user) in (10..).zip(USERS.repeat(3)) {
        get_order(&mut s, pool, user, id);
    }
    (s, pool)
}

#[test]
fn a_steady_parameter_makes_tenants_and_is_not_shown() {
    shops()
        .0
        .expect(&[])
        .tenants(&["alice t-1 learnt", "amir t-1 learnt", "bob t-2 learnt"])
        .gaps(&[]);
}

#[test]
fn a_teammate_may_get_a_row_and_a_stranger_may_not() {
    for (reader, expected) in [("amir", &[][..]), ("bob", &["SPY-LEAK-001 high recent"])] {
        let (mut s, _) = shops();
        s.ask(reader, "recent", json!({}), order(1, 10));
        s.expect(expected);
    }
}

#[test]
fn every_wrong_reply_is_counted_with_its_users() {
    let (mut s, _) = shops();
    for turn in 0..400 {
        s.ask("bob", "recent", json!({}), order(1, 10 + turn % 2));
    }
    s.expect(&["SPY-LEAK-001 high recent"]).counts(400, &["alice", "amir", "bob"]);
}

#[test]
fn a_leak_from_before_the_scopes_were_learnt_is_found() {
    let mut s = Scenario::new();
    let pool = s.connection();
    get_order(&mut s, pool, USERS[0], 5);
    s.ask("bob", "recent", json!({}), order(1, 5));
    s.wait_ms(5000);
    for (id, user) in (10..).zip(USERS.repeat(3)) {
        get_order(&mut s, pool, user, id);
    }
    s.expect(&["SPY-LEAK-001 high recent"]);
}

#[test]
fn an_exposure_is_withdrawn_once_the_readers_own_scope_returns_the_value() {
    let (mut s, pool) = shops();
    s.ask("bob", "recent", json!({}), order(1, 10));
    s.wait_ms(5000);
    let call = s.call("bob", "get_order", json!({ "id": 77 }));
    s.sql(
        call,
        pool,
        "select label from orders where shop = 2 and id = 77",
        &[("label", &order(1, 10))],
    );
    s.reply(call, "ok");
    s.expect(&[]);
}

#[test]
fn a_reader_who_only_hits_the_cache_is_a_gap_until_their_tenant_is_learnt() {
    for (shop, findings, gaps) in [
        (None, &[][..], &["unknown-scope"][..]),
        (Some(1), &[], &[]),
        (Some(2), &["SPY-LEAK-001 high recent"], &[]),
    ] {
        let (mut s, pool) = shops();
        s.ask("nora", "recent", json!({}), order(1, 10));
        s.wait_ms(3000);
        for (id, shop) in (50..53).zip(shop.into_iter().cycle()) {
            get_order(&mut s, pool, ("nora", shop), id);
        }
        s.expect(findings).gaps(gaps);
    }
}

#[test]
fn what_a_call_with_no_scope_returns_is_public() {
    let (mut s, pool) = shops();
    let call = s.call("alice", "plans", json!({}));
    s.sql(call, pool, "select code from plans", &[("code", NOTE)]);
    s.reply(call, NOTE);
    s.ask("bob", "plans", json!({}), NOTE);
    s.expect(&[]).gaps(&[]);
}

#[test]
fn one_value_in_common_with_a_reply_from_a_warm_cache_is_chance() {
    let (mut s, pool) = shops();
    let call = s.call("alice", "get_order", json!({ "id": 40 }));
    let row = [("number", NOTE), ("buyer", OTHER_NOTE), ("product", "sku-70012345")];
    s.sql(call, pool, "select * from orders where shop = 1 and id = 40", &row);
    s.reply(call, json!(row));
    s.ask(
        "bob",
        "get_order",
        json!({ "id": 41 }),
        json!([random_id(1), random_id(2), "sku-70012345"]),
    );
    s.expect(&[]);
}

#[test]
fn a_parameter_that_each_user_habitually_asks_for_is_no_scope() {
    let mut s = Scenario::new();
    for (user, town, latitude) in
        [("alice", "Paris", "48.85661"), ("bob", "Oslo", "59.91387")].repeat(4)
    {
        let call = s.call(user, "weather", json!({ "town": town }));
        s.upstream(call, &format!("/find?q={town}"), &[], &[], json!({ "lat": latitude }));
        s.upstream(
            call,
            &format!("/forecast?lat={latitude}"),
            &[],
            &[],
            format!("station-{latitude}"),
        );
        s.reply(call, format!("station-{latitude}"));
    }
    s.ask("bob", "weather", json!({ "town": "Paris" }), "station-48.85661");
    s.expect(&[]).gaps(&[]);
}

/// The first user posts a note, which an array keeps and the second gets.
fn board(mut s: Scenario, [poster, reader]: [User; 2]) -> Scenario {
    let posts = s.array("posts");
    let post = s.call(poster, "post", json!({ "text": NOTE }));
    s.push(posts, NOTE);
    s.reply(post, "posted");
    s.ask(reader, "read", json!({}), NOTE);
    s
}

#[test]
fn a_usual_claim_or_header_names_the_tenant() {
    let jwt = |user: &str, tenant: &str| User::jwt(json!({ "sub": user, "org_id": tenant }));
    board(Scenario::new(), [jwt("alice", "north"), jwt("amir", "north")])
        .expect(&[])
        .tenants(&["alice north jwt:org_id", "amir north jwt:org_id"]);
    let header = |user: &str, tenant: &str| User::from(user).with("X-Org-Id", tenant);
    board(Scenario::new(), [header("alice", "north"), header("bob", "south")])
        .expect(&["SA-SKL-MEM-004 critical posts"]);
}

#[test]
fn tenant_from_names_the_tenant_and_never_shows_a_secret() {
    let with = |source: &str| {
        Scenario::with_settings(Settings {
            tenant_from: vec![source.parse().unwrap()],
            ..Settings::default()
        })
    };
    let users = |header| ["alice", "amir"].map(|user| User::from(user).with(header, "north"));
    board(with("header:x-club"), users("X-Club"))
        .expect(&[])
        .tenants(&["alice north header:x-club", "amir north header:x-club"]);
    let outcome = board(with("header:x-club-key"), users("X-Club-Key")).expect(&[]);
    assert!(
        outcome.analysis().users.iter().all(|row| row
            .tenant
            .as_ref()
            .unwrap()
            .name
            .starts_with("tenant-"))
    );
}

#[test]
fn teammates_still_race() {
    let mut s = Scenario::new();
    let draft = s.variable("draft");
    let calls = [("alice", NOTE), ("amir", OTHER_NOTE)].map(|(user, text)| {
        let call =
            s.call(User::from(user).with("X-Org-Id", "north"), "sign", json!({ "text": text }));
        s.set(draft, text);
        call
    });
    calls.into_iter().for_each(|call| s.reply(call, OTHER_NOTE));
    s.expect(&["SA-SKL-SESS-001 critical draft"]);
}

#[test]
fn a_shared_tool_is_silenced() {
    let mut s = board(Scenario::new(), ["alice", "bob"].map(User::from));
    s.policy.shared_tools.push("read".into());
    s.expect(&[]).verdict("No leak seen between 2 users (1 silenced)");
}

#[test]
fn a_search_of_the_heap_finds_a_place_that_no_poll_reaches() {
    let (mut s, _) = shops();
    let cache = s.map("shelves");
    s.hide(cache);
    s.insert(cache, "10", &order(1, 10));
    s.ask("bob", "get_order", json!({ "id": 10 }), order(1, 10));
    s.wait_ms(2000);
    s.expect(&["SA-SKL-MEM-003 high shelves"]);
}

#[test]
fn a_loggers_buffer_is_never_blamed() {
    let mut s = Scenario::new();
    let buffer = s.array("stream._bufs");
    s.in_library(buffer);
    let save = s.call("alice", "save", json!({ "text": NOTE }));
    s.push(buffer, &format!("saved {NOTE}"));
    s.reply(save, "saved");
    s.ask("bob", "show", json!({}), NOTE);
    s.expect(&["SPY-LEAK-001 critical show"]);
}

#[test]
fn a_name_that_the_readers_argument_and_a_literal_make_up_is_explained() {
    for (shelf, expected) in [(4, &[][..]), (5, &["SA-SKL-MEM-004 critical watched"])] {
        let mut s = Scenario::new();
        s.literals(&["watching", "depot://shelves/"]);
        let watched = s.array("watched");
        let watch = s.call("alice", "watch", json!({ "address": "depot://shelves/4" }));
        s.push(watched, "depot://shelves/4");
        s.reply(watch, "watching");
        s.ask("bob", "locate", json!({ "shelf": shelf }), "depot://shelves/4");
        s.expect(expected);
    }
}

#[test]
fn the_top_of_a_shared_stack_is_a_race() {
    let mut s = Scenario::new();
    let scopes = s.array("scopes");
    let calls = ["ann@example.test", "ben@example.test"].map(|user| {
        let call = s.call(user, "greet", json!({}));
        s.push(scopes, user);
        call
    });
    s.reply(calls[0], "Hello ben@example.test");
    s.reply(calls[1], "Hello");
    s.pop(scopes);
    s.pop(scopes);
    s.expect(&["SA-SKL-SESS-001 critical scopes"]);
}

#[test]
fn a_service_key_is_no_scope_where_other_tools_forward_their_users_tokens() {
    let mut s = Scenario::new();
    for (id, user) in (1..).zip(["alice", "bob"].repeat(3)) {
        let call = s.call(user, "statement", json!({}));
        s.fetch(call, "/statement", &token_of(user), random_id(id));
        s.reply(call, random_id(id));
    }
    let call = s.call("alice", "rates", json!({}));
    s.fetch(call, "/rates", "service-key-81d0c4e7", NOTE);
    s.reply(call, NOTE);
    s.ask("bob", "rates", json!({}), NOTE);
    s.expect(&[]);
}

#[test]
fn an_old_cache_entry_that_shares_one_value_with_a_strangers_row_is_no_exposure() {
    let (mut s, pool) = shops();
    let (address, redis) = ("billing@acme.example", s.connection());
    let call = s.call("alice", "get_customer", json!({}));
    let row = [("id", &*random_id(1)), ("iban", &random_id(2)), ("email", address)];
    s.sql(call, pool, "select * from customers where shop = 1", &row);
    s.reply(call, "found");
    let entry = json!({ "id": random_id(3), "order": random_id(4), "email": address });
    let call = s.call("bob", "get_invoice", json!({ "id": 7 }));
    s.redis(call, redis, &["GET", "invoice:7"], Some(&entry.to_string()));
    s.reply(call, entry);
    s.expect(&[]);
}

/// While Bob's request is open, Alice's lists the orders of his shop.
fn list_under_bobs_shop(s: &mut Scenario, pool: Connection) {
    let alices = s.call("alice", "list", json!({}));
    let bobs = s.call("bob", "plans", json!({}));
    s.reply(bobs, "none");
    s.sql(alices, pool, "select label from orders where shop = 2", &[("label", &order(2, 1))]);
    s.reply(alices, order(2, 1));
}

#[test]
fn a_race_that_keeps_fetching_the_same_rows_is_counted_each_time() {
    let (mut s, pool) = shops();
    for (id, user) in (30..).zip(USERS.repeat(10)) {
        get_order(&mut s, pool, user, id);
    }
    for _ in 0..3 {
        list_under_bobs_shop(&mut s, pool);
        s.wait_ms(500);
    }
    s.expect(&["SPY-LEAK-001 high list"]).counts(3, &["alice", "bob"]);
}

#[test]
fn a_user_who_gets_a_second_shops_rows_while_alone_may_belong_to_both() {
    let (mut s, pool) = shops();
    for (id, user) in (30..).zip(USERS.repeat(10)) {
        get_order(&mut s, pool, user, id);
    }
    list_under_bobs_shop(&mut s, pool);
    let alone = s.call("alice", "list", json!({}));
    s.sql(alone, pool, "select label from orders where shop = 2", &[("label", &order(2, 1))]);
    s.reply(alone, order(2, 1));
    s.expect(&["SPY-LEAK-001 low list"]);
}

/// Bob gets an order of shop 1 from Redis, under a key that names no shop.
fn get_cached_order(s: &mut Scenario, redis: Connection, id: u64) {
    let call = s.call("bob", "get_order", json!({ "id": id }));
    s.redis(call, redis, &["GET", &format!("order:{id}")], Some(&order(1, id)));
    s.reply(call, order(1, id));
}

#[test]
fn an_entry_from_before_the_trace_is_a_leak_once_its_owner_fetches_it_again() {
    for (fetcher, expected) in [(0, &["SA-SKL-MEM-003 high redis order:*"][..]), (2, &[])] {
        let (mut s, pool) = shops();
        let redis = s.connection();
        get_cached_order(&mut s, redis, 5001);
        s.wait_ms(20_000);
        let (user, shop) = USERS[fetcher];
        let call = s.call(user, "get_order", json!({ "id": 5001 }));
        let statement = format!("select label from orders where shop = {shop} and id = 5001");
        s.sql(call, pool, &statement, &[("label", &order(1, 5001))]);
        s.reply(call, order(1, 5001));
        s.expect(expected).gaps(&[]);
    }
}

#[test]
fn a_later_call_that_asks_something_else_only_adds_to_a_finding() {
    for has_other_leak in [false, true] {
        let (mut s, pool) = shops();
        let redis = s.connection();
        get_cached_order(&mut s, redis, 5001);
        s.wait_ms(3000);
        let call = s.call("alice", "latest", json!({}));
        s.sql(call, pool, "select label from orders where shop = 1", &[("label", &order(1, 5001))]);
        s.reply(call, order(1, 5001));
        if has_other_leak {
            get_cached_order(&mut s, redis, 10);
            let outcome = s.expect(&["SA-SKL-MEM-003 high redis order:*"]);
            assert_eq!(outcome.analysis().wrong_replies.rows.len(), 2);
        } else {
            s.expect(&[]);
        }
    }
}

#[test]
fn two_shops_may_ask_for_the_same_number_at_once() {
    const NUMBER: &str = "INV-104217";
    let (mut s, pool) = shops();
    let select = |shop| format!("select label from orders where shop = {shop} and no = '{NUMBER}'");
    let alices = s.call("alice", "refund", json!({ "number": NUMBER }));
    let list = s.call("bob", "list", json!({}));
    s.sql(list, pool, "select no from orders where shop = 2", &[("no", NUMBER)]);
    s.reply(list, NUMBER);
    let bobs = s.call("bob", "refund", json!({ "number": NUMBER }));
    for (call, shop) in [(alices, 1), (bobs, 2)] {
        s.sql(call, pool, &select(shop), &[("label", &order(shop, 90))]);
    }
    [alices, bobs].into_iter().for_each(|call| s.refuse(call, "Forbidden"));
    s.expect(&[]);
}

#[test]
fn a_row_that_is_inserted_under_the_wrong_shop_is_a_finding_and_no_wrong_reply() {
    let (mut s, pool) = shops();
    let calls = ["alice", "bob"].map(|user| s.call(user, "add_order", json!({})));
    s.reply(calls[1], "none");
    let insert = "insert into orders (shop) values (2) returning label";
    s.sql(calls[0], pool, insert, &[("label", &order(2, 91))]);
    s.reply(calls[0], order(2, 91));
    let outcome = s.expect(&["SPY-LEAK-001 high add_order"]);
    assert!(outcome.analysis().wrong_replies.rows.is_empty());
}
