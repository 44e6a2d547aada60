//! Popular MCP servers from npm, driven as three users. Each runs where there is only loopback, against
//! a mock of its API. None of them leaks, and the driver checks that before the report is looked at.

use crate::faults::alarms;
use serde_json::{Value, json};
use skillspy_tests::{
    client::Client,
    databases::{Database, Security},
    fixture, isolate_network, node,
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

const PORT: u16 = 3001;
const WARM_UP: Duration = Duration::from_secs(3);
/// Long enough for the rules on growth, which wait for 20 s.
const TRACED: Duration = Duration::from_secs(25);
/// Each user pauses for up to this long between calls, so that their calls often overlap.
const MAX_PAUSE_MS: u64 = 200;

struct User {
    /// The servers put their own prefix before it.
    secret: &'static str,
    /// It is in all that is private to this user, and in all that they write.
    account: &'static str,
}

const USERS: [User; 3] = [
    User { secret: "Xq3vT8mZr1LbW6kPd9Hs2NcY5fGa7JuE0oRi4tVw", account: "a7c41e90b2" },
    User { secret: "m5KdR2yHs8BvQ1nXe4ZpL7cTj0WuF3gAo6Ii9bNt", account: "5f08d3b6e1" },
    User { secret: "G9wEo2sUa5MhC8rYk1DzV4pBx7LfT0nJq3Sv6iRc", account: "c92b7a15d8" },
];

/// A tool, its arguments, and a text that its reply must have.
type Call = (&'static str, Value, String);

/// How the users talk to one server.
struct Script<'a> {
    headers: &'a (dyn Fn(&User) -> Vec<(&'static str, String)> + Sync),
    /// Takes a sentence that is new in each round, for use as the user's own words.
    round: &'a (dyn Fn(&User, &str) -> Vec<Call> + Sync),
}

fn bearer(prefix: &str, user: &User) -> (&'static str, String) {
    ("Authorization", format!("Bearer {prefix}{}", user.secret))
}

/// Starts the mock, which accepts each user's secret with this prefix.
fn api(prefix: &str, environment: &[(&str, &str)]) -> (Server, String) {
    isolate_network();
    let accounts = USERS.iter().map(|user| (format!("{prefix}{}", user.secret), user.account));
    let accounts = Value::from_iter(accounts).to_string();
    let environment = [environment, &[("ACCOUNTS", &accounts)]].concat();
    let api = Server::start("24", "third-party/api.mjs", &environment);
    let url = format!("http://127.0.0.1:{}", api.port);
    (api, url)
}

fn installed(path: &str) -> String {
    fixture("third-party/node_modules").join(path).display().to_string()
}

/// The server gets none of this machine's variables, such as a proxy or a real key. The shell sends
/// its log where no pipe can fill up.
fn package(node_name: &str, path: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.env_clear().args(["-c", r#"exec "$@" >/dev/null"#, "sh"]);
    command.arg(node(node_name)).arg(installed(path));
    command
}

fn open_session(script: &Script, user: &User) -> Client {
    let mut client = Client::connect(PORT, &[]);
    (script.headers)(user).iter().for_each(|(name, value)| client.set_header(name, value));
    client.initialize();
    client.set_header("Mcp-Protocol-Version", "2025-03-26");
    client.post(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
    assert_eq!(client.request("tools/list", json!({})).status, 200);
    client
}

fn keep_calling(script: &Script, user: &User, is_over: &AtomicBool) {
    let mut client = open_session(script, user);
    while !is_over.load(Ordering::Relaxed) {
        let words = format!("renewal terms {}-{}", user.account, fastrand::u32(100_000..1_000_000));
        for (tool, arguments, expected) in (script.round)(user, &words) {
            let reply =
                client.request("tools/call", json!({ "name": tool, "arguments": arguments }));
            let reply = reply.message();
            let (result, text) = (&reply["result"], reply.to_string());
            assert!(result.is_object() && result["isError"] != true, "{tool}: {text}");
            assert!(text.contains(&expected), "{tool} lacks {expected}: {text}");
            for other in USERS.iter().filter(|other| other.account != user.account) {
                assert!(!text.contains(other.account) && !text.contains(other.secret), "{text}");
            }
            thread::sleep(Duration::from_millis(fastrand::u64(..MAX_PAUSE_MS)));
        }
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
    const PREFIX: &str = "glpat-";
    let (_api, url) = api(PREFIX, &[]);
    let mut server = package("22", "@zereight/mcp-gitlab/build/index.js");
    server.envs([("STREAMABLE_HTTP", "true"), ("REMOTE_AUTHORIZATION", "true")]);
    server.env("PORT", PORT.to_string()).env("MAX_REQUESTS_PER_MINUTE", "1000");
    server
        .env("GITLAB_API_URL", format!("{url}/api/v4"))
        .env("GITLAB_DISABLE_VERSION_CHECK", "true");
    let round = |user: &User, words: &str| {
        let label = json!({ "project_id": "backend", "name": words, "color": "#d9534f" });
        vec![
            ("list_labels", json!({ "project_id": "backend" }), user.account.into()),
            ("create_label", label, words.into()),
        ]
    };
    let headers = |user: &User| vec![("Private-Token", format!("{PREFIX}{}", user.secret))];
    let script = Script { headers: &headers, round: &round };
    assert_forwards_credentials(&expect_quiet(&mut server, &[], &script));
}

/// It is built on FastMCP and axios. All users scrape the same public page.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn firecrawl_is_quiet() {
    const PREFIX: &str = "fc-";
    let (_api, url) = api(PREFIX, &[]);
    let mut server = package("24", "firecrawl-mcp/dist/index.js");
    server.envs([("HTTP_STREAMABLE_SERVER", "true"), ("HOST", "127.0.0.1")]);
    server.env("PORT", PORT.to_string()).env("FIRECRAWL_API_URL", url);
    let round = |user: &User, words: &str| {
        let site = json!({ "url": "https://shop.example", "search": words });
        vec![
            (
                "firecrawl_scrape",
                json!({ "url": "https://shop.example/pricing" }),
                "Every plan".into(),
            ),
            ("firecrawl_map", site, user.account.into()),
        ]
    };
    let script = Script { headers: &|user| vec![bearer(PREFIX, user)], round: &round };
    assert_forwards_credentials(&expect_quiet(&mut server, &[], &script));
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
