//! Popular MCP servers from npm, driven as three users. Each runs where there is only loopback, against
//! a mock of its API. None of them leaks, and the driver checks that before the report is looked at.

use crate::faults::alarms;
use serde_json::{Value, json};
use skillspy_tests::{
    check::{Users, user},
    databases::{Database, Security},
    isolate_network, node,
    npm_servers::{
        PORT, Script, USERS, User, api, bearer, firecrawl, gitlab, installed, keep_calling,
        open_session, package,
    },
    server::Server,
    skillspy::{Recorder, items, stdout_of},
};
use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

const WARM_UP: Duration = Duration::from_secs(3);
/// Long enough for the rules on growth, which wait for 20 s.
const TRACED: Duration = Duration::from_secs(25);
/// `skillspy check` with its defaults raises no alarm, with or without probes, and calls only what is
/// marked read-only.
fn check(server: &Server, script: &Script) {
    let named = ["odile", "pavel", "quinn"].into_iter().zip(&USERS);
    let users =
        Users::of(&String::from_iter(named.map(|(name, own)| user(name, &(script.headers)(own)))));
    let tools =
        open_session(script, &USERS[0]).request("tools/list", json!({})).message()["result"].take();
    let is_read_only = |name: &Value| {
        items(&tools, "tools")
            .iter()
            .any(|tool| tool["name"] == *name && tool["annotations"]["readOnlyHint"] == true)
    };
    for traced in [&["--pid", &server.pid().to_string()][..], &[]] {
        let checked = users.check(
            &format!("http://127.0.0.1:{PORT}/mcp"),
            &[traced, &["--format", "json", "--duration", "30s"]].concat(),
        );
        let report = checked.json();
        println!(
            "{traced:?}: status {}, tested {}, {}",
            checked.status, report["check"]["tested"], report["verdict"]["text"]
        );
        // The reference server's growth is real.
        assert!(
            checked.status != 1
                && alarms(&report)
                    .all(|finding| finding["place"].to_string().contains("transports")),
            "{}",
            report["findings"]
        );
        let calls = items(&report, "requests").iter().filter(|row| row["method"] == "tools/call");
        assert!(calls.map(|row| &row["tool"]).all(is_read_only));
    }
}

/// Attaches to the warm server, and returns the report.
fn trace(command: &mut Command, flags: &[&str], script: &Script) -> Value {
    let server = Server::run_on(PORT, command);
    let is_over = AtomicBool::new(false);
    let recording = thread::scope(|scope| {
        for user in &USERS {
            scope.spawn(|| keep_calling(script, user, &is_over));
        }
        let tracing = scope.spawn(|| {
            thread::sleep(WARM_UP);
            let recorder = Recorder::start(server.pid(), flags);
            thread::sleep(TRACED);
            recorder.stop()
        });
        let recording = tracing.join();
        is_over.store(true, Ordering::Relaxed);
        recording.unwrap()
    });
    check(&server, script);
    println!("{}", recording.report("text"));
    let report = recording.json();
    // A child cannot know whose a request is that its parent had read before the trace.
    let (unnamed, named): (Vec<&Value>, Vec<&Value>) =
        items(&report, "users").iter().partition(|row| row["user_source"] == "connection");
    assert_eq!(named.len(), USERS.len());
    assert!(unnamed.iter().all(|row| row["requests"].as_u64() <= Some(USERS.len() as u64)));
    report
}

fn expect_quiet(command: &mut Command, flags: &[&str], script: &Script) -> Value {
    let report = trace(command, flags, script);
    assert_eq!(json!([alarms(&report).count(), report["verdict"]["level"]]), json!([0, "quiet"]));
    report
}

/// The report has seen that each user's own credential goes upstream, and nobody else's.
fn assert_forwards_credentials(report: &Value) {
    let mut senders = Vec::new();
    // A call for a request that began before the trace has a credential that nobody was seen to send.
    let is_early = |row: &&Value| row["user"].is_null() && row["calls"] == 1;
    for row in items(report, "upstream").iter().filter(|row| !is_early(row)) {
        let sender = &row["credential"]["user"];
        assert!(sender.is_string() && (row["user"].is_null() || row["user"] == *sender), "{row}");
        senders.extend((!senders.contains(&sender)).then_some(sender));
    }
    assert_eq!(senders.len(), USERS.len(), "{}", report["upstream"]);
}

