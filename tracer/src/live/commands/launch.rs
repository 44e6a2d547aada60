//! `record -- COMMAND`: starts a command, and passes on its input, its signals and its exit status.

use super::selection::Servers;
use crate::{cli::signals::Signals, runtime};
use anyhow::{Context, Result, anyhow, bail};
use nix::unistd::{Gid, Uid, User, getgrouplist, setgid, setgroups, setuid};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::{backend::SignalDelivery, exfiltrator::WithRawSiginfo},
};
use skillspy_live::target::discovery;
use std::{
    env,
    ffi::{CString, OsString},
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::FileTypeExt,
            net::UnixStream,
            process::{CommandExt, ExitStatusExt},
        },
    },
    process::{Child, Command, ExitCode, Stdio},
    thread,
    time::{Duration, Instant},
};
use tokio::{
    signal::unix::{self as unix_signal, SignalKind},
    sync::oneshot,
    task, time,
};

const FORWARDED: [i32; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];
/// The search for the server is frequent while the client's input is held back, and rare after that.
const POLL_WHILE_HOLDING: Duration = Duration::from_millis(20);
const POLL_AFTER_RELEASE: Duration = Duration::from_millis(200);
/// The client's first request waits for the probes, but only this long if no Node has started.
const HOLD_WITHOUT_NODE: Duration = Duration::from_secs(2);
/// It never waits longer than this, since the client would give up.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// A Node that does not listen is taken to have loaded its code once it has been idle this long.
const IDLE_AFTER_LOADING: Duration = Duration::from_secs(1);
/// One that stays busy is traced all the same after this long.
const STARTUP_LIMIT: Duration = Duration::from_secs(5);

/// A command that skillspy has started.
pub struct Launch {
    /// Only `finish` reaps it, so until then its PID cannot go to another process.
    child: Child,
    /// These are interrupted when the command has exited.
    pub signals: Signals,
    /// The command's input is held back until this is dropped.
    hold: Option<oneshot::Sender<()>>,
}

/// A Node process that may be the server.
struct Candidate {
    pid: u32,
    first_seen: Instant,
    cpu_ns: Option<u64>,
    last_ran: Instant,
}

impl Candidate {
    fn new(pid: u32, now: Instant) -> Self {
        Self { pid, first_seen: now, cpu_ns: None, last_ran: now }
    }

    /// Takes a new reading of its CPU time.
    fn has_loaded(&mut self, cpu_ns: Option<u64>, now: Instant) -> bool {
        if cpu_ns != self.cpu_ns {
            self.cpu_ns = cpu_ns;
            self.last_ran = now;
        }
        now - self.last_ran >= IDLE_AFTER_LOADING || now - self.first_seen >= STARTUP_LIMIT
    }
}

/// Catches the signals for the command. It uses signal-hook, since tokio does not say who sent one.
struct Forwarder {
    caught: SignalDelivery<UnixStream, WithRawSiginfo>,
    /// The signal handler writes a byte to this socket.
    wakeups: tokio::net::UnixStream,
}

impl Forwarder {
    fn new() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        read.set_nonblocking(true)?;
        let wakeups = tokio::net::UnixStream::from_std(read.try_clone()?)?;
        Ok(Self {
            caught: SignalDelivery::with_pipe(read, write, WithRawSiginfo, FORWARDED)?,
            wakeups,
        })
    }

    async fn forward_to(mut self, pid: Pid) {
        while self.wakeups.readable().await.is_ok() {
            // Only a read that finds nothing makes tokio wait for the socket again.
            let _ = self.wakeups.try_read(&mut [0; 64]);
            for info in self.caught.pending() {
                // What the terminal sends comes from the kernel, and has reached the command too.
                if info.si_code != libc::SI_KERNEL
                    && let Some(signal) = Signal::from_named_raw(info.si_signo)
                {
                    let _ = kill_process(pid, signal);
                }
            }
        }
    }
}

