//! `skillspy check` on each build, with no traffic but its own.

use super::{deployment::Deployment, *};
use skillspy_tests::check::{Users, user};

const CALLS: &str = r#"
[[call]]
tool = "get_invoice"
arguments = { number = "INV-1001" }
[[call]]
tool = "get_customer"
arguments = { code = "C-101" }
[[call]]
tool = "issue_refund"
arguments = { number = "INV-1002" }
[[call]]
tool = "add_note"
arguments = { number = "INV-1001" }
"#;

fn check(build: &Build) {
    let _isolation = isolation::timing_sensitive();
    let deployment = Deployment::start(build.fault, Packaging::Stripped);
    // Two teammates who differ in their rights, and one user each of two other tenants.
    let all = items(&deployment.seeded, "users");
    let find = |tenant: usize, may_refund: bool| {
        let tenants =
            Vec::from_iter(BTreeSet::from_iter(all.iter().map(|row| row["tenant"].as_u64())));
        all.iter()
            .find(|row| row["tenant"].as_u64() == tenants[tenant] && row["mayRefund"] == may_refund)
            .unwrap()
    };
    let chosen = [
        ("odile", find(0, true)),
        ("pavel", find(1, true)),
        ("quinn", find(0, false)),
        ("rosa", find(2, false)),
    ];
    let users = chosen.map(|(name, row)| {
        user(name, &[("Authorization", format!("Bearer {}", row["key"].as_str().unwrap()))])
    });
    let (url, pid) = (
        format!("http://127.0.0.1:{}/mcp", deployment.server.port),
        deployment.server.pid().to_string(),
    );
    let users = Users::of(&(users.concat() + CALLS));
    let checked =
        users.check(&url, &["--pid", &pid, "--allow-all", "--format", "json", "-o", "check.spy"]);
    let (report, text) =
        (checked.json(), Recording::of(fs::read(users.file("check.spy")).unwrap()).report("text"));
    let rules = Vec::from_iter(alarms(&report).map(|finding| finding["rule"].as_str().unwrap()));
    assert_eq!(rules, Vec::from_iter(build.finding.map(|(rule, _)| rule)), "{text}");
    assert_eq!(
        (checked.status, &report["check"]["untested"]),
        (i32::from(build.finding.is_some()), &json!([])),
        "{text}"
    );
    assert!(
        build.finding.is_none_or(
            |(_, place)| alarms(&report).all(|finding| finding.to_string().contains(place))
        ),
        "{text}"
    );
}

macro_rules! each_build {
    ($($name:ident: $build:ident),*) => {$(
        #[test]
        #[ignore = "run `cargo xtask test-long`"]
        fn $name() { check(&$build); }
    )*};
}

each_build!(
    correct: CORRECT,
    redis_key: REDIS_KEY,
    lru_key: LRU_KEY,
    pooled_set: POOLED_SET,
    tenant_race: TENANT_RACE,
    permission_race: PERMISSION_RACE,
    random_token: RANDOM_TOKEN
);
