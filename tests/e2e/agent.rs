//! `skillspy agent`, always in a PID namespace of its own.

use crate::{
    refusals::refused,
    telemetry::{NOTES, leak},
};
use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    collector::Collector,
    fixture,
    host::{Agent, Host, child_of, get, signal, sum},
    isolate_network,
    load::Load,
    node, root,
    server::Server,
    skillspy::{Recording, binary, items},
    wait_for,
};
use std::{fs, process::Command};

fn report(path: &std::path::Path) -> Value {
    Recording::of(fs::read(path).unwrap()).json()
}

#[test]
fn prometheus_scrapes_it_and_the_shipped_alert_fires() {
    isolate_network();
    let (host, collector, folder) =
        (Host::start(), Collector::start(&[], &[]), tempfile::tempdir().unwrap());
    let (faulty, _sound) = (host.server(NOTES, &[]), host.server("basic.mjs", &[]));
    let mut agent = Agent::run(
        host.command(binary())
            .args(["agent", "--command", "notes|basic"])
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url()),
    );
    let config = json!({
        "global": { "scrape_interval": "500ms", "evaluation_interval": "500ms" },
        "rule_files": [root().join("packaging/alerts.yml")],
        "scrape_configs": [{ "job_name": "skillspy", "static_configs": [{ "targets": [format!("127.0.0.1:{}", agent.port)] }] }],
    });
    fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ];
    let _prometheus = Server::run_on(
        9090,
        Command::new(root().join("target/prometheus/prometheus")).args(flags).current_dir(&folder),
    );
    let ask = |path: &str| {
        serde_json::from_str::<Value>(&get(9090, path)).unwrap_or_default()["data"].take()
    };
    let firing = || {
        ask("/api/v1/alerts")["alerts"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|alert| alert["state"] == "firing")
            .map(|alert| alert["labels"].clone())
            .collect::<Vec<_>>()
    };
    wait_for("a scrape of both", || {
        (ask("/api/v1/query?query=sum(skillspy_processes)")["result"][0]["value"][1] == "2")
            .then_some(())
    });
    assert!(firing().is_empty());

    let secrets = leak(&faulty);
    let alerts = wait_for("the alert", || Some(firing()).filter(|alerts| !alerts.is_empty()));
    assert_eq!(
        json!([alerts.len(), alerts[0]["alertname"], alerts[0]["skill"], alerts[0]["rule"]]),
        json!([1, "SkillspyGraveFinding", "notes", "SA-SKL-MEM-004"])
    );
    assert!(
        items(&ask("/api/v1/rules")["groups"][0], "rules")
            .iter()
            .all(|rule| rule["health"] == "ok")
    );

    agent.await_lines("-finding.spy", 1);
    let saved = report(&agent.saved()[0]);
    assert_eq!(
        json!([
            saved["findings"][0]["state"],
            saved["findings"][0]["excerpt"],
            saved["verdict"]["level"]
        ]),
        json!(["board", "const board = [];", "crossing"])
    );
    agent.stop();
    assert!(
        collector.taken("traces").len() == 14
            && collector.taken("logs")[0]["service.name"] == "notes"
    );
    assert!(
        secrets.iter().all(|secret| !agent.log().contains(secret))
            && agent.log().contains("critical SA-SKL-MEM-004 at board")
    );
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn twenty_skills_come_and_go_and_nothing_is_left() {
    let host = Host::start();
    let bystander = host.server("basic.mjs", &[]);
    let mut agent = host.agent(&["--command", r"notes\.mjs"]);
    agent.await_lines("no Node process matches the selector", 1);
    let threads = || fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().count();
    let is_lasting = |(_, target): &(_, std::path::PathBuf)| !target.starts_with("/proc");
    let held = || (agent.descriptors().into_iter().filter(is_lasting).count(), threads());
    let (idle, mut live) = (
        wait_for("it to settle", || {
            let before = held();
            std::thread::sleep(std::time::Duration::from_secs(1));
            (held() == before).then_some(before)
        }),
        Vec::new(),
    );
    for wave in 1..=4 {
        let earlier =
            std::mem::replace(&mut live, Vec::from_iter((0..5).map(|_| host.server(NOTES, &[]))));
        earlier.iter().for_each(|server: &Server| signal(child_of(server.pid()), Signal::KILL));
        agent.await_lines("tracing process", 5 * wave);
        live.iter().for_each(|server| {
            assert_eq!(server.client("alice").call("echo", json!({ "text": "a" })), "a")
        });
    }
    bystander.client("alice").call("note", json!({}));
    live.iter().for_each(|server| signal(child_of(server.pid()), Signal::TERM));
    agent.await_lines("it has exited", 20);
    wait_for("every descriptor and thread to go", || (held() == idle).then_some(()));
    let maps = fs::read_to_string(format!("/proc/{}/maps", agent.pid())).unwrap();
    assert!(!maps.contains("bpf") && !maps.contains("perf_event"), "{maps}");
    let metrics = agent.metrics();
    assert_eq!(
        [
            sum(&metrics, "skillspy_requests_total", &[]),
            sum(&metrics, "skillspy_processes", &[]),
            sum(&metrics, "skillspy_recordings_saved_total", &[])
        ],
        [40.0, 0.0, 20.0]
    );
    for saved in agent.saved().iter().map(|path| report(path)) {
        assert_eq!(
            json!([items(&saved, "requests").len(), saved["memory"]["has_exited"]]),
            json!([2, true])
        );
    }

    let last = host.server(NOTES, &[]);
    agent.await_lines("tracing process", 21);
    assert!(
        !Server::breakpoints_in(child_of(last.pid())).is_empty()
            && Server::breakpoints_in(child_of(bystander.pid())).is_empty()
    );
    agent.stop();
    assert!(Server::breakpoints_in(child_of(last.pid())).is_empty());
}

