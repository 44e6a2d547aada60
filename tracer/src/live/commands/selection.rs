//! Which process a command is for.

use anyhow::{Result, bail};
use skillspy_live::target::{Process, container, discovery};

/// An error message names no more processes than this, to stay readable.
const MAX_LISTED: usize = 8;

#[derive(clap::Args)]
#[group(id = "selection", multiple = false)]
pub struct Selection {
    /// The Node process, or one above it such as npx, a shell or tini
    #[arg(short, long)]
    pid: Option<u32>,
    /// The container that it runs in, by its id or the start of that
    #[arg(long, value_name = "ID")]
    container: Option<String>,
}

/// The Node processes that a command is to trace.
pub struct Servers {
    pub first: u32,
    pub others: Vec<Process>,
}

impl Servers {
    pub fn only(pid: u32) -> Self {
        Self { first: pid, others: Vec::new() }
    }
}

impl Selection {
    pub fn is_given(&self) -> bool {
        self.pid.is_some() || self.container.is_some()
    }

    /// More than one server is an error unless `takes_all`.
    pub fn servers(&self, takes_all: bool) -> Result<Servers> {
        let (mut found, place) = match (self.pid, &self.container) {
            (Some(pid), _) => (discovery::resolve(pid)?, format!("process {pid}")),
            (None, Some(id)) => (container::servers(id)?, format!("container `{id}`")),
            (None, None) => {
                bail!("say which process with --pid or --container. `skillspy ps` lists them")
            }
        };
        if found.len() > 1 && !takes_all {
            let listed: Vec<String> =
                found.iter().take(MAX_LISTED).map(discovery::describe).collect();
            let more = if found.len() > MAX_LISTED { " and more" } else { "" };
            bail!(
                "{place} has {} Node processes: {}{more}. Give one's PID. With --subprocesses, `top` and `record` take them all",
                found.len(),
                listed.join(", ")
            );
        }
        Ok(Servers { first: found.remove(0).pid().get(), others: found })
    }

    pub fn server(&self) -> Result<u32> {
        Ok(self.servers(false)?.first)
    }
}
