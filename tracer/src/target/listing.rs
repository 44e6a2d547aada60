//! The Node processes that can be seen from here.

use super::{Target, command_line, points, presence::Presence};
use procfs::{
    net::TcpState,
    process::{FDTarget, MMapPath, Process},
};
use serde::Serialize;
use std::{collections::BTreeSet, fs, path::Path};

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

fn is_named_node(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let version = name.trim_end_matches(" (deleted)").strip_prefix("node");
    version.is_some_and(|rest| {
        rest == "js" || !rest.contains(|letter: char| letter.is_alphabetic() && letter != 'v')
    })
}

/// By what anyone may read, and by what only its owner may. Opening it as a target settles it.
fn may_be_node(process: &Process) -> bool {
    let has_thread = |name: &str| {
        let mut threads = process.tasks().into_iter().flatten().flatten().take(8);
        threads.any(|thread| thread.stat().is_ok_and(|stat| stat.comm.contains(name)))
    };
    let has_libnode = || {
        let mut maps = process.maps().into_iter().flatten();
        maps.any(|map| matches!(map.pathname, MMapPath::Path(path) if path.to_string_lossy().contains("/libnode.so")))
    };
    let program = process.exe().ok().or_else(|| process.cmdline().ok()?.first().map(Into::into));
    program.is_some_and(|path| is_named_node(&path)) || has_thread("V8Worker") || has_libnode()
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

fn ports(process: &Process) -> BTreeSet<u16> {
    let descriptors = process.fd().into_iter().flatten().flatten();
    let own: BTreeSet<u64> = descriptors
        .filter_map(|fd| if let FDTarget::Socket(inode) = fd.target { Some(inode) } else { None })
        .collect();
    let sockets = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
    sockets
        .filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode))
        .map(|socket| socket.local_address.port())
        .collect()
}

/// Reads a few words of its memory, and changes nothing. `None` if it has exited.
pub fn examine(listed: &Process) -> Option<Candidate> {
    let pid = listed.pid as u32;
    let process = super::Process::open(pid).ok()?;
    let opened = Target::open(pid).and_then(|target| {
        points::derive(&target.binary, &target.layout)
            .map_err(|error| target.unreadable(&error))?;
        Ok((target.blindness(&Presence::of(&target))?, target.node_version))
    });
    let (node, reason) = match &opened {
        Ok((blindness, node)) => {
            (Some(node.clone()), blindness.map(|blindness| blindness.explanation().to_owned()))
        }
        Err(error) => (None, Some(format!("{error:#}"))),
    };
    Some(Candidate {
        pid,
        user: user_name(listed.uid().ok()?),
        node,
        rss_bytes: process.rss_bytes(),
        ports: ports(listed),
        command: command_line::redact(&process.arguments(), |path| process.has_file(path)),
        traceable: opened.is_ok(),
        reason,
    })
}
