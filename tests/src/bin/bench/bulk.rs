//! What bulk data that is no protocol and no log costs the server.

use crate::rig::{cpu_seconds, median, table};
use serde_json::json;
use skillspy_tests::{server::Server, skillspy::Recorder};

const SCRIPT: &str = "wire/bulk.mjs";
const ROUNDS: usize = 3;

pub fn run() {
    let (folder, sink) = (tempfile::tempdir().unwrap(), Server::start("24", SCRIPT, &[]));
    let environment =
        [("FOLDER", folder.path().to_str().unwrap()), ("SINK", &sink.port.to_string())];
    let server = Server::start("24", SCRIPT, &environment);
    let mut client = server.client("alice");
    table(&["20,000 writes of 64 KiB", "Untraced", "Traced", "Lost events"]);
    for (name, tool) in [("To a file", "export"), ("To a socket", "upload")] {
        let mut cost = || {
            let before = cpu_seconds(server.pid());
            client.call(tool, json!({ "blocks": 20_000 }));
            cpu_seconds(server.pid()) - before
        };
        cost();
        let (mut plain, mut ratios, mut lost) = (Vec::new(), Vec::new(), 0);
        for _ in 0..ROUNDS {
            let (untraced, recorder) = (cost(), Recorder::start(server.pid(), &[]));
            ratios.push(cost() / untraced);
            plain.push(untraced);
            lost += recorder.stop().json()["coverage"]["lost_events"].as_u64().unwrap();
        }
        println!(
            "| {name} | {:.0} ms | **{:.2}×** | {lost} |",
            1e3 * median(plain),
            median(ratios)
        );
    }
}
