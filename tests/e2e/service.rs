//! A multi-tenant billing service, correct and with one fault at a time. It is attached to when it
//! is warm and busy, with no flag and no config.

mod checked;
mod deployment;
mod traffic;

use crate::faults::alarms;
use deployment::{Deployment, Packaging};
use serde_json::{Value, json};
use skillspy_tests::{
    isolation,
    skillspy::{Recorder, Recording, command, items, stdout_of},
};
use std::{
    collections::BTreeSet,
    fs, thread,
    time::{Duration, SystemTime},
};
use traffic::{Numbers, Session, Traffic, Truth};

/// A build of the service, and what is true of it.
struct Build {
    fault: &'static str,
    /// The tool that gives wrong replies.
    wrong_tool: Option<&'static str>,
    /// The one alarm: its rule, and a part of the name of its place or its function.
    finding: Option<(&'static str, &'static str)>,
}

const CORRECT: Build = Build { fault: "none", wrong_tool: None, finding: None };
const REDIS_KEY: Build = Build {
    fault: "redis-key",
    wrong_tool: Some("get_invoice"),
    finding: Some(("SA-SKL-MEM-003", "redis invoice:")),
};
const LRU_KEY: Build = Build {
    fault: "lru-key",
    wrong_tool: Some("get_customer"),
    finding: Some(("SA-SKL-MEM-003", "customerCache")),
};
const POOLED_SET: Build = Build {
    fault: "pooled-set",
    wrong_tool: Some("list_payments"),
    finding: Some(("SPY-POOL-001", "app.tenant_id")),
};
const TENANT_RACE: Build = Build {
    fault: "tenant-race",
    wrong_tool: Some("list_invoices"),
    finding: Some(("SA-SKL-SESS-001", "activeTenant")),
};
const PERMISSION_RACE: Build = Build {
    fault: "permission-race",
    wrong_tool: Some("issue_refund"),
    finding: Some(("SA-SKL-SESS-001", "activePermissions")),
};
const RANDOM_TOKEN: Build = Build {
    fault: "random-token",
    wrong_tool: None,
    finding: Some(("SA-SKL-SESS-003", "newExportToken")),
};

/// A trace lasts for a number of replies, so that a slow machine sees as much as a fast one.
#[derive(Clone, Copy)]
struct Pace {
    rate: f64,
    packaging: Packaging,
    warm_up: u64,
    traced: u64,
}

/// 40 s, in which the rarest fault gives about ten wrong replies.
const CALM: Pace = Pace { rate: 25.0, packaging: Packaging::Bundled, warm_up: 150, traced: 1000 };
/// 25 s, which is long enough for the rules on growth.
const BUSY: Pace = Pace { rate: 300.0, packaging: Packaging::Stripped, warm_up: 900, traced: 7500 };
const SHORT: Pace = Pace { rate: 150.0, packaging: Packaging::Bundled, warm_up: 100, traced: 400 };

struct Run {
    recording: Recording,
    report: Value,
    truth: Truth,
    started: SystemTime,
    /// Each user's true tenant, in the order of their pings.
    tenants: Vec<u64>,
}

impl Run {
    /// `halfway` is called once half of the traced replies have come.
    fn of(
        build: &Build,
        pace: Pace,
        numbers: Numbers,
        halfway: impl FnOnce(&mut [Session]),
    ) -> Self {
        let _isolation = isolation::timing_sensitive();
        let deployment = Deployment::start(build.fault, pace.packaging);
        let mut traffic = Traffic::start(&deployment, pace.rate, numbers);
        traffic.await_replies(pace.warm_up);
        let recorder = Recorder::start(deployment.server.pid(), &[]);
        let started = SystemTime::now();
        traffic.restart_counts();
        // The report knows a user only by a fingerprint, and the order of these tells who is who.
        traffic.spare.iter_mut().for_each(Session::ping);
        let tenants = traffic.spare.iter().map(|session| session.tenant).collect();
        traffic.await_replies(pace.traced / 2);
        halfway(&mut traffic.spare);
        traffic.await_replies(pace.traced);
        let (truth, recording) = (traffic.stop(), recorder.stop());
        println!("{:?} of {}\n{}", truth.wrong, truth.replies, recording.report("text"));
        Self { report: recording.json(), recording, truth, started, tenants }
    }

