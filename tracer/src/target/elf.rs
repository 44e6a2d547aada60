//! Symbols and code of an x86-64 ELF file. It is read and not mapped, so its truncation cannot kill us.

use anyhow::{Context, Result, ensure};
use object::{
    Endianness, ReadCache,
    elf::{self, FileHeader64},
    read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym},
};
use std::{fs::File, os::unix::fs::FileExt};

const MAX_TABLE_BYTES: u64 = 256 << 20;
const MAX_READ_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;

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

pub struct Elf {
    file: File,
    segments: Vec<Segment>,
    names_offset: u64,
    /// Code symbols by address. Their names stay in the file.
    functions: Vec<Symbol>,
}

/// All symbols with their names, for look-ups by name. It is large: drop it after attaching.
pub struct Symbols {
    names: Vec<u8>,
    all: Vec<Symbol>,
}

impl Elf {
    pub fn read(file: File) -> Result<(Self, Symbols)> {
        let endian = Endianness::Little;
        let data = &ReadCache::new(&file);
        let header = FileHeader64::<Endianness>::parse(data)?;
        ensure!(header.e_machine(endian) == elf::EM_X86_64, "not x86-64");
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
        let mut functions: Vec<Symbol> =
            all.iter().copied().filter(|entry| entry.is_code).collect();
        functions.sort_unstable_by_key(|symbol| (symbol.address, symbol.size));
        Ok((Self { file, segments, names_offset, functions }, Symbols { names, all }))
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
