//! Which process a command is for.

use anyhow::{Result, bail};
use skillspy_live::target::{Process, container, finding};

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

impl Selection {
    pub fn is_given(&self) -> bool {
        self.pid.is_some() || self.container.is_some()
    }

    /// The first server, and the others, which are an error unless `takes_all`.
    pub fn servers(&self, takes_all: bool) -> Result<(u32, Vec<Process>)> {
        let (mut found, place) = match (self.pid, &self.container) {
            (Some(pid), _) => (finding::resolve(pid)?, format!("process {pid}")),
            (None, Some(id)) => (container::servers(id)?, format!("container `{id}`")),
            (None, None) => {
                bail!("say which process with --pid or --container. `skillspy ps` lists them")
            }
        };
        if found.len() > 1 && !takes_all {
            let listed: Vec<String> =
                found.iter().take(MAX_LISTED).map(finding::describe).collect();
            let more = if found.len() > MAX_LISTED { " and more" } else { "" };
            bail!(
                "{place} has {} Node processes: {}{more}. Give one's PID. With --subprocesses, `top` and `record` take them all",
                found.len(),
                listed.join(", ")
            );
        }
        Ok((found.remove(0).pid().get(), found))
    }

    pub fn server(&self) -> Result<u32> {
        Ok(self.servers(false)?.0)
    }
}
