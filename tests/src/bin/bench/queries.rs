//! A server that queries Postgres: the cost of tracing it, and the tracer's memory under a large result.

use crate::{
    cost,
    rig::{Rig, resident_megabytes, table},
};
use serde_json::json;
use skillspy_tests::{
    databases::{Database, Security},
    isolate_network,
    skillspy::Recorder,
};
use std::{thread, time::Duration};

/// The first results touch all of the ring, whose pages count as the tracer's from then on.
const RESULTS: usize = 3;

fn rig() -> (Rig, Database) {
    isolate_network();
    let mut rig = Rig::new();
    let postgres = Database::postgres(Security::Plain);
    rig.postgres = Some(postgres.port);
    (rig, postgres)
}

pub fn cost() {
    let (rig, _postgres) = rig();
    cost::with_default_flags(&rig, "queries");
}

pub fn large_result() {
    let (rig, _postgres) = rig();
    let server = rig.server(&[]);
    let mut client = server.client("alice");
    client.call("queries", json!({ "text": "warm" }));
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    let print = |moment: &str| {
        thread::sleep(Duration::from_secs(2));
        let [own, peak] =
            ["RssAnon:", "VmHWM:"].map(|label| resident_megabytes(recorder.process.0.id(), label));
        println!("| {moment} | {own:.0} MB | {peak:.0} MB |");
    };
    table(&["", "Tracer's own memory", "Its peak RSS"]);
    print("Before");
    for count in 1..=RESULTS {
        assert_eq!(client.call("large", json!({ "megabytes": 100 })), 100_000);
        print(&format!("After {count} × 100 MB"));
    }
    println!("\n{} events were lost", recorder.stop().json()["coverage"]["lost_events"]);
}
