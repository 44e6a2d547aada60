//! Symbols and code of an ELF file. It is read and not mapped, so its truncation cannot kill us.

use crate::arch;
use anyhow::{Context, Result, ensure};
use object::{
    Endianness, ReadCache,
    elf::{self, FileHeader64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};
use skillspy_heap::pool::Pool;
use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, sync::Arc};

/// The file is the target's, so each size in it is bounded. Node's own tables are far smaller.
const MAX_TABLE_BYTES: u64 = 256 << 20;
const MAX_READ_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;

static FUNCTIONS: Pool<Vec<Symbol>> = Pool::new();

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
    name_at: u32,
    is_code: bool,
}

struct Segment {
    address: u64,
    offset: u64,
    file_size: u64,
}

/// An open ELF file.
pub struct Elf {
    file: Arc<File>,
    /// It has only the symbols that it exports.
    pub is_stripped: bool,
    /// Functions that were found without a symbol: the size and the name at each address.
    recovered: BTreeMap<u64, (u64, String)>,
    segments: Vec<Segment>,
    names_offset: u64,
    /// Code symbols by address. Their names stay in the file.
    functions: Arc<Vec<Symbol>>,
}

/// All symbols with their names, for look-ups by name. It is large: drop it after attaching.
pub struct Symbols {
    names: Vec<u8>,
    all: Vec<Symbol>,
}

/// What tells one program from another, and is quick to read.
pub struct Identity {
    pub foreign_processor: Option<&'static str>,
    section_names: Vec<u8>,
    exported_names: Vec<u8>,
}

impl Identity {
    pub fn of(file: &File) -> Option<Self> {
        let endian = Endianness::Little;
        let data = &ReadCache::new(file);
        let header = FileHeader64::<Endianness>::parse(data).ok()?;
        let foreign_processor = match header.e_machine(endian) {
            machine if machine == arch::ELF_MACHINE => None,
            elf::EM_X86_64 => Some("x86-64"),
            elf::EM_AARCH64 => Some("arm64"),
            _ => Some("another processor"),
        };
        let sections = header.section_headers(endian, data).unwrap_or_default();
        let strings = |index: Option<u32>| {
            let section = sections
                .get(index? as usize)
                .filter(|section| section.sh_size(endian) <= MAX_TABLE_BYTES)?;
            let mut names = vec![0; section.sh_size(endian) as usize];
            file.read_exact_at(&mut names, section.sh_offset(endian)).ok().map(|()| names)
        };
        let exports = sections.iter().find(|section| section.sh_type(endian) == elf::SHT_DYNSYM);
        Some(Self {
            foreign_processor,
            section_names: strings(header.shstrndx(endian, data).ok()).unwrap_or_default(),
            exported_names: strings(exports.map(|table| table.sh_link(endian))).unwrap_or_default(),
        })
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.section_names.split(|&byte| byte == 0).any(|found| found == name.as_bytes())
    }

    pub fn exports(&self, name: &str) -> bool {
        memchr::memmem::find(&self.exported_names, name.as_bytes()).is_some()
    }
}