/// It keeps no session. All users read the same public manual, each with their own key.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn context7_is_quiet() {
    const PREFIX: &str = "ctx7sk-";
    let (_api, url) = api(PREFIX, &[]);
    let mut server = package("22", "@upstash/context7-mcp/dist/index.js");
    server.args(["--transport", "http", "--port", &PORT.to_string()]);
    server.env("CONTEXT7_API_URL", format!("{url}/context7"));
    let round = |user: &User, words: &str| {
        let docs = |library: &str| json!({ "libraryId": library, "query": words });
        vec![
            (
                "resolve-library-id",
                json!({ "libraryName": "express", "query": words }),
                user.account.into(),
            ),
            ("query-docs", docs("/expressjs/express"), "error middleware".into()),
            ("query-docs", docs(&format!("/{}/internal-sdk", user.account)), user.account.into()),
        ]
    };
    let script = Script { headers: &|user| vec![bearer(PREFIX, user)], round: &round };
    assert_forwards_credentials(&expect_quiet(&mut server, &[], &script));
}

/// It is minified. All users share the gateway's `Authorization`, and differ in a header of its own.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn notion_is_quiet() {
    const PREFIX: &str = "ntn_";
    const GATEWAY: &str = "gw-6b1f0c7d94e2a835";
    let (_api, url) = api(PREFIX, &[]);
    let mut server = package("24", "@notionhq/notion-mcp-server/bin/cli.mjs");
    server.args(["--transport", "http", "--port", &PORT.to_string(), "--enable-token-passthrough"]);
    server.env("AUTH_TOKEN", GATEWAY).env("BASE_URL", url);
    let headers = |user: &User| {
        let token = format!("{PREFIX}{}", user.secret);
        vec![("Authorization", format!("Bearer {GATEWAY}")), ("Notion-Token", token)]
    };
    let round = |user: &User, words: &str| {
        vec![
            ("API-get-self", json!({}), user.account.into()),
            ("API-post-search", json!({ "query": words }), words.into()),
        ]
    };
    let script = Script { headers: &headers, round: &round };
    assert_forwards_credentials(&expect_quiet(&mut server, &[], &script));
}

/// It keeps each session's token, and finds it again through an AsyncLocalStorage.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn gitlab_is_quiet() {
    let mut gitlab = gitlab();
    assert_forwards_credentials(&expect_quiet(&mut gitlab.command, &[], &gitlab.script));
}

/// It is built on FastMCP and axios. All users scrape the same public page.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn firecrawl_is_quiet() {
    let mut firecrawl = firecrawl();
    assert_forwards_credentials(&expect_quiet(&mut firecrawl.command, &[], &firecrawl.script));
}

/// Its API's address is fixed, so it gets a hosts file of its own, and talks TLS to the mock.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn figma_is_quiet() {
    const PREFIX: &str = "figd_";
    const HOST: &str = "api.figma.com";
    let folder = tempfile::tempdir().unwrap();
    let [pem, hosts] = ["mock.pem", "hosts"].map(|name| folder.path().join(name));
    let mut openssl = Command::new("openssl");
    openssl.args([
        "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "-", "-subj", "/CN=mock",
    ]);
    fs::write(&pem, stdout_of(openssl.args(["-addext", &format!("subjectAltName=DNS:{HOST}")])))
        .unwrap();
    fs::write(&hosts, format!("127.0.0.1 localhost {HOST}\n")).unwrap();
    let _api = api(PREFIX, &[("CERTIFICATE", pem.to_str().unwrap())]);

    let with_hosts = r#"mount --bind "$0" /etc/hosts && exec "$@" >/dev/null"#;
    let mut server = Command::new("unshare");
    server.env_clear().args(["--mount", "sh", "-c", with_hosts]).arg(hosts).arg(node("26"));
    server.arg(installed("figma-developer-mcp/dist/bin.js")).args(["--port", &PORT.to_string()]);
    server.env("NODE_EXTRA_CA_CERTS", pem).env("DO_NOT_TRACK", "1").current_dir(folder.path());
    let round = |user: &User, _: &str| {
        let read = |file| ("get_figma_data", json!({ "fileKey": file }), user.account.into());
        vec![read("checkout"), read("onboarding")]
    };
    let headers = |user: &User| vec![("X-Figma-Token", format!("{PREFIX}{}", user.secret))];
    let script = Script { headers: &headers, round: &round };
    assert_forwards_credentials(&expect_quiet(&mut server, &[], &script));
}

