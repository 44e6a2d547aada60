//! The Node processes that can be seen from here.

use crate::probe::Plan;
use crate::target::{Target, binary::is_named_node, command_line, presence::Presence, sockets};
use procfs::process::{MMapPath, Process};
use serde::Serialize;
use std::{collections::BTreeSet, fs, path::PathBuf};

/// A process as `ps` lists it.
#[derive(Serialize)]
pub struct Candidate {
    pub pid: u32,
    pub user: String,
    pub node: Option<String>,
    pub rss_bytes: Option<u64>,
    /// TCP ports that it listens on.
    pub ports: BTreeSet<u16>,
    pub command: String,
    pub traceable: bool,
    /// Why it cannot be traced, or only in part.
    pub reason: Option<String>,
}

/// A guess from /proc, which works in part for other users' processes too. `examine` settles it.
fn may_be_node(process: &Process) -> bool {
    let has_thread = |name: &str| {
        let mut threads = process.tasks().into_iter().flatten().flatten().take(8);
        threads.any(|thread| thread.stat().is_ok_and(|stat| stat.comm.contains(name)))
    };
    let has_libnode = || {
        let mut maps = process.maps().into_iter().flatten();
        maps.any(|map| matches!(map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("/libnode.so")))
    };
    let program = process.exe().ok().or_else(|| process.cmdline().ok()?.first().map(PathBuf::from));
    let name = program.as_deref().and_then(|path| path.file_name()?.to_str()).unwrap_or_default();
    is_named_node(name) || matches!(name, "bun" | "deno") || has_thread("V8Worker") || has_libnode()
}

pub fn node_processes() -> Vec<Process> {
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter(may_be_node).collect()
}

fn user_name(uid: u32) -> String {
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&uid.to_string()));
    account.and_then(|line| line.split(':').next()).map_or(uid.to_string(), str::to_owned)
}

/// Reads a few words of its memory, and changes nothing. `None` if it has exited.
pub fn examine(listed: &Process) -> Option<Candidate> {
    let pid = listed.pid as u32;
    let process = crate::target::Process::open(pid).ok()?;
    let opened = Target::open(pid).and_then(|target| {
        let blindness = target
            .blindness(&mut Presence::of(&target))?
            .map(|blindness| blindness.explanation().to_owned());
        Ok((Plan::of(&target)?.blind_spot().map(|(_, text)| text).or(blindness), target.info()))
    });
    let (node, reason) = match &opened {
        Ok((limit, info)) => (Some(info.node.clone()), limit.clone()),
        Err(error) => (None, Some(format!("{error:#}"))),
    };
    Some(Candidate {
        pid,
        user: user_name(listed.uid().ok()?),
        node,
        rss_bytes: process.rss_bytes(),
        ports: sockets::ports(&process),
        command: opened.as_ref().map_or_else(
            |_| command_line::redact(&process.arguments(), |path| process.has_file(path)),
            |(_, info)| info.command.clone(),
        ),
        traceable: opened.is_ok(),
        reason,
    })
}
