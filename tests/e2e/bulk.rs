//! Bytes that are neither a protocol nor a log are left out in the kernel, and nothing else is.

use serde_json::json;
use skillspy_tests::{
    isolation,
    server::Server,
    skillspy::{Recorder, items},
};

const SCRIPT: &str = "wire/bulk.mjs";
/// Of 64 KiB each, which is forty times the ring.
const BLOCKS: u64 = 10_000;

#[test]
fn bulk_writes_lose_no_event_and_what_follows_on_their_descriptor_or_socket_is_read() {
    let _isolation = isolation::timing_sensitive();
    let (folder, sink) = (tempfile::tempdir().unwrap(), Server::start("24", SCRIPT, &[]));
    let environment =
        [("FOLDER", folder.path().to_str().unwrap()), ("SINK", &sink.port.to_string())];
    let server = Server::start("24", SCRIPT, &environment);
    let (mut client, recorder) = (server.client("alice"), Recorder::start(server.pid(), &[]));
    let descriptor = client.call("export", json!({ "blocks": BLOCKS }));
    for _ in 0..3 {
        let cart = client.call("open_cart", json!({}));
        assert_eq!(client.call("use_cart", cart), descriptor);
    }
    client.call("uploadThenAsk", json!({ "blocks": BLOCKS }));
    let report = recorder.stop().json();
    assert_eq!(report["coverage"]["lost_events"], 0);
    assert!(
        items(&report, "findings").iter().any(|finding| finding["rule"] == "SPY-HANDLE-002"),
        "{}",
        report["findings"]
    );
    assert!(report["calls"].to_string().contains("sink.example"), "{}", report["calls"]);
}
