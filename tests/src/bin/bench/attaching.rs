//! How long `dump` takes, and `record` to start and to end.

use crate::rig::{median, timed};
use serde_json::json;
use skillspy_tests::{
    NODES,
    server::Server,
    skillspy::{Recorder, dump},
};

const ROUNDS: usize = 5;

pub fn run() {
    println!("| Node | The server's own start | `dump` | `record` is live | `record` exits |");
    println!("|---|---|---|---|---|");
    for node in NODES {
        let [mut starts, mut dumps, mut attaches, mut exits] = Default::default();
        for _ in 0..ROUNDS {
            let server = timed(&mut starts, || Server::start(node, "basic.mjs", &[]));
            server.client("alice").call("note", json!({}));
            timed(&mut dumps, || dump(server.pid(), &[]));
            let recorder = timed(&mut attaches, || Recorder::start(server.pid(), &[]));
            timed(&mut exits, || recorder.stop());
        }
        let [start, dump, attach, exit] = [starts, dumps, attaches, exits].map(median);
        let cell = |seconds: f64| format!("{seconds:.2} s ({:.1}×)", seconds / start);
        println!("| {node} | {start:.2} s | {} | {} | {} |", cell(dump), cell(attach), cell(exit));
    }
}