    /// The users' rows in the report, in the order of `tenants`.
    fn users(&self) -> Vec<&Value> {
        let pings = items(&self.report, "requests").iter().filter(|row| row["method"] == "ping");
        let users = items(&self.report, "users");
        pings.map(|ping| users.iter().find(|row| row["user"] == ping["user"]).unwrap()).collect()
    }

    fn check(&self, build: &Build) {
        assert_eq!(self.truth.wrong_tools(), BTreeSet::from_iter(build.wrong_tool));
        assert_eq!(
            [self.users().len(), items(&self.report, "users").len()],
            [self.tenants.len(); 2]
        );
        let found = Vec::from_iter(alarms(&self.report));
        let rules = Vec::from_iter(found.iter().map(|finding| finding["rule"].as_str().unwrap()));
        assert_eq!(rules, Vec::from_iter(build.finding.map(|(rule, _)| rule)));
        let Some((_, place)) = build.finding else {
            return assert_eq!(self.report["verdict"]["level"], "quiet");
        };
        let finding = found[0];
        let name = finding["function"].as_str().or(finding["place"].as_str());
        assert!(name.is_some_and(|name| name.contains(place)), "{name:?} is not {place}");
        assert!(finding["severity"] != "medium", "it is only medium");
        let tools = items(finding, "tools");
        assert!(build.wrong_tool.is_none_or(|tool| tools.contains(&json!(tool))), "{tools:?}");
    }

    /// Two users have one tenant in the report exactly if they have in truth.
    fn check_tenants(&self) {
        let pairs = self.users().into_iter().map(|row| &row["tenant"]).zip(&self.tenants);
        for (shown, tenant) in pairs.clone() {
            assert!(shown.is_string(), "{}", self.report["users"]);
            let agrees = |(other_shown, other)| (shown == other_shown) == (tenant == other);
            assert!(pairs.clone().all(agrees), "{}", self.report["users"]);
        }
    }

    /// Returns the share of the clients' wrong replies that are listed. No row may be invented.
    fn check_exposures(&self) -> f64 {
        let rows = items(&self.report, "exposures");
        for row in rows {
            let came = self.truth.exposed.get(row["request_id"].as_str().unwrap());
            let came = *came.unwrap_or_else(|| {
                let (events, request) =
                    (self.recording.decompressed(), format!(r#""request":{},"#, row["request"]));
                let events = Vec::from_iter(events.lines().filter(|line| line.contains(&request)));
                panic!("{row} is invented:\n{}", events.join("\n"))
            });
            let shown = humantime::parse_rfc3339(row["time"].as_str().unwrap()).unwrap();
            let apart = came.duration_since(shown).unwrap_or_else(|early| early.duration());
            assert!(apart < Duration::from_secs(1), "{row} is {apart:?} off");
        }
        let traced = self.truth.exposed.iter().filter(|(_, came)| **came >= self.started);
        let is_listed = |id: &String| rows.iter().any(|row| row["request_id"] == **id);
        let (listed, missed): (Vec<_>, Vec<_>) = traced.partition(|(id, _)| is_listed(id));
        println!("{} wrong replies are listed, and {} are not", listed.len(), missed.len());
        listed.len() as f64 / (listed.len() + missed.len()) as f64
    }

    /// No row, key or password is in the recording.
    fn check_redaction(&self) {
        let recorded = self.recording.decompressed();
        for secret in
            ["bk_live_", "fx_live_", "billing-test-password", "INV-10", "SUP-", ".example"]
        {
            assert!(!recorded.contains(secret), "the recording has {secret}");
        }
    }
}

fn check(build: &Build, pace: Pace) -> Run {
    let run = Run::of(build, pace, Numbers::Any, |_| {});
    run.check(build);
    let listed = run.check_exposures();
    assert!(build.fault != REDIS_KEY.fault || pace.traced == SHORT.traced || listed >= 0.9);
    run.check_redaction();
    if build.finding.is_none() {
        run.check_tenants();
    }
    run
}

macro_rules! at_both_rates {
    ($($name:ident: $build:ident),*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "run `cargo xtask test-long`"]
            fn at_25_a_second() {
                check(&$build, CALM);
            }

            #[test]
            #[ignore = "run `cargo xtask test-long`"]
            fn at_300_a_second() {
                check(&$build, BUSY);
            }
        }
    )*};
}

