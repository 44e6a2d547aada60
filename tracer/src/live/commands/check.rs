//! The probes of `skillspy check --pid`.

use crate::{
    cli::{check::observer::Source, progress::Progress, signals::Signals},
    config::Config,
};
use anyhow::{Result, anyhow};
use skillspy_event::Header;
use skillspy_live::{
    target::{discovery, privileges},
    trace::{Interrupts, Options, ProcessTree, Ready},
};
use std::time::Duration;

const EVENT_TIMEOUT: Duration = Duration::from_millis(50);

/// Returns once the probes are on. Processes below it are traced too, since a cluster's workers serve its port.
pub fn attach(
    pid: u32,
    budget_percent: f64,
    config: &Config,
    signals: Signals,
) -> Result<(Header, Source)> {
    privileges::require_for_probes()
        .map_err(|error| anyhow!("{error}. Without --pid, `check` needs no privileges"))?;
    let _progress = Progress::spinner("reading the heap and loading the probes");
    let mut servers = discovery::resolve(pid)?;
    let options = Options {
        user_from: config.user_from.clone(),
        tenant_from: config.tenant_from.clone(),
        refusal_phrases: config.refusal_phrases.clone(),
        session_names: config.sessions.clone(),
        budget: (budget_percent < 100.0).then_some(budget_percent / 100.0),
        subprocesses: true,
        interrupts: Interrupts {
            stop: signals.stop.clone(),
            suspend: signals.suspend.clone(),
            ..Interrupts::default()
        },
        ..Options::default()
    };
    let ready = Ready::new(servers.remove(0).pid().get(), options)?;
    let (header, mut tree) = (ready.header.clone(), ProcessTree::start(ready, servers)?);
    let source = move || {
        if signals.should_suspend() {
            tree.paused(|| signals.suspend_this_process());
        }
        tree.next(EVENT_TIMEOUT)
    };
    Ok((header, Box::new(source)))
}