#[test]
fn the_flight_recorder_keeps_the_last_seconds_within_its_cap() {
    let host = Host::start();
    let server = host.server(NOTES, &[]);
    let agent =
        host.agent(&["--command", "notes", "--keep", "4s", "--disk-cap", "1MB", "--budget", "100"]);
    agent.await_lines("tracing process", 1);
    let on_disk = || {
        let unnamed = agent
            .descriptors()
            .into_iter()
            .filter(|(_, target)| target.to_string_lossy().contains("/saved/"))
            .map(|(link, _)| link);
        unnamed
            .chain(agent.saved())
            .filter_map(|path| Some(path.metadata().ok()?.len()))
            .sum::<u64>()
    };
    let load = Load::saturating(&server, "echo");
    wait_for("enough to fill the cap twice", || {
        assert!(on_disk() <= 1_000_000);
        (load.served() > 6000).then_some(())
    });
    load.stop();
    let mut client = server.client("carol");
    for _ in 0..30 {
        client.call("echo", json!({ "text": "" }));
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    leak(&server);
    agent.await_lines("-finding.spy", 1);
    let saved = report(&agent.saved()[0]);
    let users: Vec<&Value> = items(&saved, "users").iter().map(|user| &user["user"]).collect();
    // It also has the two seconds for which the finding had to stand.
    assert!(
        users.len() <= 3
            && saved["duration_ns"].as_u64() < Some(8_000_000_000)
            && saved["coverage"]["overhead_share"].as_f64() < Some(0.1),
        "{users:?} {}",
        saved["coverage"]
    );
    let board = items(&saved, "state").iter().find(|row| row["path"] == "board").unwrap();
    assert_eq!(
        json!([
            saved["findings"][0]["state"],
            board["size_first"],
            board["size_last"],
            saved["coverage"]["attributed_share"]
        ]),
        json!(["board", 0, 12, 1.0])
    );
    assert!(on_disk() <= 1_000_000 && !agent.log().contains("warning"));
}

#[test]
fn cgroups_and_units_select_and_what_cannot_be_traced_is_said() {
    let (host, folder) = (Host::start(), tempfile::tempdir().unwrap());
    let unit = format!("skill-{:x}", fastrand::u64(..));
    let script = r#"mount -t cgroup2 none "$0"; group="$0/$1.service"; mkdir "$group"
        trap 'kill $(<"$group/cgroup.procs"); until rmdir "$group" 2>/dev/null; do sleep 0.1; done' EXIT
        for node in "$2" "$3"; do read -r _ < <(echo $BASHPID >"$group/cgroup.procs"; "$node" "$4" 2>&1 </dev/null; exit); done
        echo 0 >&2; read -r _ || true"#;
    let mut members = Server::run(
        host.command("bash").args(["-ec", script]).arg(folder.path()).arg(&unit).args([
            node("24"),
            node("18"),
            fixture(NOTES),
        ]),
    );
    let _outsider = host.server(NOTES, &[]);
    let agents =
        [["--unit", &*unit, "--no-probes"], ["--cgroup", &format!("/{unit}*"), "--command=notes"]]
            .map(|flags| host.agent(&flags));
    for agent in &agents {
        agent.await_lines(&skillspy_tests::majors_in_words(), 1);
        wait_for("one of each", || {
            Some(agent.metrics()).filter(|text| {
                ["skillspy_processes", "skillspy_untraced_processes"]
                    .map(|name| sum(text, name, &[]))
                    == [1.0; 2]
            })
        });
        assert_eq!(agent.log().matches("tracing process").count(), 1);
    }
    members.write_stdin(b"\n");
    members.process.0.wait().unwrap();
    for (flags, cause) in [
        (&[][..], "no default selector"),
        (&["--command", ""], "empty"),
        (&["--command", "("], "regular expression"),
        (&["--unit", "a", "--dir", "/proc/none"], "--dir"),
    ] {
        refused(host.command(binary()).arg("agent").args(flags), &[cause]);
    }
}
