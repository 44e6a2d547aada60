//! SPY-POOL-001

use crate::scenario::*;

const SELECT: &str = "select label from orders where id = 7";

fn of_tenant(user: &str, tenant: &str) -> User {
    User::from(user).with("X-Org-Id", tenant)
}

/// A whole call that runs these statements, and then reads an order of this tenant's.
fn get_order(
    s: &mut Scenario,
    user: impl Into<User>,
    connection: Connection,
    first: &[&str],
    tenant: u64,
) {
    let call = s.call(user, "get_order", json!({ "id": 7 }));
    first.iter().for_each(|statement| s.sql(call, connection, statement, &[]));
    s.sql(call, connection, SELECT, &[("label", &random_id(tenant))]);
    s.reply(call, random_id(tenant));
}

fn set_once(statement: &str, users: [User; 2]) -> Scenario {
    let mut s = Scenario::new();
    let connection = s.connection();
    get_order(&mut s, &users[0], connection, &[statement], 1);
    get_order(&mut s, &users[1], connection, &[], 1);
    s
}

#[test]
fn a_tenant_that_is_set_once_is_medium_between_strangers() {
    set_once("set app.tenant = 1", ["alice", "bob"].map(User::from))
        .expect(&["SPY-POOL-001 medium postgres app.tenant"]);
}

#[test]
fn it_is_high_between_tenants_and_quiet_within_one() {
    set_once("set app.tenant = 1", [of_tenant("alice", "north"), of_tenant("bob", "south")])
        .expect(&["SPY-POOL-001 high postgres app.tenant"]);
    set_once("set app.tenant = 1", [of_tenant("alice", "north"), of_tenant("amir", "north")])
        .expect(&[]);
}

#[test]
fn a_search_path_or_a_time_zone_with_one_value_is_quiet() {
    for statement in ["set search_path = app", "set timezone = 'UTC'"] {
        set_once(statement, ["alice", "bob"].map(User::from)).expect(&[]);
    }
}

#[test]
fn a_tenant_that_is_set_at_each_use_is_quiet() {
    let mut s = Scenario::new();
    let connection = s.connection();
    for (user, tenant) in [("alice", 1), ("bob", 2)].repeat(3) {
        get_order(&mut s, user, connection, &[&format!("set app.tenant = {tenant}")], tenant);
        // A statement that does not need the setting runs under the one that was left.
        let call = s.call("carol", "plans", json!({}));
        s.sql(call, connection, "select code from plans", &[("code", NOTE)]);
        s.reply(call, NOTE);
    }
    s.expect(&[]);
}

#[test]
fn a_pool_for_each_tenant_is_quiet() {
    let mut s = Scenario::new();
    let pools = [s.connection(), s.connection()];
    get_order(&mut s, "alice", pools[0], &["set search_path = north"], 0);
    get_order(&mut s, "bob", pools[1], &["set search_path = south"], 1);
    for (user, tenant) in [("amir", 0), ("bea", 1), ("alice", 0), ("bob", 1)].repeat(4) {
        get_order(&mut s, user, pools[tenant], &[], tenant as u64);
    }
    s.expect(&[]);
}

#[test]
fn on_a_warm_pool_the_answers_follow_the_connection() {
    let mut s = Scenario::new();
    let pool = [s.connection(), s.connection()];
    for (turn, user) in ["alice", "bob", "carol"].repeat(4).into_iter().enumerate() {
        get_order(&mut s, user, pool[turn % 2], &[], turn as u64 % 2);
    }
    s.expect(&["SPY-POOL-001 medium postgres connection"]);
}

#[test]
fn a_row_that_changes_with_time_does_not_follow_the_connection() {
    let mut s = Scenario::new();
    let pool = [s.connection(), s.connection()];
    for (turn, user) in ["alice", "bob", "carol"].repeat(10).into_iter().enumerate() {
        get_order(&mut s, user, pool[turn % 2], &[], turn as u64 / 5);
    }
    s.expect(&[]);
}

#[test]
fn a_statement_that_meets_a_fresh_setting_by_chance_does_not_depend_on_it() {
    let mut s = Scenario::new();
    let connection = s.connection();
    let users = [of_tenant("alice", "north"), of_tenant("bob", "south")];
    for turn in 0..20 {
        let (setter, other, tenant) = (&users[turn % 2], &users[1 - turn % 2], turn as u64 % 2);
        let set = format!("set app.tenant = {tenant}");
        get_order(&mut s, setter, connection, &[&set], tenant);
        // Once, the pool hands the connection to another request between the two statements.
        let first = (turn == 6).then(|| s.call(setter, "get_order", json!({ "id": 7 })));
        let second = s.call(other, "get_lines", json!({}));
        first.inspect(|&first| s.sql(first, connection, &set, &[]));
        let line = random_id(100 + turn as u64);
        s.sql(second, connection, "select label from lines limit 1", &[("label", &line)]);
        s.reply(second, line);
        first.inspect(|&first| s.reply(first, "none"));
    }
    s.expect(&[]);
}

/// Alice and Bob call at once. Each sets a connection to a tenant, and then each reads on a connection.
fn overlap(sets: [(usize, u64); 2], reads: [usize; 2]) -> Scenario {
    let mut s = Scenario::new();
    let pool = [s.connection(), s.connection()];
    let set = |tenant: u64| format!("set app.tenant = {tenant}");
    // This one runs under a setting from before the trace.
    get_order(&mut s, "alice", pool[0], &[], 1);
    for (user, tenant) in [("alice", 1), ("bob", 2)].repeat(4) {
        get_order(&mut s, user, pool[0], &[&set(tenant)], tenant);
    }
    let calls = ["alice", "bob"].map(|user| s.call(user, "get_order", json!({ "id": 7 })));
    for (call, (connection, tenant)) in calls.into_iter().zip(sets) {
        s.sql(call, pool[connection], &set(tenant), &[]);
    }
    for (turn, connection) in reads.into_iter().enumerate() {
        let label = random_id(10 + turn as u64);
        s.sql(calls[turn], pool[connection], SELECT, &[("label", &label)]);
        s.reply(calls[turn], label);
    }
    s
}

#[test]
fn a_setting_that_another_request_replaces_before_its_use_is_the_pools_fault() {
    overlap([(0, 1), (0, 2)], [0, 0]).expect(&["SPY-POOL-001 high postgres app.tenant"]);
}

#[test]
fn a_request_that_sets_the_wrong_tenant_on_its_own_connection_is_not() {
    overlap([(0, 2), (1, 2)], [0, 1]).expect(&["SPY-LEAK-001 high get_order"]);
    overlap([(0, 1), (1, 2)], [0, 1]).expect(&[]);
}
