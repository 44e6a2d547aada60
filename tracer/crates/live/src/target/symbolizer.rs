//! Names the native code at an address of the target.

use super::{Binary, Mapping, Process, elf::Elf};
use cpp_demangle::DemangleOptions;
use rustc_hash::FxHashMap;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// Each file keeps its symbols in memory. Node maps a few dozen at most.
const MAX_FILES: usize = 256;
/// An unknown address may be in a library that was just loaded, or just be noise.
const REFRESH_INTERVAL: Duration = Duration::from_secs(2);

/// What is at an address of code.
pub enum Location {
    /// The function, if it has a symbol, and the file's name.
    File {
        function: Option<String>,
        file: String,
    },
    /// Code that V8 generated.
    Generated,
    Unmapped,
}

/// Names native code from the ELF files that the target has mapped.
pub struct Symbolizer {
    process: Arc<Process>,
    code: Vec<Mapping>,
    /// Stands for the part of Node's file that V8 has copied to anonymous memory.
    builtins: Option<Mapping>,
    refreshed: Option<Instant>,
    /// By inode.
    files: FxHashMap<u64, Option<Elf>>,
}

impl Symbolizer {
    pub fn new(process: Arc<Process>, node: Binary, builtins: Option<Mapping>) -> Self {
        let files = FxHashMap::from_iter([(node.mapping.inode, Some(node.elf))]);
        let mut symbolizer = Self { process, code: Vec::new(), builtins, refreshed: None, files };
        symbolizer.refresh();
        symbolizer
    }

    pub fn locate(&mut self, address: u64) -> Location {
        let find = |code: &[Mapping]| code.iter().position(|mapping| mapping.contains(address));
        let Some(index) = find(&self.code).or_else(|| self.refresh().then(|| find(&self.code))?)
        else {
            return Location::Unmapped;
        };
        let mapping = &self.code[index];
        if mapping.path.is_none() {
            return Location::Generated;
        }
        if self.files.len() < MAX_FILES {
            self.files.entry(mapping.inode).or_insert_with(|| {
                let file = self.process.open_mapped(mapping).ok()?;
                Elf::read(Arc::new(file)).ok().map(|(elf, _)| elf)
            });
        }
        let elf = self.files.get(&mapping.inode).and_then(Option::as_ref);
        let offset = address - mapping.start + mapping.offset;
        let symbol = elf.and_then(|elf| elf.function_at(elf.address_at(offset)?));
        Location::File { function: symbol.map(demangle), file: mapping.file_name().to_owned() }
    }

    fn refresh(&mut self) -> bool {
        if self.refreshed.is_some_and(|at| at.elapsed() < REFRESH_INTERVAL) {
            return false;
        }
        self.refreshed = Some(Instant::now());
        // After the target's exit the last known mappings still serve its last records.
        let mappings = self.process.mappings().unwrap_or_default();
        if !mappings.is_empty() {
            let code = mappings.into_iter().filter(|mapping| mapping.executable);
            self.code = self.builtins.clone().into_iter().chain(code).collect();
        }
        true
    }
}

fn demangle(symbol: String) -> String {
    let options = DemangleOptions::new().no_params().no_return_type();
    let whole = symbol.split('.').next().unwrap_or_default();
    let parsed = whole.starts_with("_Z").then(|| cpp_demangle::Symbol::new(whole).ok()).flatten();
    parsed.and_then(|parsed| parsed.demangle(&options).ok()).unwrap_or(symbol)
}