impl Elf {
    pub fn read(file: Arc<File>) -> Result<(Self, Symbols)> {
        let endian = Endianness::Little;
        let data = &ReadCache::new(&*file);
        let header = FileHeader64::<Endianness>::parse(data)?;
        ensure!(header.e_machine(endian) == arch::ELF_MACHINE, "it is not for {}", arch::NAME);
        let loaded = header.program_headers(endian, data)?.iter();
        let segments = loaded
            .filter(|segment| segment.p_type(endian) == elf::PT_LOAD)
            .map(|segment| Segment {
                address: segment.p_vaddr(endian),
                offset: segment.p_offset(endian),
                file_size: segment.p_filesz(endian),
            })
            .collect();

        let sections = header.section_headers(endian, data)?;
        let of_type = |wanted| sections.iter().find(|section| section.sh_type(endian) == wanted);
        let table = of_type(elf::SHT_SYMTAB).or(of_type(elf::SHT_DYNSYM)).context("no symbols")?;
        let strings = sections.get(table.sh_link(endian) as usize).context("no symbol names")?;
        ensure!(table.sh_size(endian).max(strings.sh_size(endian)) <= MAX_TABLE_BYTES, "too large");
        let names_offset = strings.sh_offset(endian);
        let mut names = vec![0; strings.sh_size(endian) as usize];
        file.read_exact_at(&mut names, names_offset)?;

        let entries: &[elf::Sym64<Endianness>] = table.data_as_array(endian, data)?;
        let all: Vec<Symbol> = entries
            .iter()
            .filter(|entry| !entry.is_undefined(endian) && entry.st_value(endian) != 0)
            .map(|entry| Symbol {
                address: entry.st_value(endian),
                size: entry.st_size(endian),
                name_at: entry.st_name(endian),
                is_code: entry.st_type() == elf::STT_FUNC,
            })
            .collect();
        let functions = FUNCTIONS.get(object::pod::bytes_of_slice(entries), || {
            let mut functions: Vec<Symbol> =
                all.iter().copied().filter(|entry| entry.is_code).collect();
            functions.sort_unstable_by_key(|symbol| (symbol.address, symbol.size));
            functions.shrink_to_fit();
            functions
        });
        let is_stripped = of_type(elf::SHT_SYMTAB).is_none();
        let recovered = BTreeMap::new();
        let elf =
            Self { file: file.clone(), is_stripped, recovered, segments, names_offset, functions };
        Ok((elf, Symbols { names, all }))
    }

    pub fn add_function(&mut self, symbols: &mut Symbols, name: String, address: u64, size: u64) {
        symbols.all.push(Symbol {
            address,
            size,
            name_at: symbols.names.len() as u32,
            is_code: true,
        });
        symbols.names.extend(name.bytes().chain([0]));
        self.recovered.insert(address, (size, name));
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let inside = address.checked_sub(segment.address)?;
            (inside < segment.file_size).then(|| segment.offset.wrapping_add(inside))
        })
    }

    pub fn address_at(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let inside = offset.checked_sub(segment.offset)?;
            (inside < segment.file_size).then(|| segment.address.wrapping_add(inside))
        })
    }

    pub fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length.min(MAX_READ_BYTES) as usize];
        self.file.read_exact_at(&mut bytes, self.offset_of(address)?).ok()?;
        Some(bytes)
    }

    /// The mangled name of the function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<String> {
        if let Some((start, (size, name))) = self.recovered.range(..=address).next_back()
            && address - start < *size
        {
            return Some(name.clone());
        }
        let after = self.functions.partition_point(|symbol| symbol.address <= address);
        let symbol = self.functions.get(after.checked_sub(1)?)?;
        // V8's builtins have no size, and run up to the next symbol.
        if symbol.size != 0 && address - symbol.address >= symbol.size {
            return None;
        }
        let mut name = [0; MAX_NAME_BYTES];
        let at = self.names_offset.checked_add(symbol.name_at.into())?;
        let length = self.file.read_at(&mut name, at).ok()?;
        Some(until_nul(&name[..length]).to_owned())
    }
}

impl Symbols {
    pub fn named(&self, name: &str) -> Option<Symbol> {
        self.starting_with(name).find(|(found, _)| *found == name).map(|(_, symbol)| symbol)
    }

    pub fn starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, Symbol)> {
        self.all.iter().filter_map(move |symbol| {
            let tail = self.names.get(symbol.name_at as usize..)?;
            tail.starts_with(prefix.as_bytes()).then(|| (until_nul(tail), *symbol))
        })
    }

    /// Whole functions: the compiler's `.cold` and `.part` pieces are not entry points.
    pub fn functions<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, Symbol)> {
        self.starting_with(prefix).filter(|(name, symbol)| symbol.is_code && !name.contains('.'))
    }
}

fn until_nul(bytes: &[u8]) -> &str {
    let end = memchr::memchr(0, bytes).unwrap_or(bytes.len());
    std::str::from_utf8(&bytes[..end]).unwrap_or_default()
}
