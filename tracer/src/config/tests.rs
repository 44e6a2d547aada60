use super::*;
use proptest::prelude::*;
use skillspy_testing::seeded;

const EXAMPLE: &str = "fail_on = 'HIGH'\nuser_from = 'header:X-Org'\n[handle_ages]\n'*' = '15M'\n[severity]\nspy-handle-002 = 'Low'\n\
        [[workflow]]\nsteps = ['a', 'b']\n[[silence]]\nrule = 'sa-skl-mem-004'\nreason = 'known'\n";

#[test]
fn reads_a_file_as_people_save_it() {
    let config = Config::parse(&format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"))).unwrap();
    assert_eq!(
        (config.fail_on, config.policy.max_age("any")),
        (Some(Severity::High), Some(900_000_000_000))
    );
    assert_eq!(
        (config.policy.severities, config.policy.silences[0].rule),
        (vec![("SPY-HANDLE-002", Severity::Low)], "SA-SKL-MEM-004")
    );
}

#[test]
fn names_the_line_and_the_nearest_valid_word() {
    for (right, wrong, message) in [
        ("user_from", "users_from", "line 2: unknown key `users_from`. Did you mean `user_from`?"),
        ("steps", "stesp", "line 8: unknown key `stesp`. Did you mean `steps`?"),
        (
            "mem-004",
            "mem-04",
            "line 10: unknown rule `sa-skl-mem-04`. Did you mean `SA-SKL-MEM-004`?",
        ),
        ("15M", "15 minuts", "line 4: unknown duration `15 minuts`. Did you mean `15minutes`?"),
        ("HIGH", "hihg", "line 1: unknown severity `hihg`. Did you mean `high`?"),
        ("reason = 'known'", "", "line 9: this must be a silence with a `reason`"),
    ] {
        assert_eq!(Config::parse(&EXAMPLE.replace(right, wrong)).unwrap_err(), message);
    }
}

#[test]
fn gaps_are_accepted_by_their_codes() {
    let accepted =
        Config::parse("accept_gaps = ['Lost-Events', 'http2']").unwrap().policy.accept_gaps;
    assert_eq!(accepted, [GapCode::LostEvents, GapCode::Http2]);
    assert_eq!(
        Config::parse("accept_gaps = ['lost_event']").unwrap_err(),
        "line 1: unknown gap `lost_event`. Did you mean `lost-events`?"
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_damage_is_read_or_refused_with_a_line(at in 0..EXAMPLE.len(), noise in "[\\[\\]'=\n.é0-9a-z]{0,4}") {
        let damaged = format!("{}{noise}{}", &EXAMPLE[..at], &EXAMPLE[at + 1..]);
        prop_assert!(Config::parse(&damaged).err().is_none_or(|message| message.starts_with("line ")));
    }
}

fn refusal(source: &str) -> String {
    Config::parse(source).unwrap_err()
}

#[test]
fn the_documented_example_is_valid() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/config.md");
    let page = std::fs::read_to_string(page).unwrap();
    let example = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let config = Config::parse(example).unwrap();
    assert_eq!(config.sessions, ["visit"]);
    assert_eq!(config.policy.logins, ["enter"]);
    assert_eq!(config.policy.shared_state, ["leaderboard"]);
    assert_eq!(config.policy.silences[0].state.as_deref(), Some("metrics.samples"));
}

#[test]
fn one_item_needs_no_brackets() {
    let source = "private_tools = 'me'\n[workflow]\nname = 'order'\nsteps = ['pay', 'ship']";
    let policy = Config::parse(source).unwrap().policy;
    assert_eq!(policy.private_tools, ["me"]);
    assert_eq!(policy.workflows[0].steps, ["pay", "ship"]);
}

#[test]
fn a_value_of_the_wrong_type_is_refused_with_the_right_one() {
    for (source, message) in [
        ("logins = 7", "line 1: this must be a string in quotes"),
        ("logins = [['a']]", "line 1: this must be a string in quotes"),
        ("\nfail_on = true", "line 2: this must be a string in quotes"),
        ("severity = 'high'", "line 1: this must be a table"),
        ("silence = [['a']]", "line 1: this must be a table"),
        ("workflow = 1", "line 1: this must be a table"),
        ("[handle_ages]\npay = 15", "line 2: this must be a time in quotes, such as \"15m\""),
    ] {
        assert_eq!(refusal(source), message, "{source}");
    }
}

#[test]
fn an_error_in_a_list_names_the_line_of_its_item() {
    assert_eq!(
        refusal("accept_gaps = [\n  'http2',\n  'lost_event',\n]"),
        "line 3: unknown gap `lost_event`. Did you mean `lost-events`?"
    );
    assert_eq!(
        refusal("[[workflow]]\nsteps = ['a', 'b']\n[[workflow]]\nsteps = 'a'"),
        "line 3: this must be a workflow with at least two `steps`"
    );
}

#[test]
fn a_silence_needs_a_rule_and_a_reason_that_is_not_blank() {
    assert_eq!(
        refusal("[[silence]]\nreason = 'a'"),
        "line 1: this must be a silence with a `rule`"
    );
    assert_eq!(
        refusal("[[silence]]\nrule = 'SA-SKL-MEM-004'\nreason = ' '"),
        "line 1: this must be a silence with a `reason`"
    );
}

#[test]
fn a_key_that_looks_like_an_error_message_is_quoted_whole() {
    let message = refusal("'a`, expected `b' = 1");
    assert!(message.starts_with("line 1: unknown key `a`, expected `b`. Did you"), "{message}");
}

#[test]
fn bad_syntax_is_refused_with_its_line() {
    let message = refusal("logins = 'a'\nfail_on = high");
    assert!(message.starts_with("line 2: this is not TOML: "), "{message}");
}
