//! Starts popular MCP servers from npm against a mock of their API, and drives them as three users.

use crate::{client::Client, fixture, isolate_network, node, server::Server};
use serde_json::{Value, json};
use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

pub const PORT: u16 = 3001;
/// Each user pauses for up to this long between calls, so that their calls often overlap.
const MAX_PAUSE_MS: u64 = 200;

pub struct User {
    /// The servers put their own prefix before it.
    pub secret: &'static str,
    /// It is in all that is private to this user, and in all that they write.
    pub account: &'static str,
}

pub const USERS: [User; 3] = [
    User { secret: "Xq3vT8mZr1LbW6kPd9Hs2NcY5fGa7JuE0oRi4tVw", account: "a7c41e90b2" },
    User { secret: "m5KdR2yHs8BvQ1nXe4ZpL7cTj0WuF3gAo6Ii9bNt", account: "5f08d3b6e1" },
    User { secret: "G9wEo2sUa5MhC8rYk1DzV4pBx7LfT0nJq3Sv6iRc", account: "c92b7a15d8" },
];

/// A tool, its arguments, and a text that its reply must have.
pub type Call = (&'static str, Value, String);

/// How the users talk to one server.
pub struct Script<'a> {
    pub headers: &'a (dyn Fn(&User) -> Vec<(&'static str, String)> + Sync),
    /// Takes a sentence that is new in each round, for use as the user's own words.
    pub round: &'a (dyn Fn(&User, &str) -> Vec<Call> + Sync),
}

pub fn bearer(prefix: &str, user: &User) -> (&'static str, String) {
    ("Authorization", format!("Bearer {prefix}{}", user.secret))
}

/// Starts the mock, which accepts each user's secret with this prefix.
pub fn api(prefix: &str, environment: &[(&str, &str)]) -> (Server, String) {
    isolate_network();
    let accounts = USERS.iter().map(|user| (format!("{prefix}{}", user.secret), user.account));
    let accounts = Value::from_iter(accounts).to_string();
    let environment = [environment, &[("ACCOUNTS", &accounts)]].concat();
    let api = Server::start("24", "third-party/api.mjs", &environment);
    let url = format!("http://127.0.0.1:{}", api.port);
    (api, url)
}

pub fn installed(path: &str) -> String {
    fixture("third-party/node_modules").join(path).display().to_string()
}

/// The server gets none of this machine's variables, such as a proxy or a real key. The shell sends
/// its log where no pipe can fill up.
pub fn package(node_name: &str, path: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.env_clear().args(["-c", r#"exec "$@" >/dev/null"#, "sh"]);
    command.arg(node(node_name)).arg(installed(path));
    command
}

pub fn open_session(script: &Script, user: &User) -> Client {
    let mut client = Client::connect(PORT, &[]);
    (script.headers)(user).iter().for_each(|(name, value)| client.set_header(name, value));
    client.initialize();
    client.set_header("Mcp-Protocol-Version", "2025-03-26");
    client.post(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
    assert_eq!(client.request("tools/list", json!({})).status, 200);
    client
}

pub fn keep_calling(script: &Script, user: &User, is_over: &AtomicBool) {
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

/// A server that both the tests and the benchmarks use. It is ready to be started.
pub struct Setup {
    pub command: Command,
    pub script: Script<'static>,
    _api: Server,
}

pub fn gitlab() -> Setup {
    const PREFIX: &str = "glpat-";
    let (_api, url) = api(PREFIX, &[]);
    let mut command = package("22", "@zereight/mcp-gitlab/build/index.js");
    command.envs([("STREAMABLE_HTTP", "true"), ("REMOTE_AUTHORIZATION", "true")]);
    command.env("PORT", PORT.to_string()).env("MAX_REQUESTS_PER_MINUTE", "1000");
    command
        .env("GITLAB_API_URL", format!("{url}/api/v4"))
        .env("GITLAB_DISABLE_VERSION_CHECK", "true");
    let round = &|user: &User, words: &str| {
        let label = json!({ "project_id": "backend", "name": words, "color": "#d9534f" });
        vec![
            ("list_labels", json!({ "project_id": "backend" }), user.account.into()),
            ("create_label", label, words.into()),
        ]
    };
    let headers = &|user: &User| vec![("Private-Token", format!("{PREFIX}{}", user.secret))];
    Setup { command, script: Script { headers, round }, _api }
}

pub fn firecrawl() -> Setup {
    const PREFIX: &str = "fc-";
    let (_api, url) = api(PREFIX, &[]);
    let mut command = package("24", "firecrawl-mcp/dist/index.js");
    command.envs([("HTTP_STREAMABLE_SERVER", "true"), ("HOST", "127.0.0.1")]);
    command.env("PORT", PORT.to_string()).env("FIRECRAWL_API_URL", url);
    let round = &|user: &User, words: &str| {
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
    Setup { command, script: Script { headers: &|user| vec![bearer(PREFIX, user)], round }, _api }
}
