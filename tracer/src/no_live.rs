//! Stands in for `live` on a Unix host that cannot trace, so that recordings can be read there.

pub mod commands {
    pub mod check {
        use crate::{
            cli::{check::observer::Source, signals::Signals},
            config::Config,
        };
        use anyhow::{Result, bail};
        use skillspy_event::Header;

        pub fn attach(_: u32, _: f64, _: &Config, _: Signals) -> Result<(Header, Source)> {
            bail!(
                "--pid needs Linux on x86-64 or arm64. Leave it out to check from the clients' side"
            )
        }
    }

    pub use super::{
        unsupported as agent, unsupported as demo, unsupported as doctor, unsupported as dump,
        unsupported as find, unsupported as ps, unsupported as record, unsupported as top,
    };
}

/// Only traces need the allocator to be tuned.
pub fn give_back_at_once() {}

/// A command that takes any arguments, and says why it cannot run.
pub mod unsupported {
    use anyhow::{Result, bail};
    use std::{ffi::OsString, process::ExitCode};

    #[derive(clap::Args)]
    pub struct Arguments {
        #[arg(hide = true, allow_hyphen_values = true)]
        ignored: Vec<OsString>,
    }

    pub fn run<A>(_arguments: &A) -> Result<ExitCode> {
        bail!(
            "this command needs Linux on x86-64 or arm64. `report`, `view`, `diff`, `whois`, `demo --replay` and `check` without --pid work here"
        )
    }
}

/// Where a file is written. Checking each link of a path takes Linux, so here root writes no file.
pub mod destination {
    use std::{
        fs::{File, Metadata},
        io,
        os::unix::fs::OpenOptionsExt,
        path::{Path, PathBuf},
    };
    use tempfile::NamedTempFile;

    pub struct Destination(PathBuf);

    /// Only root could give a file away.
    pub fn hand_over(_file: &File, _existing: Option<&Metadata>) {}

    impl Destination {
        pub fn of(path: &Path) -> io::Result<Self> {
            if rustix::process::geteuid().is_root() {
                return Err(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    "on this host, root writes only to stdout. Run the command as an ordinary user",
                ));
            }
            path.canonicalize().or_else(|_| std::path::absolute(path)).map(Self)
        }

        pub fn existing(&self) -> Option<Metadata> {
            self.0.metadata().ok()
        }

        pub fn open(&self, mode: u32) -> io::Result<File> {
            File::options().write(true).create(true).truncate(false).mode(mode).open(&self.0)
        }

        pub fn draft(&self) -> io::Result<NamedTempFile> {
            let folder = self.0.parent().unwrap_or(&self.0);
            tempfile::Builder::new().prefix(".skillspy").tempfile_in(folder)
        }

        pub fn replace_with(&self, draft: NamedTempFile) -> io::Result<File> {
            Ok(draft.persist(&self.0)?)
        }

        pub fn create_from(&self, draft: NamedTempFile) -> io::Result<File> {
            Ok(draft.persist_noclobber(&self.0)?)
        }
    }
}
