//! A sample of the generated designs as real servers, each with its correct twin. The pure tests in
//! `detect/tests/findings/generated` run thousands.

use crate::faults::alarms;
use serde_json::{Value, json};
use skillspy_tests::{
    client::Client,
    databases::{Database, Security},
    isolate_network,
    server::Server,
    skillspy::{Recorder, items},
};
use std::{collections::BTreeMap, thread, time::Duration};

/// A name starts with the letter of its tenant.
const USERS: [&str; 4] = ["ada", "alan", "bea", "cyrus"];
const ROUNDS: usize = 72;
const ITEMS: usize = 24;

/// Where data is kept, where it comes from, how it leaves, and the rule that must report the fault.
const DESIGNS: [(&str, &str, &str, &str); 12] = [
    ("redis", "column", "json", "SA-SKL-MEM-003"),
    ("map", "input", "prose", "SA-SKL-MEM-003"),
    ("map", "setting", "text", "SA-SKL-MEM-003"),
    ("nested", "credential", "json", "SA-SKL-MEM-003"),
    ("nested", "column", "prose", "SA-SKL-MEM-003"),
    ("hashed", "path", "text", "SA-SKL-MEM-003"),
    ("redis", "credential", "prose", "SA-SKL-MEM-003"),
    ("redis", "input", "text", "SA-SKL-MEM-003"),
    ("setting", "setting", "json", "SPY-POOL-001"),
    ("race", "column", "text", "SA-SKL-SESS-001"),
    ("race", "path", "prose", "SA-SKL-SESS-001"),
    ("race", "credential", "json", "SPY-CRED-001"),
];

/// Returns the report, and how many labels reached two tenants.
fn trace((keeper, source, exit, _): (&str, &str, &str, &str), is_faulty: bool) -> (Value, usize) {
    isolate_network();
    let (postgres, redis) = (Database::postgres(Security::Plain), Database::redis(Security::Plain));
    let upstream = Server::start("24", "databases/generated-upstream.mjs", &[]);
    let design = json!({
        "keeper": keeper, "source": source, "exit": exit, "faulty": is_faulty,
        "postgres": postgres.port, "redis": redis.port, "upstream": upstream.port,
    });
    let server = Server::start("24", "databases/generated.mjs", &[("DESIGN", &design.to_string())]);
    let mut clients = USERS.map(|user| {
        let token = format!("Bearer opaque-{user}-7c1e94b05d3a");
        Client::connect(server.port, &[("Authorization", &token)]).initialized()
    });
    let recorder = Recorder::start(server.pid(), &[]);

    let mut tenants_by_label: BTreeMap<String, Vec<char>> = BTreeMap::new();
    for round in 0..ROUNDS {
        // Everyone fetches a few items of their own first. Later, two users overlap now and then.
        let item =
            if round < 3 * USERS.len() { ITEMS + round } else { (round * round / 3) % ITEMS };
        let count = if round > ITEMS && round % 5 == 0 { 2 } else { 1 };
        let mut turn: Vec<_> = clients.iter_mut().zip(USERS).collect();
        turn.rotate_left(round % USERS.len());
        thread::scope(|scope| {
            let calls = turn.into_iter().take(count).map(|(client, user)| {
                let text =
                    format!("note-{item}-{}", user.len() * 7919 + user.as_bytes()[0] as usize);
                let arguments =
                    json!({ "item": item, "text": (source == "input").then_some(text) });
                scope.spawn(move || (user, client.call("get", arguments).to_string()))
            });
            for call in calls.collect::<Vec<_>>() {
                let (user, label) = call.join().unwrap();
                tenants_by_label.entry(label).or_default().extend(user.chars().next());
            }
        });
        thread::sleep(Duration::from_millis(20));
    }
    let shared =
        tenants_by_label.values().filter(|tenants| tenants.iter().any(|one| *one != tenants[0]));
    (recorder.stop().json(), shared.count())
}

fn check(design: (&str, &str, &str, &str)) {
    let [(faulty, leaks), (correct, no_leaks)] = thread::scope(|scope| {
        [true, false]
            .map(|is_faulty| scope.spawn(move || trace(design, is_faulty)))
            .map(|run| run.join().unwrap())
    });
    assert!(
        leaks > 0 && no_leaks == 0,
        "{design:?}: the fixture leaks {leaks} and {no_leaks} times"
    );
    assert!(
        alarms(&faulty).any(|finding| finding["rule"] == design.3),
        "{design:?}: {}",
        faulty["findings"]
    );
    assert_eq!(alarms(&correct).count(), 0, "{design:?}: {}", correct["findings"]);
    assert_eq!(items(&correct, "users").len(), USERS.len());
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn each_generated_design_is_found_and_its_twin_is_quiet() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    DESIGNS.into_iter().for_each(check);
}
