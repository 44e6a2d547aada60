//! The process to trace: who it is, which Node it runs, and where to probe it.

mod code_mappings;
mod command_line;
pub mod elf;
pub mod listing;
pub mod points;
pub mod presence;
pub mod privileges;
mod process;
pub mod symbolizer;
pub mod x86;

pub use code_mappings::Blindness;
pub use process::{Mapping, Process};

use crate::{
    event::TargetInfo,
    v8::{Constants, Heap, Layout, Memory},
};
use anyhow::{Context, Result, anyhow, bail};
use elf::{Elf, Symbols};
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

/// The file that holds Node and V8: the executable, or libnode.
pub struct Binary {
    /// A path that opens it from here, also when the target is in a container.
    pub path: PathBuf,
    /// Its first mapping.
    pub mapping: Mapping,
    pub elf: Elf,
    pub symbols: Symbols,
    /// What the loader added to its addresses.
    pub bias: u64,
}

impl Target {
    pub fn open(pid: u32) -> Result<Self> {
        let process = Process::open(pid)?;
        let binary = Binary::of(&process)?;
        process.check_readable(binary.mapping.start)?;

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
        let command = command_line::redact(&process.arguments(), |path| process.has_file(path));
        TargetInfo { pid: process.pid().get(), node: self.node_version.clone(), command }
    }

    /// The first argument that is a file, with links resolved as Node resolves them.
    pub fn main_script(&self) -> Option<String> {
        let arguments = self.process.arguments();
        let script = arguments.iter().skip(1).find(|argument| self.process.has_file(argument))?;
        let directory = std::fs::read_link(self.process.proc_path("cwd")).ok()?;
        let mut path = directory.join(script);
        // npx starts a link in node_modules/.bin.
        if let Ok(link) = std::fs::read_link(self.process.in_root(&path)) {
            path = path.parent()?.join(link);
        }
        let mut plain = PathBuf::new();
        for part in path.components() {
            if part == std::path::Component::ParentDir {
                plain.pop();
            } else {
                plain.push(part);
            }
        }
        plain.to_str().map(str::to_owned)
    }

    /// The working directory if the main script is inside it, and else that script's folder.
    pub fn root(&self) -> Option<String> {
        let script = PathBuf::from(self.main_script()?);
        let directory = std::fs::read_link(self.process.proc_path("cwd")).ok();
        let around = directory
            .filter(|directory| script.starts_with(directory) && directory.parent().is_some());
        Some(around.as_deref().or(script.parent())?.to_str()?.trim_end_matches('/').to_owned())
    }

    /// The address of libc's `environ`, where `process.env` lives. An executable that uses it has it.
    pub fn environ(&self) -> Option<u64> {
        let is_it = |(name, _): &(&str, elf::Symbol)| {
            name.split('@').next().is_some_and(|name| name.ends_with("environ"))
        };
        let find = |symbols: &Symbols| {
            ["environ", "__environ"]
                .iter()
                .find_map(|name| symbols.starting_with(name).find(is_it))
                .map(|found| found.1.address)
        };
        find(&self.binary.symbols).map(|address| address.wrapping_add(self.binary.bias)).or_else(
            || {
                let is_libc = |mapping: &Mapping| {
                    ["libc.so", "libc.musl", "ld-musl"]
                        .iter()
                        .any(|name| mapping.file_name().starts_with(name))
                };
                let libc = self.process.mappings().ok()?.into_iter().find(is_libc)?;
                let (_, symbols) =
                    Elf::read(std::fs::File::open(self.process.path_of(&libc)).ok()?).ok()?;
                Some(find(&symbols)?.wrapping_add(libc.start))
            },
        )
    }

    pub fn heap(&self) -> Heap {
        Heap::new(self.process.clone(), self.layout.clone())
    }

    /// Words the discovery that this build is not laid out as its version says.
    pub fn unreadable(&self, cause: &anyhow::Error) -> anyhow::Error {
        let (pid, version) = (self.process.pid(), &self.node_version);
        if self.process.has_exited() {
            return anyhow!("process {pid} has exited");
        }
        anyhow!(
            "process {pid} runs a build of Node {version} that skillspy cannot read: {cause:#}. If \
             it is still starting or is short of memory, try again. Else use an official or Alpine build, or a newer skillspy"
        )
    }

    /// Why some probes would never fire, or would be dangerous.
    pub fn blindness(&self, presence: &presence::Presence) -> Result<Option<Blindness>> {
        Ok(code_mappings::check(&self.process, &self.binary)?
            .or(presence.is_gone().then_some(Blindness::BinaryGone)))
    }
}

impl Binary {
    fn of(process: &Process) -> Result<Self> {
        let pid = process.pid();
        let mappings = process.mappings()?;
        let executable = process.executable()?;
        let is_libnode = |mapping: &&Mapping| mapping.file_name().starts_with("libnode.so");
        let (mapping, path) = match mappings.iter().find(is_libnode) {
            Some(library) => (Some(library), process.path_of(library)),
            None => (
                mappings.iter().find(|mapping| mapping.path.as_ref() == Some(&executable)),
                process.proc_path("exe"),
            ),
        };
        let not_node = || {
            format!(
                "process {pid} is not Node.js: it runs {}. Give the PID of the node process \
                 itself, not that of a shell, npm or npx in front of it",
                executable.display()
            )
        };
        let mapping = mapping.with_context(not_node)?.clone();
        let file = std::fs::File::open(&path).map_err(|error| process.explain(error))?;
        let Ok((elf, symbols)) = Elf::read(file) else { bail!(not_node()) };
        if symbols.starting_with("_ZN4node").next().is_none() {
            bail!(not_node());
        }
        let bias = mapping.start.wrapping_sub(elf.address_at(mapping.offset).unwrap_or(0));
        Ok(Self { path, mapping, elf, symbols, bias })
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
