//! `record -- COMMAND`: starts a command, and stands between it and its client without being noticed.

use super::signals::Signals;
use anyhow::{Context, Result, anyhow, bail};
use nix::unistd::{Gid, Uid, User, getgrouplist, setgid, setgroups, setuid};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::{SignalsInfo, exfiltrator::WithRawSiginfo},
};
use skillspy_live::target::{Process, finding};
use std::{
    env,
    ffi::{CString, OsString},
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::FileTypeExt,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command, ExitCode, Stdio},
    sync::mpsc::{Sender, channel},
    thread,
    time::{Duration, Instant},
};

const PASSED_ON: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The client's first request waits for the probes, but not for long where no Node has started, and
/// never for longer than a client would.
const HOLD_WITHOUT_NODE: Duration = Duration::from_secs(2);
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// A Node that does not listen is traced once it has not run for this long, or has lived for that.
const RESTING: Duration = Duration::from_millis(1000);
const STARTING: Duration = Duration::from_secs(5);

pub struct Launch {
    child: Child,
    /// Interrupted when the command has exited.
    pub signals: Signals,
    /// Its input is held back while this is.
    hold: Option<Sender<()>>,
}

/// Under sudo, a server must not get the privileges that only its tracer needs.
fn run_as_caller(command: &mut Command) -> Result<()> {
    let id = |name| env::var(name).ok()?.parse().ok();
    let caller = id("SUDO_UID")
        .filter(|_| Uid::effective().is_root())
        .map(|uid| (Uid::from_raw(uid), Gid::from_raw(id("SUDO_GID").unwrap_or(uid))));
    let mut groups = Vec::new();
    if let Some((uid, gid)) = caller {
        if let Some(user) = User::from_uid(uid).ok().flatten() {
            groups = getgrouplist(&CString::new(&*user.name)?, gid).unwrap_or_default();
            command.env("HOME", user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        ["SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_COMMAND", "SUDO_HOME"]
            .iter()
            .for_each(|name| _ = command.env_remove(name));
    }
    let drop_privileges = move || {
        rustix::thread::clear_ambient_capability_set()?;
        Ok(caller.map_or(Ok(()), |(uid, gid)| {
            setgroups(&groups).and(setgid(gid)).and_then(|()| setuid(uid))
        })?)
    };
    // SAFETY: it makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(drop_privileges) };
    Ok(())
}

/// Not `io::copy`, which splices, and keeps the pipe locked while it waits for a socket.
fn pump(mut from: File, mut to: impl Write) -> io::Result<()> {
    let mut piece = vec![0; 64 << 10];
    loop {
        match from.read(&mut piece) {
            Ok(0) => return Ok(()),
            Ok(length) => to.write_all(&piece[..length])?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = rustix::event::poll(
                    &mut [rustix::event::PollFd::new(&from, rustix::event::PollFlags::IN)],
                    None,
                );
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

impl Launch {
    pub fn start(words: &[OsString]) -> Result<Self> {
        let mut command = Command::new(&words[0]);
        run_as_caller(command.args(&words[1..]))?;
        let is_device = fs::metadata("/proc/self/fd/0")
            .ok()
            .is_none_or(|input| input.file_type().is_char_device());
        command.stdin(if is_device { Stdio::inherit() } else { Stdio::piped() });
        let (signals, mut incoming) =
            (Signals::beside_a_command()?, SignalsInfo::<WithRawSiginfo>::new(PASSED_ON)?);
        let mut child = command.spawn().map_err(|error| {
            anyhow!(
                "cannot start {}: {error}. sudo has a PATH of its own, so give the whole path",
                words[0].display()
            )
        })?;

        let (hold, released) = channel();
        if let Some(pipe) = child.stdin.take() {
            let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            thread::spawn(move || {
                let _ = released.recv_timeout(LONGEST_HOLD);
                pump(input, pipe)
            });
        }
        // Until `finish` reaps it, its PID is no one else's.
        let (pid, ended) = (Pid::from_child(&child), signals.clone());
        thread::spawn(move || {
            // What the terminal sends has reached the command too.
            for signal in incoming.forever().filter(|signal| signal.si_code != libc::SI_KERNEL) {
                let _ =
                    Signal::from_named_raw(signal.si_signo).map(|signal| kill_process(pid, signal));
            }
        });
        thread::spawn(move || {
            while waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
                .is_err_and(|error| error == rustix::io::Errno::INTR)
            {}
            ended.interrupt();
        });
        Ok(Self { child, signals, hold: Some(hold) })
    }

    /// Returns once a Node process has loaded its code, in the command or below it.
    pub fn await_server(&mut self) -> Result<(u32, Vec<Process>)> {
        let started = Instant::now();
        // Of the latest candidate: its PID, when it was first seen, its CPU clock, and when that last moved.
        let mut watched = (0, started, None, started);
        while !self.signals.is_interrupted() {
            let found = finding::servers(vec![self.child.id()]);
            if found.is_empty() && started.elapsed() >= HOLD_WITHOUT_NODE {
                self.release_input();
            }
            if let Some(candidate) =
                found.last().filter(|candidate| !finding::is_known_launcher(candidate))
            {
                let (pid, cpu_ns, now) =
                    (candidate.pid().get(), candidate.cpu_ns(), Instant::now());
                watched = (
                    pid,
                    if pid == watched.0 { watched.1 } else { now },
                    cpu_ns,
                    if cpu_ns == watched.2 { watched.3 } else { now },
                );
                if finding::serves(candidate)
                    || now - watched.3 >= RESTING
                    || now - watched.1 >= STARTING
                {
                    return Ok((pid, Vec::new()));
                }
            }
            thread::sleep(if self.hold.is_some() { POLL_INTERVAL } else { 10 * POLL_INTERVAL });
        }
        bail!("it ended before a Node server had started in it")
    }

    pub fn release_input(&mut self) {
        self.hold = None;
    }

    /// Waits for the command, and ends as it did.
    pub fn finish(mut self) -> Result<ExitCode> {
        let status = self.child.wait().context("cannot wait for the command")?;
        if let Some(signal) = status.signal() {
            // A core of the tracer's would hold users' data.
            let _ = rustix::process::set_dumpable_behavior(
                rustix::process::DumpableBehavior::NotDumpable,
            );
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
        Ok(ExitCode::from(
            status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8,
        ))
    }
}
