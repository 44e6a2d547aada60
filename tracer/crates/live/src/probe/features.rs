//! Which of the BPF objects this kernel takes. It is asked, since a distribution's kernel may have
//! features that are much newer than its version.

use crate::arch;
use anyhow::{Result, ensure};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};

/// Set `SKILLSPY_NO_BPF_LOOP` to anything, and the object for kernels without that helper is loaded. It is
/// there so that the tests can cover that path on a new kernel.
const DISABLE: &str = "SKILLSPY_NO_BPF_LOOP";
const TOO_OLD: &str = "this kernel lacks BPF features of Linux 5.15, which the probes need. Use a newer \
    kernel, or add --no-probes, which shows state and memory without them";

/// If the question itself is refused, loading the programs will say why.
fn has(helper: BpfHelper) -> bool {
    is_helper_supported(ProgramType::KProbe, helper).unwrap_or(true)
}

pub fn require() -> Result<()> {
    let needed = [BpfHelper::BPF_FUNC_for_each_map_elem, BpfHelper::BPF_FUNC_get_attach_cookie];
    ensure!(needed.into_iter().all(has), TOO_OLD);
    Ok(())
}

pub fn has_loop_helper() -> bool {
    std::env::var_os(DISABLE).is_none() && has(BpfHelper::BPF_FUNC_loop)
}

pub fn object() -> &'static [u8] {
    if has_loop_helper() { arch::OBJECT } else { arch::OBJECT_WITHOUT_LOOP_HELPER }
}
