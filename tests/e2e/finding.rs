//! From an ancestor or a container to the server, across namespaces, and on to its children.

use crate::refusals::refused;
use serde_json::{Value, json};
use skillspy_tests::{
    bundle, contained, fixture, line_of, node,
    server::Server,
    skillspy::{Recorder, blind_spots, command, dump, items, stdout_of},
};
use std::collections::BTreeSet;

/// `$1` is Node and `$2` the fixtures.
fn inside(script: &str) -> std::process::Command {
    let mut command = contained(script);
    command.args([node("24"), fixture("")]);
    command
}

#[test]
fn npx_and_tsx_lead_to_the_server_and_its_typescript() {
    let server = Server::run(
        inside(r#"cd "$2"; npx --offline tsx deployed/typed.ts; exit"#)
            .env("TSX_DISABLE_CACHE", "1"),
    );
    let recorder = Recorder::start(server.pid(), &[]);
    crate::maps::visit(&server);
    crate::maps::check_originals(&recorder.stop());
}

#[test]
fn several_servers_are_listed_or_all_traced() {
    let script = r#"read -r _ < <("$1" "$2/basic.mjs" --key planted 2>&1); "$1" "$2/deployed/shop.mjs"; exit"#;
    let server = Server::run(&mut inside(script));
    let words = ["2 Node processes", "basic.mjs --key [redacted]", "shop.mjs", "--subprocesses"];
    refused(&mut command(&["dump", "--pid", &server.pid().to_string()]), &words);
    let recorder = Recorder::start(server.pid(), &["--subprocesses"]);
    server.client("alice");
    let report = recorder.stop().json();
    assert_eq!((items(&report, "subprocesses").len(), items(&report, "requests").len()), (1, 1));
}

#[test]
fn a_container_is_found_through_its_cgroup() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        mount -t cgroup2 none "$3"; group="$3/docker-$4.scope"; mkdir "$group"
        trap 'kill $(<"$group/cgroup.procs"); until rmdir "$group" 2>/dev/null; do sleep 0.1; done' EXIT
        read -r _ < <("$1" "$2/deployed/shop.mjs" 2>&1)
        read -r _ < <(echo $BASHPID >"$group/cgroup.procs"; "$1" "$2/basic.mjs" 2>&1; exit)
        "$0" dump --format json --container "containerd://${4:0:12}"
        "$0" dump --container 0123456789ab 2>&1 || echo "status $?""#;
    let id = format!("{:032X}", fastrand::u128(..)).repeat(2).to_lowercase();
    let output = stdout_of(inside(script).arg(folder.path()).arg(id));
    let [found, refusal, "status 2"] = output.lines().collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    assert!(
        serde_json::from_str::<Value>(found).unwrap()["target"]["command"]
            .as_str()
            .unwrap()
            .ends_with("basic.mjs")
    );
    assert!(refusal.contains("docker ps"), "{refusal}");
}

/// Its root has only its own files, and the tracer only three capabilities.
#[test]
fn a_target_in_a_root_of_its_own_is_traced_from_outside_and_from_a_container_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    bundle("deployed/typed.ts", &folder.path().join("app/server.cjs"), &["--sourcemap"]);
    let script = r#"
        mkdir "$3/root"; mount -t tmpfs none "$3/root"; cd "$3/root"; mv "$3/app" .; mkdir proc old
        cp "$1" node; cp --parents $(ldd "$1" | grep -o '/lib[^ ]*') .; mount -t proc none proc
        pivot_root . old; cd /app; /node server.cjs; exit"#;
    let server = Server::run(inside(script).arg(folder.path()));
    let init =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", server.pid())).unwrap();
    let mut beside = std::process::Command::new("nsenter");
    beside.args([
        "--pid",
        "--target",
        init.trim(),
        "unshare",
        "--mount-proc",
        "setpriv",
        "--inh-caps=-all",
    ]);
    beside
        .args(["--bounding-set=-all,+sys_ptrace,+bpf,+perfmon"])
        .arg(skillspy_tests::skillspy::binary());
    let recorders = [
        Recorder::start(server.pid(), &[]),
        Recorder::start_with(beside, 1, &["--duration", "2s"]),
    ];
    crate::maps::visit(&server);
    let [outside, beside] = recorders;
    [beside.wait(), outside.stop()].iter().for_each(crate::maps::check_originals);
    let state = dump(server.pid(), &[]);
    let store = items(&state, "state").iter().find(|row| row["path"] == "visitsByToken").unwrap();
    assert_eq!(store["line"], line_of("deployed/typed.ts", "const visitsByToken"));
}

#[test]
fn cluster_workers_are_followed_or_said_to_be_missing() {
    let server = Server::run(
        inside(r#""$1" "$2/deployed/cluster.mjs"; exit"#).env("TRANSPORT", "stateless"),
    );
    let mut alone = Recorder::start(server.pid(), &[]);
    alone.await_message("add --subprocesses");
    assert!(blind_spots(&alone.stop().json()).contains("--subprocesses"));

    let recorder = Recorder::start(server.pid(), &["--subprocesses", "--budget", "100"]);
    for count in 1..=4 {
        let mut client = server.client(&format!("user-{count}"));
        client.call("hot", json!({ "count": count }));
        client.call("note", json!({}));
    }
    let recording = recorder.stop();
    let report = recording.json();
    let calls: Vec<&Value> =
        items(&report, "requests").iter().filter(|request| request["tool"] == "hot").collect();
    assert!(
        calls.iter().all(|call| call["user"] == format!("user-{}", call["random_calls"])),
        "{calls:?}"
    );
    let pids = |rows: &[&Value]| {
        rows.iter().map(|row| row["pid"].as_u64().unwrap()).collect::<BTreeSet<_>>()
    };
    let notes: Vec<&Value> = items(&report, "state")
        .iter()
        .filter(|row| row["path"] == "notes" && row["size_last"] == 2)
        .collect();
    assert_eq!(
        (calls.len(), pids(&calls).len(), pids(&notes), &report["random"][0]["calls"]),
        (4, 2, pids(&calls), &json!(14))
    );
    assert!(recording.report("text").contains("Processes"));
}
