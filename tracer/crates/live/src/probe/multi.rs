//! uprobe_multi links (Linux 6.6), which aya lacks. One link holds a whole group, and comes off in a
//! tenth of a second where a perf event for each probe takes seconds.

use super::syscall::{attributes, create};
use anyhow::{Context, Result, anyhow, ensure};
use aya_obj::{
    Object,
    generated::{
        BPF_EXIT, BPF_JMP, bpf_attach_type::BPF_TRACE_UPROBE_MULTI, bpf_attr, bpf_cmd,
        bpf_prog_type::BPF_PROG_TYPE_KPROBE,
    },
};
use std::{
    ffi::{CStr, CString},
    io,
    num::NonZeroU32,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

const VERIFIER_LOG_BYTES: usize = 1 << 16;
/// Set `SKILLSPY_NO_UPROBE_MULTI` to anything, and each probe is attached as a perf event of its own, as
/// it is before Linux 6.6. It is there so that the tests can cover that path on a new kernel.
const DISABLE: &str = "SKILLSPY_NO_UPROBE_MULTI";

/// The object, relocated against maps that aya has created.
pub struct Loader {
    object: Object,
    btf: OwnedFd,
}

impl Loader {
    /// `None` if the kernel has no such links.
    pub fn new(bytes: &[u8], maps: &[(String, RawFd)]) -> Result<Option<Self>> {
        if std::env::var_os(DISABLE).is_some() || !is_supported() {
            return Ok(None);
        }
        let mut object = Object::parse(bytes)?;
        let features = aya::features().btf().context("it has no BTF support")?;
        let types = object.fixup_and_sanitize_btf(features)?.context("no BTF")?.to_bytes();
        let definitions = std::mem::take(&mut object.maps);
        let sections = object.functions.keys().map(|(section, _)| *section).collect();
        let descriptors = maps.iter().filter_map(|(name, descriptor)| {
            Some((name.as_str(), *descriptor, definitions.get(name)?))
        });
        object.relocate_maps(descriptors, &sections)?;
        object.relocate_calls(&sections)?;

        let mut load = attributes();
        load.__bindgen_anon_7.btf = types.as_ptr() as u64;
        load.__bindgen_anon_7.btf_size = types.len() as u32;
        // SAFETY: `types` outlives the call.
        let btf = unsafe { create(bpf_cmd::BPF_BTF_LOAD, &mut load) }.context("loading BTF")?;
        Ok(Some(Self { object, btf }))
    }

    pub fn load(&self, name: &str) -> Result<OwnedFd> {
        let program = self.object.programs.get(name).context("no such program")?;
        let function = self.object.functions.get(&program.function_key()).context("no code")?;
        let code = &function.instructions;
        let infos = function.func_info.func_info_bytes();
        let mut load = program_attributes(code.as_ptr() as u64, code.len(), &self.object.license);
        load.__bindgen_anon_3.prog_btf_fd = self.btf.as_raw_fd() as u32;
        load.__bindgen_anon_3.func_info = infos.as_ptr() as u64;
        load.__bindgen_anon_3.func_info_rec_size = function.func_info_rec_size as u32;
        load.__bindgen_anon_3.func_info_cnt = (infos.len() / function.func_info_rec_size) as u32;
        // SAFETY: the code, the infos and the licence outlive the call.
        let error = match unsafe { create(bpf_cmd::BPF_PROG_LOAD, &mut load) } {
            Ok(descriptor) => return Ok(descriptor),
            Err(error) => error,
        };

        // Logging slows the verifier, so it is asked why only after it has said no.
        let mut log = vec![0u8; VERIFIER_LOG_BYTES];
        load.__bindgen_anon_3.log_level = 1;
        load.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
        load.__bindgen_anon_3.log_size = log.len() as u32;
        // SAFETY: as above, and the log has the size given.
        unsafe { create(bpf_cmd::BPF_PROG_LOAD, &mut load) }.map_err(|_| {
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
            anyhow!("program {name}: {error}\n{log}")
        })
    }
}

/// Each point is an offset in the file, and a cookie.
pub fn attach(
    program: BorrowedFd,
    binary: &Path,
    pid: NonZeroU32,
    points: &[(u64, u64)],
) -> Result<OwnedFd> {
    ensure!(!points.is_empty(), "a group has no probes");
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = points.iter().copied().unzip();
    Ok(link(program, &CString::new(binary.as_os_str().as_bytes())?, pid, &offsets, &cookies)?)
}

fn link(
    program: BorrowedFd,
    path: &CStr,
    pid: NonZeroU32,
    offsets: &[u64],
    cookies: &[u64],
) -> io::Result<OwnedFd> {
    let mut link = attributes();
    link.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    link.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
    link.link_create.__bindgen_anon_3.uprobe_multi.path = path.as_ptr() as u64;
    link.link_create.__bindgen_anon_3.uprobe_multi.offsets = offsets.as_ptr() as u64;
    link.link_create.__bindgen_anon_3.uprobe_multi.cookies = cookies.as_ptr() as u64;
    link.link_create.__bindgen_anon_3.uprobe_multi.cnt = offsets.len().min(cookies.len()) as u32;
    link.link_create.__bindgen_anon_3.uprobe_multi.pid = pid.get();
    // SAFETY: the path and both arrays outlive the call, and the count is within each.
    unsafe { create(bpf_cmd::BPF_LINK_CREATE, &mut link) }
}

fn program_attributes(code: u64, length: usize, license: &CStr) -> bpf_attr {
    let mut load = attributes();
    load.__bindgen_anon_3.prog_type = BPF_PROG_TYPE_KPROBE as u32;
    load.__bindgen_anon_3.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
    load.__bindgen_anon_3.insns = code;
    load.__bindgen_anon_3.insn_cnt = length as u32;
    load.__bindgen_anon_3.license = license.as_ptr() as u64;
    load
}

/// A kernel that knows these links gets as far as refusing a folder as the binary.
fn is_supported() -> bool {
    const MOVE_ZERO_TO_R0: u64 = 0xb7;
    let code = [MOVE_ZERO_TO_R0, u64::from(BPF_JMP | BPF_EXIT)];
    let mut load = program_attributes(code.as_ptr() as u64, code.len(), c"Dual MIT/GPL");
    // SAFETY: the code and the licence outlive the call.
    let program = unsafe { create(bpf_cmd::BPF_PROG_LOAD, &mut load) };
    let (Ok(program), Some(own_pid)) = (program, NonZeroU32::new(std::process::id())) else {
        return false;
    };
    let refusal = link(program.as_fd(), c"/", own_pid, &[0], &[0]).err();
    refusal.and_then(|error| error.raw_os_error()) == Some(libc::EBADF)
}
