//! The probes come off while the recording cannot be written.

use rustix::{
    fs::{CWD, Mode, OFlags, mkfifoat},
    process::Signal,
};
use skillspy_tests::{Process, server::Server, skillspy::command, wait_for};
use std::{
    fs::{self, File},
    io::Write,
    process::Stdio,
};

struct Blocked {
    server: Server,
    tracer: Process,
    _pipe: File,
}

/// Returns once the tracer waits in a write to a full pipe, with its probes on.
fn blocked(flags: &[&str]) -> Blocked {
    let (server, folder) = (Server::start("24", "basic.mjs", &[]), tempfile::tempdir().unwrap());
    let path = folder.path().join("pipe");
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let mut pipe = File::from(
        rustix::fs::open(&path, OFlags::RDWR | OFlags::NONBLOCK, Mode::empty()).unwrap(),
    );
    let mut record = command(&["record", "--pid", &server.pid().to_string(), "-o"]);
    let tracer = Process(record.arg(&path).args(flags).stderr(Stdio::null()).spawn().unwrap());
    wait_for("the probes", || (!server.breakpoints().is_empty()).then_some(()));
    while pipe.write(&[0]).is_ok() {}
    wait_for("the write to block", || {
        let call = fs::read_to_string(format!("/proc/{}/syscall", tracer.0.id())).unwrap();
        call.starts_with("1 ").then_some(())
    });
    Blocked { server, tracer, _pipe: pipe }
}

fn await_removal(run: &mut Blocked) {
    wait_for("the probes to go", || run.server.breakpoints().is_empty().then_some(()));
    assert!(run.tracer.0.try_wait().unwrap().is_none(), "the output was not blocked");
}

#[test]
fn a_signal_takes_the_probes_off_and_a_later_one_ends_the_tracer() {
    let mut run = blocked(&[]);
    run.tracer.signal(Signal::INT);
    await_removal(&mut run);
    wait_for("the tracer to end", || {
        run.tracer.signal(Signal::TERM);
        run.tracer.0.try_wait().unwrap()
    });
}

#[test]
fn ctrl_z_takes_them_off() {
    let mut run = blocked(&[]);
    run.tracer.signal(Signal::TSTP);
    await_removal(&mut run);
}

#[test]
fn the_duration_takes_them_off() {
    await_removal(&mut blocked(&["--duration", "5s"]));
}
