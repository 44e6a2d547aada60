//! One file of scenarios for each rule, and one for growth, which two rules share.

mod accumulator;
mod connection_state;
mod fixation;
mod foreign_handle;
mod growth;
mod logged_handle;
mod race;
mod random_id;
mod session_store;
mod shared_cache;
mod skipped_step;
mod stale_value;
mod undying_handle;
mod unplaced_data;
mod wrong_connection;
mod wrong_credential;

use skillspy_analysis::rules::RULES;
use std::{fs, path::Path};

/// A rule's file starts with its id. It expects that rule in one scenario, and no finding in another.
#[test]
fn every_rule_has_a_faulty_and_a_correct_scenario() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/findings/rules");
    let modules = include_str!("mod.rs")
        .lines()
        .filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
    let sources: Vec<String> = modules
        .map(|name| fs::read_to_string(folder.join(name).with_extension("rs")).unwrap())
        .collect();
    for id in RULES.iter().map(|rule| rule.id) {
        let source = sources.iter().find(|source| source.starts_with(&format!("//! {id}")));
        let source = source.unwrap_or_else(|| panic!("{id} has no file in {}", folder.display()));
        assert!(source.contains(&format!("\"{id} ")), "{id} has no faulty scenario");
        assert!(source.contains(".expect(&[])"), "{id} has no correct scenario");
    }
}
