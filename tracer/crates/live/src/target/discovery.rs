//! From the PID that a user has at hand to the Node server that is meant.

use super::{Process, binary::runtime_of, command_line, sockets};
use anyhow::Result;
use procfs::process::all_processes;
use std::{collections::VecDeque, fs, path::Path};

/// Bounds the walk if a process forks without end.
const MAX_PROCESSES: usize = 4096;

pub(super) fn children(pid: u32) -> Vec<u32> {
    if !Path::new("/proc/thread-self/children").exists() {
        let all = all_processes().into_iter().flatten().flatten();
        let own = all.filter(|process| process.stat().is_ok_and(|stat| stat.ppid as u32 == pid));
        return own.map(|process| process.pid as u32).collect();
    }
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists
        .flat_map(|list| {
            list.split_whitespace().filter_map(|child| child.parse().ok()).collect::<Vec<_>>()
        })
        .collect()
}

/// Visits these processes, and the children of each for which `visit` returns true.
pub fn walk(roots: Vec<u32>, mut visit: impl FnMut(Process) -> bool) {
    let mut pending = VecDeque::from(roots);
    for _ in 0..MAX_PROCESSES {
        let Some(pid) = pending.pop_front() else { return };
        if pid != std::process::id() && Process::open(pid).is_ok_and(&mut visit) {
            pending.extend(children(pid));
        }
    }
}

pub fn walk_below(pid: u32, visit: impl FnMut(Process) -> bool) {
    walk(children(pid), visit);
}

/// Node, or what a user may take for it.
pub fn runs_javascript(process: &Process) -> bool {
    runtime_of(process).is_ok_and(|runtime| runtime.is_some())
}

pub fn is_known_launcher(process: &Process) -> bool {
    let arguments = process.arguments();
    // npm replaces its arguments with a title.
    let title = arguments.first().and_then(|first| first.split(' ').next());
    let script = command_line::operands(&arguments).next();
    let stem =
        |path: &str| Path::new(path).file_stem().and_then(|stem| stem.to_str()).map(str::to_owned);
    let is_named_so = title
        .into_iter()
        .chain(script)
        .filter_map(stem)
        .any(|name| command_line::LAUNCHERS.contains(&&*name));
    is_named_so || script.is_some_and(|script| script.ends_with("/tsx/dist/cli.mjs"))
}

/// Whether it listens for connections, or waits for input on stdin.
pub fn serves(process: &Process) -> bool {
    !is_known_launcher(process) && (sockets::listens(process) || sockets::awaits_stdin(process))
}

/// The topmost JavaScript processes among these and below them, without those that only start others.
pub fn servers(roots: Vec<u32>) -> Vec<Process> {
    let mut serving = Vec::new();
    let mut others = Vec::new();
    let mut launchers = Vec::new();
    walk(roots, |process| {
        if !runs_javascript(&process) {
            return true;
        }
        let is_server = serves(&process);
        match is_server {
            true => serving.push(process),
            false if is_known_launcher(&process) => launchers.push(process),
            false => others.push(process),
        }
        !is_server
    });
    [serving, others, launchers].into_iter().find(|found| !found.is_empty()).unwrap_or_default()
}

/// The servers that a PID stands for. If there is none, it gives the process itself, and opening
/// that says why it cannot be traced.
pub fn resolve(pid: u32) -> Result<Vec<Process>> {
    let own = Process::open(pid)?;
    let found = servers(vec![pid]);
    // The user means the Node process that they name, unless a server is below it.
    let is_meant = runs_javascript(&own) && !is_known_launcher(&own) && !found.iter().any(serves);
    Ok(if found.is_empty() || is_meant { vec![own] } else { found })
}

pub fn describe(process: &Process) -> String {
    let command = command_line::redact(&process.arguments(), |path| process.has_file(path));
    format!("{} ({command})", process.pid())
}