at_both_rates!(
    correct: CORRECT,
    redis_key: REDIS_KEY,
    lru_key: LRU_KEY,
    pooled_set: POOLED_SET,
    tenant_race: TENANT_RACE,
    permission_race: PERMISSION_RACE,
    random_token: RANDOM_TOKEN
);

#[test]
fn short_traces_find_the_redis_key_and_verify_its_fix() {
    let (faulty, correct) = (check(&REDIS_KEY, SHORT), check(&CORRECT, SHORT));
    let diff = |new: &Recording| -> Value {
        let mut diff = command(&["diff", "--format", "json"]);
        let diff = stdout_of(diff.arg(faulty.recording.path()).arg(new.path()));
        serde_json::from_str(&diff).unwrap()
    };
    let counts = |diff: &Value| {
        ["new", "fixed", "remaining", "not_exercised"].map(|list| items(diff, list).len())
    };
    let fixed = diff(&correct.recording);
    assert_eq!(counts(&fixed), [0, 1, 0, 0], "{fixed}");

    let deployment = Deployment::start(CORRECT.fault, SHORT.packaging);
    let mut traffic = Traffic::start(&deployment, 0.0, Numbers::Any);
    let recorder = Recorder::start(deployment.server.pid(), &[]);
    traffic.spare.iter_mut().for_each(Session::list_plans);
    let unused = diff(&recorder.stop());
    assert_eq!(counts(&unused), [0, 0, 0, 1], "{unused}");
    assert_eq!(unused["not_exercised"][0]["reason"], "the new trace has no call of get_invoice");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn one_wrong_reply_among_20_000_is_found() {
    let pace = Pace { traced: 20_000, ..BUSY };
    let run = Run::of(&REDIS_KEY, pace, Numbers::Disjoint, |sessions| {
        let [first, .., last] = sessions else { unreachable!() };
        first.get_first_invoice();
        last.get_first_invoice();
    });
    assert_eq!(run.truth.wrong.values().sum::<u64>(), 1);
    run.check(&REDIS_KEY);
    let (finding, users) = (alarms(&run.report).next().unwrap(), run.users());
    let involved = BTreeSet::from_iter(items(finding, "users").iter().map(Value::as_str));
    assert_eq!(involved, [users[0], users[users.len() - 1]].map(|row| row["user"].as_str()).into());
    assert_eq!(finding["count"], 1);
}

/// Its proportional set size.
fn megabytes(pid: u32) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let line = rollup.lines().find_map(|line| line.strip_prefix("Pss:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// It prints the figures as a benchmark does. The tables have ten minutes to fill, and the last two count.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_tracers_memory_is_level_after_ten_minutes() {
    const MINUTES: usize = 10;
    /// A walk of the heap takes memory for a moment, so a minute's figure is the least of its readings.
    const READINGS_A_MINUTE: u32 = 30;
    /// Two minutes are 36,000 requests, so this is exceeded if each leaves about 100 bytes behind.
    const MAX_GAIN_MB: f64 = 4.0;

    let _isolation = isolation::timing_sensitive();
    let deployment = Deployment::start(CORRECT.fault, BUSY.packaging);
    let traffic = Traffic::start(&deployment, BUSY.rate, Numbers::Any);
    traffic.await_replies(BUSY.warm_up);
    let recorder = Recorder::start(deployment.server.pid(), &[]);
    traffic.restart_counts();
    let read = |_| {
        thread::sleep(Duration::from_secs(60) / READINGS_A_MINUTE);
        megabytes(recorder.process.0.id())
    };
    let minutes = [(); MINUTES].map(|()| (0..READINGS_A_MINUTE).map(read).fold(f64::MAX, f64::min));
    let (truth, report) = (traffic.stop(), recorder.stop().json());
    let rate = truth.replies as f64 / (60 * MINUTES) as f64;
    println!("{rate:.0} requests a second. The tracer's MB in each minute: {minutes:.1?}");
    assert!(rate > 0.9 * BUSY.rate, "this machine is too slow for the test");
    assert!(minutes[MINUTES - 1] - minutes[MINUTES - 3] < MAX_GAIN_MB);
    assert_eq!((truth.wrong.len(), alarms(&report).count()), (0, 0));
}
