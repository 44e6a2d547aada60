//! Which processes the agent is to trace.

use super::cgroup_namespace::CgroupNamespace;
use anyhow::{Result, anyhow, ensure};
use regex_lite::Regex;
use std::fs;

const MOUNT: &str = "/sys/fs/cgroup";

/// A process is selected if, for each kind of pattern that is given, it matches one of them.
pub struct Selector {
    cgroups: Vec<Regex>,
    units: Vec<Regex>,
    commands: Vec<Regex>,
    namespace: Option<CgroupNamespace>,
}

fn with_wildcards(text: &str) -> String {
    text.split('*').map(regex_lite::escape).collect::<Vec<_>>().join("[^/]*")
}

/// Takes a path from the root, or a name at any depth. The cgroups below it match too.
fn cgroup_pattern(text: &str) -> String {
    let path = text
        .strip_prefix(MOUNT)
        .map_or(text, |inside| inside.strip_prefix("/unified").unwrap_or(inside));
    // From a cgroup namespace of its own, the agent sees others' paths start with `/..`.
    let start = if path.starts_with('/') { r"^(/\.\.)*" } else { "/" };
    format!("{start}{}(/|$)", with_wildcards(path.trim_end_matches('/')))
}

fn unit_pattern(text: &str) -> String {
    let has_type = [".service", ".scope", ".slice"].iter().any(|ending| text.ends_with(ending));
    format!("/{}{}(/|$)", with_wildcards(text), if has_type { "" } else { r"\.service" })
}

impl Selector {
    pub fn new(cgroups: &[String], units: &[String], commands: &[String]) -> Result<Self> {
        let all = || cgroups.iter().chain(units).chain(commands);
        ensure!(
            all().next().is_some(),
            "the agent has no default selector. Say which processes with --cgroup, --unit or --command"
        );
        ensure!(
            all().all(|text| !text.trim().is_empty()),
            "a selector is empty, and would take every process. Give it a value"
        );
        let compile = |texts: &[String], pattern: fn(&str) -> String| {
            let compiled = texts.iter().map(|text| Regex::new(&pattern(text)).map_err(|error| anyhow!("`{text}` is not a regular expression: {error}. Put \\ before ( [ + ? and the like")));
            compiled.collect::<Result<Vec<_>>>()
        };
        Ok(Self {
            cgroups: compile(cgroups, cgroup_pattern)?,
            units: compile(units, unit_pattern)?,
            commands: compile(commands, str::to_owned)?,
            namespace: CgroupNamespace::own(),
        })
    }

    /// Says why the selector may miss processes, if it may.
    pub fn warning(&self) -> Option<&'static str> {
        (self.namespace.is_none() && self.cgroups.len() + self.units.len() > 0).then_some(
            "the agent is in a cgroup namespace whose place it cannot find, so the names of cgroups above \
             its own match nothing. Share the host's PID namespace, or select by --command",
        )
    }

    pub fn matches(&self, pid: u32) -> bool {
        let groups =
            || self.namespace.as_ref().unwrap_or(&CgroupNamespace::default()).paths_of(pid);
        let command = || {
            vec![
                String::from_utf8_lossy(
                    &fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default(),
                )
                .trim_end_matches('\0')
                .replace('\0', " "),
            ]
        };
        let matches_any = |patterns: &[Regex], texts: &dyn Fn() -> Vec<String>| {
            patterns.is_empty()
                || texts().iter().any(|text| patterns.iter().any(|pattern| pattern.is_match(text)))
        };
        matches_any(&self.cgroups, &groups)
            && matches_any(&self.units, &groups)
            && matches_any(&self.commands, &command)
    }
}

#[test]
fn cgroups_and_units_are_matched_by_whole_names() {
    let matches_any = |pattern: String| {
        Regex::new(&pattern)
            .unwrap()
            .is_match("/../system.slice/system-skill.slice/skill@7.service/main")
    };
    for cgroup in [
        "/system.slice",
        "/sys/fs/cgroup/system.slice/",
        "system-skill.slice",
        "/system.slice/*/skill@*",
    ] {
        assert!(matches_any(cgroup_pattern(cgroup)), "{cgroup}");
    }
    assert!(
        ["/system", "/system-skill.slice", "skill"]
            .iter()
            .all(|cgroup| !matches_any(cgroup_pattern(cgroup)))
    );
    assert_eq!(
        ["skill@7", "skill@*.service", "system.slice", "skill", "kill@7"]
            .map(|unit| matches_any(unit_pattern(unit))),
        [true, true, true, false, false]
    );
}
