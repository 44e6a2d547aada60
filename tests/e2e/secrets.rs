//! A marker is planted in every place where a target or its clients can put text, and no output has it.

use serde_json::json;
use skillspy_tests::{
    client::{Client, bearer_jwt, tool_call},
    collector::Collector,
    fixture,
    host::Host,
    node,
    server::Server,
    skillspy::{FORMATS, Recording, binary, stdout_of},
    wait_for,
};
use std::{fs, thread, time::Duration};

fn visit(server: &Server, user: &str) {
    let secret = || format!("planted{:016x}", fastrand::u64(..));
    let token = bearer_jwt(&json!({ "sub": user, "iss": "https://id.test", secret(): secret() }));
    let (cookie, header) =
        (format!("{}={}; sid={}", secret(), secret(), secret()), format!("x-{}", secret()));
    let headers = [
        ("Authorization", &*token),
        ("Cookie", &cookie),
        (&header, &secret()),
        ("User-Agent", &secret()),
    ];
    let mut client = Client::connect(server.port, &headers);
    client.path = format!("/mcp?{}={}", secret(), secret());
    client.initialize();
    for tool in ["keep", "run", "call", "swap", "fail", &secret()] {
        let arguments = json!({ "key": secret(), "text": secret(), secret(): 1 });
        client.post(&tool_call(secret(), tool, arguments).to_string());
    }
    client.request(&secret(), json!({ "_meta": { "traceparent": secret(), secret(): secret() } }));
    client.request("prompts/get", json!({ "name": secret() }));
    client.request("resources/read", json!({ "uri": format!("file:///{}", secret()) }));
    for path in ["/hooks/plantedword", "/t/plantedQmVyLxTpRw", "/plantedunknown"] {
        client.write(format!("GET {path} HTTP/1.1\r\nHost: planted\r\n\r\n").as_bytes());
        client.response();
    }
}

#[test]
fn no_output_shows_a_planted_secret() {
    let (host, collector) = (Host::start(), Collector::start(&[], &[]));
    let upstream = Server::start("24", "basic.mjs", &[]);
    let mut command = host.command(node("24"));
    command.arg(fixture("promises/secrets.mjs")).args([
        "--key=planted",
        "planted",
        "--planted9f8e7d6c",
    ]);
    let server =
        Server::run(command.env("UPSTREAM", upstream.port.to_string()).env("planted", "planted"));
    let mut agent = host.agent(&["--command", "planted", "--otlp", &collector.url()]);
    agent.await_lines("tracing process", 1);
    let pid =
        agent.log().split("tracing process ").nth(1).unwrap().split(' ').next().unwrap().to_owned();
    let run = |arguments: &[&str]| stdout_of(host.command(binary()).args(arguments));

    let mut outputs = Vec::new();
    thread::scope(|scope| {
        let doctor = scope.spawn(|| run(&["doctor", "--pid", &pid]));
        while !doctor.is_finished()
            || !agent.metrics().contains("API_KEYS")
            || !agent.log().contains("saved")
        {
            ["alice", "bob"].iter().for_each(|user| visit(&server, user));
            thread::sleep(Duration::from_millis(200));
        }
        outputs.push(doctor.join().unwrap());
    });
    for format in ["text", "json"] {
        outputs.extend([
            run(&["dump", "--pid", &pid, "--format", format]),
            run(&["ps", "--format", format]),
        ]);
    }
    outputs.push(agent.metrics());
    skillspy_tests::host::signal(
        skillspy_tests::host::child_of(server.pid()),
        rustix::process::Signal::KILL,
    );
    agent.await_lines("it has exited", 1);
    let last = wait_for("a recording", || agent.saved().pop());
    agent.stop();
    let recording = Recording::of(fs::read(last).unwrap());
    outputs.extend(FORMATS.map(|format| recording.report(format)));
    outputs.extend([
        recording.decompressed(),
        agent.log(),
        collector.text(),
        format!("{:?}", agent.saved()),
    ]);

    let everything = outputs.concat();
    let shown = everything.match_indices("planted").map(|(at, _)| {
        &everything.as_bytes()[at.saturating_sub(60)..everything.len().min(at + 40)]
    });
    assert_eq!(Vec::from_iter(shown.take(5).map(String::from_utf8_lossy)), [""; 0]);
    for shape in [
        "API_KEYS[key].calls",
        "PASSWORDS[*]",
        "GET /hooks/*",
        "db.test",
        "*.hooks.test",
        "(script)",
        "/jobs/*.js",
        "secrets.mjs",
    ] {
        assert!(everything.contains(shape), "{shape} is not shown");
    }
}
