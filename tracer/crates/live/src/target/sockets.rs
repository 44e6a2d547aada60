//! Where a process takes its requests from, as its descriptors show.

use super::Process;
use procfs::{
    net::TcpState,
    process::{self, FDTarget},
};
use std::{collections::BTreeSet, fs};

const MAX_DESCRIPTORS: usize = 1 << 16;
/// In the flags of /proc/net/unix.
const ACCEPTS_CONNECTIONS: &str = "00010000";

fn descriptors(process: &Process) -> impl Iterator<Item = process::FDInfo> {
    let all = process::Process::new(process.pid().get() as i32).and_then(|process| process.fd());
    all.into_iter().flatten().flatten().take(MAX_DESCRIPTORS)
}

fn inodes(process: &Process) -> BTreeSet<u64> {
    descriptors(process)
        .filter_map(|fd| if let FDTarget::Socket(inode) = fd.target { Some(inode) } else { None })
        .collect()
}

/// The TCP ports that it listens on.
pub fn ports(process: &Process) -> BTreeSet<u16> {
    ports_among(process, &inodes(process))
}

fn ports_among(process: &Process, own: &BTreeSet<u64>) -> BTreeSet<u16> {
    let Ok(listed) = process::Process::new(process.pid().get() as i32) else {
        return BTreeSet::new();
    };
    let sockets = [listed.tcp(), listed.tcp6()].into_iter().flatten().flatten();
    let listening =
        sockets.filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode));
    listening.map(|socket| socket.local_address.port()).collect()
}

pub fn listens(process: &Process) -> bool {
    is_any_listening(process, &inodes(process))
}

/// Whether the event loop with this epoll descriptor waits on a listening socket.
pub fn accepts(process: &Process, epoll: u64) -> bool {
    let info =
        fs::read_to_string(process.proc_path(&format!("fdinfo/{epoll}"))).unwrap_or_default();
    let watched =
        info.lines().filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next());
    let sockets = watched.take(MAX_DESCRIPTORS).filter_map(|fd| {
        let link = fs::read_link(process.proc_path(&format!("fd/{fd}"))).ok()?;
        link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    });
    is_any_listening(process, &sockets.collect())
}

fn is_any_listening(process: &Process, own: &BTreeSet<u64>) -> bool {
    let on_a_path = || {
        let table = fs::read(process.proc_path("net/unix")).unwrap_or_default();
        String::from_utf8_lossy(&table).lines().any(|line| {
            let columns: Vec<&str> = line.split_whitespace().collect();
            matches!(columns[..], [_, _, _, ACCEPTS_CONNECTIONS, _, _, inode, ..] if inode.parse().is_ok_and(|inode| own.contains(&inode)))
        })
    };
    !own.is_empty() && (!ports_among(process, own).is_empty() || on_a_path())
}

/// Whether one of its event loops waits for stdin.
pub fn awaits_stdin(process: &Process) -> bool {
    let mut loops = descriptors(process)
        .filter(|fd| matches!(&fd.target, FDTarget::AnonInode(kind) if kind.contains("eventpoll")));
    loops.any(|fd| {
        let info =
            fs::read_to_string(process.proc_path(&format!("fdinfo/{}", fd.fd))).unwrap_or_default();
        info.lines().any(|line| line.split_whitespace().take(2).eq(["tfd:", "0"]))
    })
}
