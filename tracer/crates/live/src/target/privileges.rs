//! The capabilities that tracing takes. The uid says nothing about them, least of all in a container.

use anyhow::{Result, anyhow, bail};
use rustix::thread::{CapabilitySet, capabilities};

fn has(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

pub fn may_read_others() -> bool {
    has(CapabilitySet::SYS_PTRACE)
}

pub fn is_admin() -> bool {
    has(CapabilitySet::SYS_ADMIN)
}

pub fn require_for_probes() -> Result<()> {
    let needed = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")];
    let missing: Vec<&str> =
        needed.iter().filter(|(capability, _)| !has(*capability)).map(|pair| pair.1).collect();
    if missing.is_empty() || is_admin() {
        return Ok(());
    }
    bail!(
        "attaching probes needs {}, which this process lacks. Run it with sudo, or grant \
         CAP_BPF, CAP_PERFMON and CAP_SYS_PTRACE. `dump`, `find` and --no-probes need neither",
        missing.join(" and ")
    )
}

/// Names all that is missing at once, where reading the target has already failed for lack of one.
pub fn also_for_probes(error: anyhow::Error) -> anyhow::Error {
    let is_about_privileges = error.to_string().contains("CAP_SYS_PTRACE");
    require_for_probes().err().filter(|_| is_about_privileges).unwrap_or(error)
}

pub fn cannot_read(pid: u32) -> anyhow::Error {
    if !may_read_others() {
        return anyhow!(
            "reading process {pid} needs CAP_SYS_PTRACE, which this process lacks. Run it with \
             sudo, or grant that capability"
        );
    }
    anyhow!(
        "reading process {pid} is denied despite CAP_SYS_PTRACE. Grant CAP_DAC_READ_SEARCH too, \
         and check kernel.yama.ptrace_scope and any AppArmor or SELinux policy"
    )
}
