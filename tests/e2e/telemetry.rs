//! `--otlp` and `--metrics`, on `record`.

use crate::refusals::refused;
use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, bearer_jwt},
    collector::Collector,
    host::{Agent, Host, get, sum},
    line_of,
    server::Server,
    skillspy::{Recorder, binary, blind_spots, command, items, stdout_of},
    wait_for,
};
use std::{
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
    time::{Duration, UNIX_EPOCH},
};

pub const NOTES: &str = "deployed/notes.mjs";
const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

/// Alice and Bob each get the other's notes. Returns their secrets.
pub fn leak(server: &Server) -> Vec<String> {
    let tokens = ["alice", "bob"].map(|name| bearer_jwt(&json!({ "sub": name })));
    let mut clients = tokens
        .each_ref()
        .map(|token| Client::connect(server.port, &[("Authorization", token)]).initialized());
    let mut secrets = vec!["planted".to_owned()];
    for _ in 0..6 {
        for client in &mut clients {
            client.call(
                "share",
                json!({ "text": format!("planted note {:016x}", fastrand::u64(..)) }),
            );
            thread::sleep(Duration::from_millis(120));
        }
    }
    secrets
        .extend(clients.iter().map(|client| client.header("Mcp-Session-Id").unwrap().to_owned()));
    secrets.extend(tokens.map(|token| token.rsplit('.').next().unwrap().to_owned()));
    secrets
}

fn record(server: &Server, flags: &[&str], environment: &[(&str, &str)]) -> Recorder {
    let mut skillspy = command(&[]);
    skillspy.envs(environment.iter().copied());
    Recorder::start_with(skillspy, server.pid(), flags)
}

#[test]
fn requests_become_spans_and_findings_log_records_that_point_to_them() {
    let (server, collector) = (Server::start("24", NOTES, &[]), Collector::start(&[], &[]));
    let environment = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url()),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "GZIP"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team=travel,service.name=overruled"),
        ("OTEL_SERVICE_NAME", "board"),
    ];
    let recorder = record(&server, &["--otlp", "--keep-values"], &environment);
    let secrets = leak(&server);
    let mut carol = server.client("carol");
    carol.set_header("MCP-Protocol-Version", "2025-03-26");
    carol.set_header("traceparent", &format!("00-{TRACE}-00000000000000aa-01"));
    let before = UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    carol.call("fail", json!({}));
    for meta in [
        format!("00-{TRACE}-00000000000000bb-01"),
        format!("00-{TRACE}-00000000000000cc-00"),
        "planted".into(),
    ] {
        carol.request("tools/call", json!({ "name": "echo", "arguments": { "text": "" }, "_meta": { "traceparent": meta } }));
    }
    let report = recorder.stop().json();

    let (spans, logs) = (collector.taken("traces"), collector.taken("logs"));
    let joined: Vec<&Value> = spans.iter().filter(|span| span["trace"] == TRACE).collect();
    assert_eq!(
        Vec::from_iter(joined.iter().map(|span| &span["parent"].as_str().unwrap()[14..])),
        ["aa", "bb", "aa"]
    );
    let keys = [
        "name",
        "kind",
        "status",
        "mcp.method.name",
        "gen_ai.tool.name",
        "jsonrpc.request.id",
        "error.type",
        "mcp.protocol.version",
        "network.transport",
        "enduser.id",
        "service.name",
        "team",
        "process.pid",
    ];
    assert_eq!(
        json!(keys.map(|key| &joined[0][key])),
        json!([
            "tools/call fail",
            2,
            2,
            "tools/call",
            "fail",
            "1",
            "tool_error",
            "2025-03-26",
            "tcp",
            "carol",
            "board",
            "travel",
            server.pid()
        ])
    );
    assert!(
        joined[0]["start"].as_u64().unwrap().abs_diff(before) < 5_000_000_000
            && joined[0]["end"].as_u64() > joined[0]["start"].as_u64()
    );
    assert_eq!(
        json!([
            spans.len(),
            report["coverage"]["export"]["sent"],
            report["coverage"]["export"]["dropped"]
        ]),
        json!([3 + 12 + 3, 18 + logs.len(), 0])
    );

    let record = logs
        .iter()
        .find(|record| record["skillspy.severity"] == "critical")
        .unwrap_or_else(|| panic!("{logs:?}"));
    let span = spans
        .iter()
        .find(|span| (&span["trace"], &span["span"]) == (&record["trace"], &record["span"]))
        .unwrap();
    assert_eq!(
        json!([
            record["skillspy.rule"],
            record["skillspy.state"],
            record["code.line.number"],
            record["skillspy.users"],
            span["name"],
            items(record, "skillspy.spans").len()
        ]),
        json!([
            "SA-SKL-MEM-004",
            "board",
            line_of(NOTES, "const board"),
            ["alice", "bob"],
            "tools/call share",
            2
        ])
    );
    assert!(collector.requests().iter().all(|request| request["headers"]["x-key"] == "a b"
        && request["headers"]["content-encoding"] == "gzip"));
    assert!(
        span["mcp.session.id"].is_string()
            && secrets.iter().all(|secret| !collector.text().contains(secret))
    );
}