/// Unlike `tokio::process`, this does not reap the child.
async fn wait_for_exit(pid: Pid, mut child_signals: unix_signal::Signal) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
    while matches!(waitid(WaitId::Pid(pid), options), Ok(None)) {
        child_signals.recv().await;
    }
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
        for name in ["SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_COMMAND", "SUDO_HOME"] {
            command.env_remove(name);
        }
    }
    let drop_privileges = move || {
        rustix::thread::clear_ambient_capability_set()?;
        if let Some((uid, gid)) = caller {
            setgroups(&groups)?;
            setgid(gid)?;
            setuid(uid)?;
        }
        Ok(())
    };
    // SAFETY: it makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(drop_privileges) };
    Ok(())
}

/// `io::copy` would splice, which keeps the pipe locked while it waits for a socket. Async I/O would
/// make stdin non-blocking for the other processes that share it.
fn copy_input(mut from: File, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => to.write_all(&buffer[..length])?,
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
        let runtime = runtime::handle()?;
        let _context = runtime.enter();
        // All that can fail comes first, so that no command is left running after an error.
        let signals = Signals::catch_for_launch()?;
        let forwarder = Forwarder::new()?;
        let child_signals = unix_signal::signal(SignalKind::child())?;
        let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut child = command.spawn().map_err(|error| {
            anyhow!(
                "cannot start {}: {error}. sudo has a PATH of its own, so give the whole path",
                words[0].display()
            )
        })?;

        let (hold, released) = oneshot::channel();
        if let Some(pipe) = child.stdin.take() {
            runtime.spawn(async move {
                let _ = time::timeout(LONGEST_HOLD, released).await;
                task::spawn_blocking(move || copy_input(input, pipe));
            });
        }
        let pid = Pid::from_child(&child);
        runtime.spawn(forwarder.forward_to(pid));
        let on_exit = signals.clone();
        runtime.spawn(async move {
            wait_for_exit(pid, child_signals).await;
            on_exit.interrupt();
        });
        Ok(Self { child, signals, hold: Some(hold) })
    }

    /// Returns once a Node process has loaded its code, in the command or below it.
    pub fn await_server(&mut self) -> Result<Servers> {
        let started = Instant::now();
        let mut candidate: Option<Candidate> = None;
        while !self.signals.is_interrupted() {
            let found = discovery::servers(vec![self.child.id()]);
            if found.is_empty() && started.elapsed() >= HOLD_WITHOUT_NODE {
                self.release_input();
            }
            if let Some(process) = found.last()
                && !discovery::is_known_launcher(process)
            {
                let pid = process.pid().get();
                let now = Instant::now();
                candidate.take_if(|earlier| earlier.pid != pid);
                let candidate = candidate.get_or_insert(Candidate::new(pid, now));
                if candidate.has_loaded(process.cpu_ns(), now) || discovery::serves(process) {
                    return Ok(Servers::only(pid));
                }
            }
            thread::sleep(if self.hold.is_some() {
                POLL_WHILE_HOLDING
            } else {
                POLL_AFTER_RELEASE
            });
        }
        bail!("it ended before a Node server had started in it")
    }

    pub fn release_input(&mut self) {
        self.hold = None;
    }

    /// Waits for the command, and ends with the same status or signal.
    pub fn finish(mut self) -> Result<ExitCode> {
        let status = self.child.wait().context("cannot wait for the command")?;
        if let Some(signal) = status.signal() {
            // A core dump of the tracer would hold users' data.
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

#[test]
fn a_node_has_loaded_once_it_is_idle_or_has_run_for_long() {
    let start = Instant::now();
    let has_loaded = |readings: &[(u64, u64)]| {
        let mut candidate = Candidate::new(1, start);
        Vec::from_iter(readings.iter().map(|&(at_ms, cpu_ns)| {
            candidate.has_loaded(Some(cpu_ns), start + Duration::from_millis(at_ms))
        }))
    };
    assert_eq!(has_loaded(&[(0, 1), (900, 2), (1800, 2), (1900, 2)]), [false, false, false, true]);
    assert_eq!(has_loaded(&[(0, 1), (4900, 2), (5000, 3)]), [false, false, true]);
}