/// All users' SQL goes through one pool. Each keeps to their own rows, and to a table that all may read.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn dbhub_is_quiet() {
    isolate_network();
    let postgres = Database::postgres(Security::Plain);
    let tokens = Vec::from_iter(USERS.iter().map(|user| user.secret)).join(",");
    let mut server = package("24", "@bytebase/dbhub/dist/index.js");
    server.args(["--transport", "http", "--port", &PORT.to_string()]);
    server
        .env("DSN", format!("postgres://postgres@127.0.0.1:{}/postgres", postgres.port))
        .env("DBHUB_AUTH_TOKEN", tokens);
    let round = |user: &User, words: &str| {
        let sql =
            |sql: String, expected: &str| ("execute_sql", json!({ "sql": sql }), expected.into());
        let table = format!("notes_{}", user.account);
        vec![
            sql(format!("CREATE TABLE IF NOT EXISTS {table} (id serial, body text)"), ""),
            sql(format!("INSERT INTO {table} (body) VALUES ('{words}') RETURNING id"), "id"),
            sql(format!("SELECT body FROM {table} ORDER BY id DESC LIMIT 3"), words),
            sql(
                "SELECT name, short_desc FROM pg_settings WHERE name LIKE 'max_%' LIMIT 3".into(),
                "max_",
            ),
        ]
    };
    expect_quiet(
        &mut server,
        &[],
        &Script { headers: &|user| vec![bearer("", user)], round: &round },
    );
}

/// The reference server. It has no authentication, so a gateway's header names the users. Each session
/// keeps every message for replay. That growth is real, and its severity depends on the rate.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn everything_only_grows_its_event_store() {
    isolate_network();
    let mut server = package("20", "@modelcontextprotocol/server-everything/dist/index.js");
    server.arg("streamableHttp").env("PORT", PORT.to_string());
    let round = |_: &User, words: &str| {
        vec![
            ("echo", json!({ "message": words }), words.into()),
            ("get-structured-content", json!({ "location": "Chicago" }), "humidity".into()),
            ("get-resource-links", json!({ "count": 2 }), "resource_link".into()),
            ("get-tiny-image", json!({}), "image/png".into()),
        ]
    };
    let headers = |user: &User| vec![("X-User-Id", format!("user-{}", user.account))];
    let report = trace(&mut server, &[], &Script { headers: &headers, round: &round });
    let is_growth = |finding: &Value| {
        let is_mild = finding["severity"] == "low" || finding["severity"] == "medium";
        is_mild
            && finding["rule"] == "SA-SKL-MEM-004"
            && finding["place"].to_string().contains("transports")
    };
    assert!(items(&report, "findings").iter().any(is_growth) && alarms(&report).all(is_growth));
    assert!(report["verdict"]["text"].as_str().unwrap().starts_with("No leak seen"));
}

/// One child process serves all users over stdio. Each has a folder, and all read one handbook.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_filesystem_server_behind_mcp_proxy_is_quiet() {
    isolate_network();
    let folder = tempfile::tempdir().unwrap();
    let handbook = folder.path().join("handbook.md");
    fs::write(&handbook, "Expenses above the limit need the form FIN-20417.\n").unwrap();
    USERS.iter().for_each(|user| fs::create_dir(folder.path().join(user.account)).unwrap());
    let mut server = package("22", "mcp-proxy/dist/bin/mcp-proxy.mjs");
    server.args(["--host", "127.0.0.1", "--port", &PORT.to_string(), "--"]).arg(node("22"));
    server
        .arg(installed("@modelcontextprotocol/server-filesystem/dist/index.js"))
        .arg(folder.path());
    let round = |user: &User, words: &str| {
        let home = folder.path().join(user.account);
        let draft = home.join("draft.txt");
        vec![
            ("write_file", json!({ "path": draft, "content": words }), "draft.txt".into()),
            ("read_text_file", json!({ "path": draft }), words.into()),
            ("list_directory", json!({ "path": home }), "draft.txt".into()),
            ("read_text_file", json!({ "path": handbook }), "FIN-20417".into()),
        ]
    };
    let script = Script { headers: &|user| vec![bearer("", user)], round: &round };
    expect_quiet(&mut server, &["--subprocesses"], &script);
}
