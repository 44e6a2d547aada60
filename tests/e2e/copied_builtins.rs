//! Where V8 would copy its builtins for a new Worker, they get no breakpoint.

use crate::gaps::codes;
use serde_json::json;
use skillspy_tests::{
    fixture, line_of, node,
    server::Server,
    skillspy::{Recorder, command, items, stdout_of},
};
use std::{fs, os::unix::fs::PermissionsExt, process::Command};

const WORKERS: &str = "promises/workers.mjs";

/// The overlay starts three folders up, where the musl build has its libraries. Its layers are on two
/// filesystems. With little memory, only the Worker gets a copy of the builtins.
fn on_an_overlay(name: &str, memory_kb: u64, folder: &std::path::Path) -> Server {
    let script = r#"cd "$1"; mount -t tmpfs none .; cd "$1"; mkdir upper work all
        mount -t overlay -o "lowerdir=${0%/*/*/*},upperdir=upper,workdir=work" none all
        sed "s/^MemTotal:.*/MemTotal: $2 kB/" /proc/meminfo >meminfo; mount --bind meminfo /proc/meminfo
        exec "all${0#"${0%/*/*/*}"}" "$3""#;
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "sh", "-ec", script]).arg(node(name).canonicalize().unwrap());
    Server::run(unshare.arg(folder).arg(memory_kb.to_string()).arg(fixture(WORKERS)))
}

fn a_worker_survives_on_overlayfs_and_math_random_is_still_seen(name: &str) {
    for memory_kb in [2_000_000, 64_000_000] {
        let folder = tempfile::tempdir().unwrap();
        let server = on_an_overlay(name, memory_kb, folder.path());
        let (recorder, mut client) = (Recorder::start(server.pid(), &[]), server.client("alice"));
        assert_eq!(client.call("work", json!({})), 0);
        assert_eq!(client.call("draw", json!({ "count": 25 })), 25);
        let report = recorder.stop().json();
        let draws = items(&report, "random").iter().find(|site| site["function"] == "draw");
        assert_eq!(
            draws.map(|site| json!([site["calls"], site["line"]])),
            Some(json!([25, line_of(WORKERS, "return Math.random()")])),
            "{memory_kb}: {}",
            report["coverage"]
        );
        assert!(
            codes(&report).contains(&"missing-owner-probes")
                && items(&report, "requests").len() == 3
        );
        let pid = server.pid().to_string();
        assert!(
            stdout_of(&mut command(&["doctor", "--listen", "0", "--pid", &pid]))
                .contains("overlayfs")
        );
    }
}
on_each_node!(a_worker_survives_on_overlayfs_and_math_random_is_still_seen, long);

#[test]
fn a_worker_survives_once_the_target_may_no_longer_read_its_binary() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
    stdout_of(Command::new("cp").arg(node("24")).arg(folder.path().join("node")));
    let server = Server::run(&mut Server::command(&folder.path().join("node"), WORKERS));
    let (mut recorder, mut client) = (Recorder::start(server.pid(), &[]), server.client("alice"));
    client.call("drop_root", json!({}));
    recorder.await_message("cannot open its own binary");
    assert_eq!(client.call("work", json!({})), 0);
}
