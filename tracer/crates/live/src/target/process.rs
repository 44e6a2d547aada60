//! A process, as /proc and `process_vm_readv` show it. Nothing here can stop or change it.

use super::privileges;
use crate::wait;
use anyhow::{Result, anyhow, bail, ensure};
use procfs::{
    FromRead,
    process::{MMPermissions, MMapPath, MemoryMaps, StatM, Status},
};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};
use skillspy_heap::v8::Memory;
use std::{
    fs, io,
    num::NonZeroU32,
    ops::Range,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileExt,
    },
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

/// A handle on one process, which stays with it if its PID is reused.
pub struct Process {
    /// Never 0, which to the kernel's probes would mean every process.
    pid: NonZeroU32,
    /// Tells of this process's exit even if another one takes its number.
    pidfd: OwnedFd,
    /// An open `/proc/PID/maps` stays with the address space that it was opened on.
    first_maps: Option<fs::File>,
    is_replaced: AtomicBool,
}

/// A line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    pub writable: bool,
    pub executable: bool,
    /// `None` for anonymous memory.
    pub path: Option<PathBuf>,
}

impl Mapping {
    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end).contains(&address)
    }

    pub fn file_name(&self) -> &str {
        self.path.as_deref().and_then(|path| path.file_name()?.to_str()).unwrap_or_default()
    }
}

impl Process {
    pub fn open(pid: u32) -> Result<Self> {
        let missing = || anyhow!("there is no process {pid}. Find the PID with `skillspy ps`");
        let number = NonZeroU32::new(pid).ok_or_else(missing)?;
        let raw = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or_else(missing)?;
        let own = fs::read_link("/proc/self").ok();
        ensure!(
            own.is_some_and(|own| own.as_os_str() == &*std::process::id().to_string()),
            "/proc is not that of skillspy's PID namespace. Mount its own, as `unshare --mount-proc` does"
        );
        if let Ok(status) = Status::from_file(format!("/proc/{pid}/status"))
            && status.tgid != status.pid
        {
            bail!("{pid} is a thread. Give the PID of its process, {}", status.tgid);
        }
        let process = match pidfd_open(raw, PidfdFlags::empty()) {
            Ok(pidfd) => Self {
                pid: number,
                pidfd,
                first_maps: fs::File::open(format!("/proc/{pid}/maps")).ok(),
                is_replaced: AtomicBool::new(false),
            },
            Err(Errno::SRCH | Errno::INVAL) => return Err(missing()),
            Err(error) => bail!(
                "this kernel refuses pidfd_open ({error}). skillspy needs Linux 5.15 or later, \
                 and no seccomp filter against that call"
            ),
        };
        if process.has_exited() {
            bail!("process {pid} has already exited. Find a live one with `skillspy ps`");
        }
        Ok(process)
    }

    pub fn pid(&self) -> NonZeroU32 {
        self.pid
    }

    pub fn has_exited(&self) -> bool {
        wait::until_readable([self.as_fd()], Duration::ZERO) == [true]
    }

    /// Whether it has called `execve` since it was opened, even on the same binary.
    pub fn has_replaced_itself(&self) -> bool {
        let is_empty = |maps: &fs::File| maps.read_at(&mut [0], 0).is_ok_and(|length| length == 0);
        // At an exit the address space goes too, and no other takes its place.
        let is_seen = self.first_maps.as_ref().is_some_and(is_empty) && self.rss_bytes().is_some();
        self.is_replaced.fetch_or(is_seen, Ordering::Relaxed) || is_seen
    }

    pub fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    pub fn executable(&self) -> Result<PathBuf> {
        fs::read_link(self.proc_path("exe")).map_err(|error| self.explain(error))
    }

    pub fn arguments(&self) -> Vec<String> {
        let bytes = fs::read(self.proc_path("cmdline")).unwrap_or_default();
        let arguments = bytes.split(|&byte| byte == 0).filter(|argument| !argument.is_empty());
        arguments.map(|argument| String::from_utf8_lossy(argument).into_owned()).collect()
    }

    /// A variable of the environment that it was started with. `None` also for an empty one.
    pub fn variable(&self, name: &str) -> Option<String> {
        let environment = fs::read(self.proc_path("environ")).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value = variables
            .find_map(|variable| variable.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        (!value.is_empty()).then(|| String::from_utf8_lossy(value).into_owned())
    }

    /// The CPU time of all its threads. Unlike a perf counter's, reading this clock interrupts none of them.
    pub fn cpu_ns(&self) -> Option<u64> {
        const SCHEDULER_CLOCK: i32 = 2;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let clock = !(self.pid.get() as i32) << 3 | SCHEDULER_CLOCK;
        // SAFETY: `time` is ours to write.
        let is_read = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
        is_read.then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    pub fn rss_bytes(&self) -> Option<u64> {
        Some(self.resident()?.0)
    }

    /// All resident bytes, and those that are mapped from files. `None` once it has begun to exit.
    pub fn resident(&self) -> Option<(u64, u64)> {
        let pages =
            StatM::from_file(self.proc_path("statm")).ok().filter(|pages| pages.resident > 0)?;
        Some((pages.resident * procfs::page_size(), pages.shared * procfs::page_size()))
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let text = fs::read(self.proc_path("maps")).map_err(|error| self.explain(error))?;
        let maps = MemoryMaps::from_read(String::from_utf8_lossy(&text).as_bytes())?;
        let mappings = maps.into_iter().map(|map| Mapping {
            start: map.address.0,
            end: map.address.1,
            offset: map.offset,
            device: rustix::fs::makedev(map.dev.0 as u32, map.dev.1 as u32),
            inode: map.inode,
            writable: map.perms.contains(MMPermissions::WRITE),
            executable: map.perms.contains(MMPermissions::EXECUTE),
            path: match map.pathname {
                MMapPath::Path(path) => Some(path),
                MMapPath::Vdso => Some("[vdso]".into()),
                _ => None,
            },
        });
        Ok(mappings.collect())
    }

    pub fn check_readable(&self, address: u64) -> Result<()> {
        self.read_exactly(address, &mut [0]).map_err(|error| self.explain(error))
    }

    /// Turns a failure to look at the process into its cause and fix.
    pub fn explain(&self, error: io::Error) -> anyhow::Error {
        let pid = self.pid;
        match error.kind() {
            _ if self.has_exited() => anyhow!("process {pid} has exited"),
            io::ErrorKind::PermissionDenied => privileges::cannot_read(pid.get()),
            io::ErrorKind::NotFound => {
                anyhow!("process {pid} is not Node.js: it has no executable. Check the PID")
            }
            _ => anyhow!("cannot read process {pid}: {error}"),
        }
    }

    fn read_exactly(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: into.len() };
        // SAFETY: `local` is a buffer that we may write, and the kernel checks `remote`.
        let read =
            unsafe { libc::process_vm_readv(self.pid.get() as i32, &local, 1, &remote, 1, 0) };
        match usize::try_from(read) {
            Ok(read) if read == into.len() => Ok(()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}

/// The descriptor is readable once the process has exited.
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Memory for Process {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.read_exactly(address, into).is_ok()
    }

    fn data_regions(&self) -> Vec<Range<u64>> {
        let mappings = self.mappings().unwrap_or_default().into_iter();
        let data = mappings.filter(|map| map.path.is_none() && map.writable && !map.executable);
        data.map(|map| map.start..map.end).collect()
    }
}
