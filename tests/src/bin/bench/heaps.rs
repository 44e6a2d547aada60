//! `dump` on large heaps, nearly all of which is one Map of small records.

use crate::rig::{median, table, timed};
use serde_json::json;
use skillspy_tests::{
    server::Server,
    skillspy::{dump, items},
};

const ROUNDS: usize = 3;

pub fn run() {
    table(&["Heap", "Entries", "Filling it", "`dump`", "For each 100 MB"]);
    for megabytes in [200, 2000] {
        let options = [("NODE_OPTIONS", "--max-old-space-size=8192")];
        let server = Server::start("24", "bench/skill.cjs", &options);
        let (mut client, mut fills, mut dumps) = (server.client("alice"), Vec::new(), Vec::new());
        let filled = loop {
            let filled =
                timed(&mut fills, || client.call("fill", json!({ "megabytes": megabytes })));
            if filled["bytes"].as_f64() >= Some(0.97e6 * f64::from(megabytes)) {
                break filled;
            }
        };
        let bytes = filled["bytes"].as_f64().unwrap();
        for _ in 0..ROUNDS {
            let state = timed(&mut dumps, || dump(server.pid(), &[]));
            let orders = items(&state, "state").iter().find(|row| row["path"] == "orders").unwrap();
            assert_eq!(orders["size_last"], filled["entries"]);
            assert!(orders["bytes"].as_f64().unwrap() > 0.8 * bytes, "{orders}");
        }
        let (fill, dump) = (fills.iter().sum::<f64>(), median(dumps));
        println!(
            "| {:.0} MB | {} | {fill:.1} s | **{dump:.2} s** ({:.2}×) | {:.2} s |",
            bytes / 1e6,
            filled["entries"],
            dump / fill,
            dump * 1e8 / bytes
        );
    }
}
