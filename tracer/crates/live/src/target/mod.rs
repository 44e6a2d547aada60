//! The process to trace: who it is, and which Node it runs.

pub(crate) mod binary;
pub mod breakdown;
pub mod builtins;
pub mod cgroup;
mod code_mappings;
pub(crate) mod command_line;
pub mod container;
pub mod discovery;
pub mod elf;
pub mod files;
mod launch;
mod naming;
pub mod offspring;
pub mod presence;
pub mod privileges;
mod process;
pub(crate) mod sockets;
pub mod statistics;
mod stripped;
pub mod symbolizer;
pub mod threads;

pub use binary::Binary;
pub use code_mappings::Blindness;
pub use process::{Mapping, Process};

use anyhow::{Context, Result, anyhow};
use skillspy_event::TargetInfo;
use skillspy_heap::{
    source::ScriptCache,
    v8::{Constants, Heap, Layout, Memory},
};
use std::{path::PathBuf, sync::Arc};

const NODE_METADATA: &str = "_ZN4node11per_process8metadataE";
const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";

/// A running Node.js whose heap layout is known. Opening one changes nothing in it.
pub struct Target {
    pub process: Arc<Process>,
    pub binary: Binary,
    pub node_version: String,
    pub layout: Arc<Layout>,
}

impl Target {
    pub fn open(pid: u32) -> Result<Self> {
        let process = Process::open(pid)?;
        let binary = Binary::node(&process)?;

        let node_version = node_version(&process, &binary);
        let layout = read_layout(&binary).with_context(|| {
            let version = node_version.as_deref().unwrap_or("of an unknown version");
            format!("process {pid} runs Node {version}, which skillspy cannot read")
        })?;
        let node_version = node_version.unwrap_or_else(|| format!("{}.x", layout.node_major));
        Ok(Self { process: Arc::new(process), binary, node_version, layout: Arc::new(layout) })
    }

    pub fn info(&self) -> TargetInfo {
        let process = &self.process;
        let command = command_line::redact(&self.arguments(), |path| process.has_file(path));
        let host = Some(rustix::system::uname().nodename().to_string_lossy().into_owned());
        TargetInfo {
            pid: process.pid().get(),
            node: self.node_version.clone(),
            command,
            host,
            name: naming::skill_name(process, self.main_script().as_deref()),
            worker: None,
        }
    }

    fn arguments(&self) -> Vec<String> {
        launch::arguments(&self.process, &self.binary)
    }

    pub fn main_script(&self) -> Option<String> {
        launch::main_script(&self.process, &self.arguments())?.to_str().map(str::to_owned)
    }

    /// The working directory if the main script is inside it, and else that script's folder.
    pub fn root(&self) -> Option<String> {
        let script = PathBuf::from(self.main_script()?);
        let around = self
            .process
            .directory()
            .filter(|directory| script.starts_with(directory) && directory.parent().is_some());
        Some(around.as_deref().or(script.parent())?.to_str()?.trim_end_matches('/').to_owned())
    }

    /// The address of libc's `environ`, where `process.env` lives. An executable that uses it has it.
    pub fn environ(&self) -> Option<u64> {
        let is_it = |(name, _): &(&str, elf::Symbol)| {
            name.split('@').next().is_some_and(|name| name.ends_with("environ"))
        };
        let find = |binary: &Binary| {
            let mut names = ["environ", "__environ"].into_iter();
            let (_, symbol) =
                names.find_map(|name| binary.symbols.starting_with(name).find(is_it))?;
            Some(symbol.address.wrapping_add(binary.bias))
        };
        // A shared libnode's `node` has a copy of its own only if it uses it.
        find(&self.binary).or_else(|| find(&Binary::libc(&self.process)?))
    }

    pub fn script_cache(&self) -> Arc<ScriptCache> {
        Arc::new(ScriptCache::new(self.process.clone(), self.main_script().as_deref()))
    }

    pub fn heap(&self) -> Heap {
        Heap::new(self.process.clone(), self.layout.clone())
    }

    /// The error for when this build is not laid out as its version says.
    pub fn unreadable(&self, cause: &anyhow::Error) -> anyhow::Error {
        let pid = self.process.pid();
        let version = &self.node_version;
        if self.process.has_exited() {
            return anyhow!("process {pid} has exited");
        }
        anyhow!(
            "process {pid} runs a build of Node {version} that skillspy cannot read: {cause:#}. If \
             it is still starting or is short of memory, try again. Else use an official or Alpine build, or a newer skillspy"
        )
    }

    /// Why some probes would never fire, or would be dangerous.
    pub fn blindness(&self, presence: &mut presence::Presence) -> Result<Option<Blindness>> {
        code_mappings::check(&self.process, &self.binary, presence)
    }
}

/// Node's metadata starts with its version, a `std::string` that starts with its data pointer.
fn node_version(process: &Process, binary: &Binary) -> Option<String> {
    let metadata = binary.symbols.named(NODE_METADATA)?.address.wrapping_add(binary.bias);
    let mut pointer = [0; 8];
    let mut text = [0; 16];
    let read = process.read(metadata, &mut pointer)
        && process.read(u64::from_le_bytes(pointer), &mut text);
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit() || **byte == b'.');
    let version: String = digits.map(|&byte| char::from(byte)).collect();
    (read && version.split('.').count() == 3).then_some(version)
}

fn read_layout(binary: &Binary) -> Result<Layout> {
    let integer = |address| {
        // A constant that is zero lives in .bss, which has no bytes in the file.
        let bytes = binary.elf.bytes(address, 4).and_then(|bytes| bytes.try_into().ok());
        bytes.map_or(0, i32::from_le_bytes)
    };
    let version = |part: &str| {
        let symbol = binary.symbols.named(&format!("_ZN2v88internal7Version6{part}_E"));
        symbol.map(|symbol| integer(symbol.address)).context(
            "its binary is stripped of V8's symbols. Use an official or Alpine build of Node",
        )
    };
    let metadata = binary.symbols.starting_with("v8dbg_");
    let constants: Constants =
        metadata.map(|(name, symbol)| (name.to_owned(), integer(symbol.address))).collect();
    let sizes = binary.symbols.named(BYTECODE_SIZES);
    let sizes = sizes.and_then(|sizes| binary.elf.bytes(sizes.address, sizes.size));
    Layout::new((version("major")?, version("minor")?), &constants, sizes.unwrap_or_default())
}