/// otel-tui is OpenTelemetry's collector, with a screen for an exporter.
#[test]
fn a_real_collector_shows_the_spans_and_the_finding() {
    skillspy_tests::isolate_network();
    let collector = skillspy_tests::root().join("target/otel-tui");
    let terminal = skillspy_tests::terminal::Terminal::run(&format!(
        "{} --host 127.0.0.1 --disable-internal-metrics",
        collector.display()
    ));
    terminal.resize(240, 50);
    wait_for("the collector to listen", || TcpStream::connect("127.0.0.1:4318").ok());
    let server = Server::start("24", NOTES, &[]);
    let recorder = record(&server, &["--otlp"], &[]);
    leak(&server);
    assert_eq!(recorder.stop().json()["coverage"]["export"]["dropped"], 0);
    terminal.expect(&["notes", "tools/call share"]);
    terminal.press_all("Tab Tab");
    terminal.expect(&["notes", "SA-SKL-MEM-004"]);
    terminal.kill();
}

#[test]
fn a_batch_is_retried_only_where_the_specification_says_so() {
    let (server, collector) = (
        Server::start("24", NOTES, &[]),
        Collector::start(&["503", "429", "200", "400", "partial"], &[]),
    );
    let batching = [("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "5"), ("OTEL_BSP_SCHEDULE_DELAY", "600000")];
    let recorder =
        record(&server, &["--otlp", &format!("{}/v1/traces", collector.url())], &batching);
    let mut client = server.client("alice");
    (1..20).for_each(|_| drop(client.call("echo", json!({ "text": "" }))));
    let requests = wait_for("six requests", || {
        Some(collector.requests()).filter(|requests| requests.len() == 6)
    });
    let first_ids =
        requests.iter().map(|request| request["items"][0]["jsonrpc.request.id"].as_str().unwrap());
    assert_eq!(Vec::from_iter(first_ids), ["0", "0", "0", "5", "10", "15"]);
    assert!(
        requests[2]["at"].as_f64().unwrap() - requests[1]["at"].as_f64().unwrap() >= 2.0,
        "Retry-After"
    );
    let export = recorder.stop().json()["coverage"]["export"].take();
    assert_eq!(json!([export["sent"], export["dropped"]]), json!([14, 6]));
}

#[test]
fn a_collector_that_is_down_or_stuck_costs_only_spans() {
    let (server, stuck) = (Server::start("24", NOTES, &[]), Collector::start(&["slow"], &[]));
    let down = format!(
        "http://user:planted@{}",
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
    );
    for (url, cause) in [(down, "cannot be reached"), (stuck.url(), "the collector")] {
        let recorder = record(&server, &["--otlp", &url], &[("OTEL_BSP_MAX_QUEUE_SIZE", "16")]);
        let mut client = server.client("alice");
        (1..200).for_each(|_| assert_eq!(client.call("echo", json!({ "text": "a" })), "a"));
        let recording = recorder.stop();
        let report = recording.json();
        assert_eq!(
            json!([
                items(&report, "requests").len(),
                report["coverage"]["lost_events"],
                report["coverage"]["export"]["dropped"]
            ]),
            json!([200, 0, 200])
        );
        for text in [&recording.messages, &blind_spots(&report)] {
            assert!(
                text.contains("200 spans and log records were dropped")
                    && text.contains(cause)
                    && !text.contains("planted"),
                "{text}"
            );
        }
    }
}

#[test]
fn https_takes_the_certificate_that_a_variable_names() {
    let folder = tempfile::tempdir().unwrap();
    let make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=collector -addext subjectAltName=IP:127.0.0.1 \
        -addext basicConstraints=critical,CA:FALSE -keyout key -out own.pem; cat key >>own.pem";
    stdout_of(Command::new("sh").args(["-ec", make]).current_dir(&folder));
    let pem = folder.path().join("own.pem").display().to_string();
    let (server, collector) =
        (Server::start("24", NOTES, &[]), Collector::start(&[], &[("TLS", &pem)]));
    for (certificate, spans) in [("", 0), (&*pem, 1)] {
        let recorder = record(
            &server,
            &["--otlp", &collector.url().replace("http", "https")],
            &[("OTEL_EXPORTER_OTLP_CERTIFICATE", certificate)],
        );
        server.client("alice");
        let messages = recorder.stop().messages;
        assert_eq!(
            (collector.taken("traces").len(), messages.contains("Check its certificate")),
            (spans, spans == 0),
            "{messages}"
        );
    }
}

#[test]
fn metrics_hold_no_user_and_no_name_that_a_client_has_made_up() {
    let server = Server::start("24", NOTES, &[("OTEL_SERVICE_NAME", "a\"b\\c\nd")]);
    let mut recorder = record(&server, &["--metrics", ":0"], &[]);
    recorder.await_message("/metrics\n");
    let port = recorder
        .recording
        .messages
        .split("http://127.0.0.1:")
        .nth(1)
        .unwrap()
        .split('/')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let (secrets, mut mallory) = (leak(&server), server.client("mallory"));
    for number in 0..300 {
        mallory.call(&format!("planted-{number}"), json!({}));
        mallory.request(&format!("planted/{number}"), json!({}));
    }
    let metrics = wait_for("the metrics", || {
        Some(get(port, "/metrics")).filter(|text| {
            sum(text, "skillspy_requests_total", &[]) == 615.0
                && sum(text, "skillspy_state_entries", &["path=\"board\""]) == 12.0
                && text.contains("critical")
        })
    });
    assert_eq!(
        [
            sum(
                &metrics,
                "skillspy_requests_total",
                &["tool=\"share\"", "outcome=\"ok\"", r#"skill="a\"b\\c\\nd""#]
            ),
            sum(&metrics, "mcp_server_operation_duration_seconds_count", &["tool=\"share\""]),
            sum(&metrics, "skillspy_requests_total", &["(other)"]),
            sum(&metrics, "skillspy_open_findings", &["SA-SKL-MEM-004", "critical"]),
        ],
        [12.0, 12.0, 600.0, 1.0],
        "{metrics}"
    );
    assert!(metrics.contains(r#"reason="too_large"} 0"#), "a counter must start at 0: {metrics}");
    assert!(
        ["skillspy_overhead_ratio", "skillspy_followed_ratio", "skillspy_memory_bytes"]
            .iter()
            .all(|name| sum(&metrics, name, &[]) > 0.0),
        "{metrics}"
    );
    assert!(
        secrets
            .iter()
            .map(String::as_str)
            .chain(["alice", "bob", "mallory"])
            .all(|word| !metrics.contains(word))
            && metrics.lines().count() < 200,
        "{metrics}"
    );
}

#[test]
fn bad_addresses_are_refused_before_anything_is_touched() {
    let (server, folder, taken) = (
        Server::start("24", NOTES, &[]),
        tempfile::tempdir().unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let file = folder.path().join("trace.spy");
    let record = |flags: &[&str]| {
        let mut record =
            command(&["record", "--pid", &server.pid().to_string(), "-o", file.to_str().unwrap()]);
        record.args(flags);
        record
    };
    refused(
        &mut record(&["--metrics", &taken.local_addr().unwrap().to_string()]),
        &["already in use", "--metrics"],
    );
    refused(&mut record(&["--metrics", "99999"]), &["not an address", "9464"]);
    for url in
        ["localhost:4318", "grpc://localhost", "http://", "http://localhost:99999", "http://a b"]
    {
        refused(&mut record(&["--otlp", url]), &["--otlp is not the URL", "http://localhost:4318"]);
    }
    assert!(!file.exists());
}

#[test]
fn a_variable_with_a_bad_value_is_warned_of_and_ignored() {
    let collector = Collector::start(&[], &[]);
    let names = [
        "OTEL_EXPORTER_OTLP_PROTOCOL",
        "OTEL_EXPORTER_OTLP_HEADERS",
        "OTEL_EXPORTER_OTLP_COMPRESSION",
        "OTEL_EXPORTER_OTLP_TIMEOUT",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
        "OTEL_BSP_MAX_QUEUE_SIZE",
        "OTEL_RESOURCE_ATTRIBUTES",
        "OTEL_SDK_DISABLED",
        "OTEL_TRACES_EXPORTER",
        "OTEL_TRACES_SAMPLER",
    ];
    let host = Host::start();
    let mut agent = host.command(binary());
    agent.args(["agent", "--command", "notes"]).envs(names.map(|name| (name, "planted")));
    let mut agent = Agent::run(agent.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url()));
    let server = host.server(NOTES, &[]);
    agent.await_lines("tracing process", 1);
    server.client("alice");
    agent.stop();
    let log = agent.log();
    assert_eq!(
        names.map(|name| log.matches(&format!("warning: {name} is ignored")).count()),
        [1; 10],
        "{log}"
    );
    assert!(collector.taken("traces").len() == 1 && !log.contains("planted"));
}

#[test]
fn spans_have_the_status_the_error_code_the_prompt_and_the_tracestate() {
    let (server, collector) =
        (Server::start("24", NOTES, &[("FRONT", "express")]), Collector::start(&[], &[]));
    let recorder = record(&server, &["--otlp", &collector.url()], &[]);
    let mut client = server.client("alice");
    client.set_header("traceparent", &format!("00-{TRACE}-00000000000000aa-01"));
    client.set_header("tracestate", "vendor=opaque, other=2");
    let code =
        client.request("prompts/get", json!({ "name": "greeting" })).message()["error"]["code"]
            .to_string();
    get(server.port, "/health/missing");
    assert!(!recorder.stop().decompressed().contains("opaque"));

    let keys = [
        "name",
        "status",
        "error.type",
        "http.response.status_code",
        "rpc.response.status_code",
        "gen_ai.prompt.name",
        "state",
    ];
    let spans = collector.taken("traces");
    assert_eq!(
        Vec::from_iter(spans[1..].iter().map(|span| json!(keys.map(|key| &span[key])))),
        [
            json!([
                "prompts/get greeting",
                2,
                code,
                200,
                code,
                "greeting",
                "vendor=opaque,other=2"
            ]),
            json!(["GET /health/*", 0, null, 404, null, null, ""]),
        ]
    );
}
