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
    let (own, Ok(listed)) = (inodes(process), process::Process::new(process.pid().get() as i32))
    else {
        return BTreeSet::new();
    };
    let sockets = [listed.tcp(), listed.tcp6()].into_iter().flatten().flatten();
    let listening =
        sockets.filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode));
    listening.map(|socket| socket.local_address.port()).collect()
}

pub fn listens(process: &Process) -> bool {
    let own = inodes(process);
    let on_a_path = || {
        let table = fs::read(process.proc_path("net/unix")).unwrap_or_default();
        String::from_utf8_lossy(&table).lines().any(|line| {
            let columns: Vec<&str> = line.split_whitespace().collect();
            matches!(columns[..], [_, _, _, ACCEPTS_CONNECTIONS, _, _, inode, ..] if inode.parse().is_ok_and(|inode| own.contains(&inode)))
        })
    };
    !own.is_empty() && (!ports(process).is_empty() || on_a_path())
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
