//! The ELF files that the target runs, and whether they are a Node that skillspy can trace.

use super::{
    Mapping, Process,
    elf::{Elf, Identity, Symbols},
    stripped,
};
use anyhow::{Context, Result, bail};
use std::{fs::File, sync::Arc};

/// These run containers that were built for another processor than the host's.
const EMULATORS: [&str; 2] = ["qemu-", "rosetta"];

/// An ELF file that the target has mapped, with its symbols.
pub struct Binary {
    pub file: Arc<File>,
    /// Its first mapping.
    pub mapping: Mapping,
    pub elf: Elf,
    pub symbols: Symbols,
    /// What the loader added to its addresses.
    pub bias: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runtime {
    Node,
    /// A JavaScript runtime that looks like Node from outside.
    Other(&'static str),
    /// Node for another processor.
    Foreign(&'static str),
}

pub fn is_named_node(name: &str) -> bool {
    let version = name.trim_end_matches(" (deleted)").strip_prefix("node");
    version.is_some_and(|rest| {
        rest == "js" || !rest.contains(|letter: char| letter.is_alphabetic() && letter != 'v')
    })
}

/// The file that would hold Node and V8: libnode, or the executable.
fn main_file(process: &Process) -> Result<Option<(Mapping, File)>> {
    let mut mappings = process.mappings()?;
    let executable = process.executable()?;
    // V8 maps a part of the file once more, perhaps at a lower address.
    mappings.retain(|mapping| mapping.offset == 0);
    let name = executable.file_name().unwrap_or_default().to_string_lossy();
    let is_emulated = EMULATORS.iter().any(|emulator| name.starts_with(emulator));
    let is_inner = |mapping: &&Mapping| {
        mapping.file_name().starts_with("libnode.so")
            || (is_emulated && is_named_node(mapping.file_name()))
    };
    let (mapping, file) = match mappings.iter().find(is_inner) {
        Some(inner) => (Some(inner), process.open_mapped(inner)),
        None => (
            mappings.iter().find(|mapping| mapping.path.as_ref() == Some(&executable)),
            File::open(process.proc_path("exe")),
        ),
    };
    let file = file.map_err(|error| process.explain(error))?;
    Ok(mapping.map(|mapping| (mapping.clone(), file)))
}

/// By the file and not its name, since servers are renamed and compiled into single executables.
fn runtime_in(file: &File, name: &str) -> Option<Runtime> {
    let identity = Identity::of(file)?;
    if let Some(processor) = identity.foreign_processor {
        return (is_named_node(name) || name.starts_with("libnode"))
            .then_some(Runtime::Foreign(processor));
    }
    if name == "bun" || identity.has_section(".bun") || identity.has_section(".note.bun") {
        Some(Runtime::Other("Bun"))
    } else if identity.exports("_ZN4node5StartE") {
        Some(Runtime::Node)
    } else if name == "deno"
        || (identity.exports("napi_create_object") && identity.has_section(".debug_gdb_scripts"))
    {
        Some(Runtime::Other("Deno"))
    } else {
        is_named_node(name).then_some(Runtime::Node)
    }
}

/// `None` for any other program.
pub fn runtime_of(process: &Process) -> Result<Option<Runtime>> {
    Ok(main_file(process)?.and_then(|(mapping, file)| runtime_in(&file, mapping.file_name())))
}

impl Binary {
    /// The file with Node and V8 in it.
    pub fn node(process: &Process) -> Result<Self> {
        let pid = process.pid();
        let executable = process.executable()?;
        let not_node = || {
            format!(
                "process {pid} is not Node.js, and has none below it: it runs {}. Give the PID of a \
             node process, which `skillspy ps` lists",
                executable.display()
            )
        };
        let (mapping, file) = main_file(process)?.with_context(not_node)?;
        match runtime_in(&file, mapping.file_name()) {
            Some(Runtime::Other(name)) => bail!(
                "process {pid} runs {name}, and skillspy traces only Node.js. Run the server on Node {}",
                skillspy_heap::v8::supported_majors()
            ),
            Some(Runtime::Foreign(processor)) => bail!(
                "process {pid} runs a Node that is built for {processor}, and this skillspy traces only {0}. Run the server's {0} build or image",
                crate::arch::NAME
            ),
            Some(Runtime::Node) | None => {}
        }
        let binary = Self::read(mapping, file).ok();
        let mut binary = binary
            .filter(|binary| binary.symbols.starting_with("_ZN4node").next().is_some())
            .with_context(not_node)?;
        process.check_readable(binary.mapping.start)?;
        stripped::recover_symbols(process, &mut binary);
        Ok(binary)
    }

    /// The first library whose name starts with one of these.
    pub fn library(process: &Process, names: &[&str]) -> Option<Self> {
        let is_it =
            |mapping: &Mapping| names.iter().any(|name| mapping.file_name().starts_with(name));
        let mapping = process.mappings().ok()?.into_iter().find(is_it)?;
        let file = process.open_mapped(&mapping).ok()?;
        Self::read(mapping, file).ok()
    }

    pub fn libc(process: &Process) -> Option<Self> {
        Self::library(process, &["libc.so", "libc.musl", "ld-musl"])
    }

    fn read(mapping: Mapping, file: File) -> Result<Self> {
        let file = Arc::new(file);
        let (elf, symbols) = Elf::read(file.clone())?;
        let bias = mapping.start.wrapping_sub(elf.address_at(mapping.offset).unwrap_or(0));
        Ok(Self { file, mapping, elf, symbols, bias })
    }
}
