//! `skillspy demo` without `--replay`: a faulty skill and its users, as real processes under a real trace.

use super::{
    selection::Servers,
    session::{Session, Setup},
    top,
};
use crate::cli::{
    demo::{Arguments, print},
    progress::Progress,
    replay::KEPT_REQUESTS,
    say,
    signals::Signals,
    tui_loop,
};
use anyhow::{Context, Result, anyhow, ensure};
use skillspy_analysis::model::Model;
use skillspy_heap::v8::supported_majors;
use skillspy_live::target::privileges;
use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitCode, Stdio},
};

const FILES: [(&str, &str); 4] = [
    ("skill.mjs", include_str!("../../../demo/skill.mjs")),
    ("mcp.mjs", include_str!("../../../demo/mcp.mjs")),
    ("tools.mjs", include_str!("../../../demo/tools.mjs")),
    ("users.mjs", include_str!("../../../demo/users.mjs")),
];

/// A Node process that is killed when this is dropped. If skillspy is killed, it exits as its stdin closes.
struct Script(Child);

impl Script {
    fn start(node: &Path, folder: &Path, arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(node);
        command.arg(folder.join(arguments[0])).args(&arguments[1..]).env_remove("PORT");
        // In a group of its own, it outlives a Ctrl-C for long enough to be read one last time.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        command.spawn().map(Self).map_err(|error| {
            anyhow!(
                "cannot start {}: {error}. Install Node {}. If sudo hides yours, add \
                 --node \"$(command -v node)\"",
                node.display(),
                supported_majors()
            )
        })
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if !arguments.tracing.no_probes {
        privileges::require_for_probes()
            .map_err(|error| anyhow!("{error}. `skillspy demo --replay` needs none"))?;
    }
    let folder = tempfile::Builder::new().prefix("skillspy-demo").tempdir();
    let folder = folder.context("cannot make a temporary folder. Set TMPDIR to a writable one")?;
    FILES.iter().try_for_each(|(name, source)| fs::write(folder.path().join(name), source))?;

    let mut skill = Script::start(&arguments.node, folder.path(), &["skill.mjs"])?;
    let mut port = String::new();
    BufReader::new(skill.0.stdout.take().context("no stdout")?).read_line(&mut port)?;
    ensure!(
        port.trim().parse::<u16>().is_ok(),
        "the demo skill did not start. Give --node a Node {}",
        supported_majors()
    );
    let mut session = Session::start(
        Servers::only(skill.0.id()),
        Setup::of(&arguments.tracing)?
            .for_at_most((!tui_loop::has_terminal()).then_some(arguments.duration)),
        arguments.output.as_deref(),
        arguments.force,
        Signals::catch()?,
    )?;
    let _users = Script::start(&arguments.node, folder.path(), &["users.mjs", port.trim()])?;
    if tui_loop::has_terminal() {
        return top::show(session);
    }
    say(&format!("tracing the demo skill for {}", humantime::format_duration(arguments.duration)));
    session.announce();
    let progress = Progress::spinner("tracing");
    let mut model = Model::new(session.header().clone(), KEPT_REQUESTS);
    while let Some(events) = session.next_headless()? {
        for event in events {
            model.apply(event);
        }
    }
    drop(progress);
    print(&model, &session.config())
}
