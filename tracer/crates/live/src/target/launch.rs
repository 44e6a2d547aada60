//! How a process was started: its arguments and its main script. A title overwrites the arguments that
//! /proc shows, so they are read from Node's own copy.

use super::{Binary, Process, command_line};
use skillspy_heap::v8::Memory;
use std::path::{Path, PathBuf};

/// A `shared_ptr` to Node's options, of which one is the command line as a `vector<string>`.
const OPTIONS: &str = "_ZN4node11per_process11cli_optionsE";
const OPTIONS_WORDS: u64 = 128;
/// The size of a `std::string` in libstdc++.
const STRING_BYTES: u64 = 32;
/// A longer list is taken for other data that only looks like a vector.
const MAX_ARGUMENTS: u64 = 256;
const MAX_ARGUMENT_BYTES: u64 = 4096;
const ENDINGS: [&str; 5] = ["", ".js", ".mjs", ".cjs", "/index.js"];

fn word(process: &impl Memory, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    process.read(address, &mut bytes).then(|| u64::from_le_bytes(bytes))
}

/// A `std::string` starts with its data and its length.
fn string_at(process: &impl Memory, address: u64) -> Option<String> {
    let length = word(process, address.wrapping_add(8))?;
    let mut bytes = vec![0; length.min(MAX_ARGUMENT_BYTES) as usize];
    process
        .read(word(process, address)?, &mut bytes)
        .then(|| String::from_utf8_lossy(&bytes).into())
}

/// A vector is its start, its end and the end of its room.
fn strings_at(process: &impl Memory, address: u64) -> Option<Vec<String>> {
    let [start, end, room] = [0, 8, 16].map(|offset| word(process, address.wrapping_add(offset)));
    let length = end?.checked_sub(start?)?;
    let spare = room?.checked_sub(end?)?;
    let fits =
        |bytes: u64| bytes.is_multiple_of(STRING_BYTES) && bytes <= MAX_ARGUMENTS * STRING_BYTES;
    if length == 0 || !fits(length) || !fits(spare) {
        return None;
    }
    (start?..end?).step_by(STRING_BYTES as usize).map(|at| string_at(process, at)).collect()
}

fn saved_arguments(process: &Process, binary: &Binary) -> Option<Vec<String>> {
    let options = word(process, binary.symbols.named(OPTIONS)?.address.wrapping_add(binary.bias))?;
    let lists =
        (0..OPTIONS_WORDS).filter_map(|index| strings_at(process, options.wrapping_add(8 * index)));
    // The only other list of strings is that of `--security-revert`.
    lists.into_iter().find(|list| !list[0].starts_with("CVE"))
}

pub fn arguments(process: &Process, binary: &Binary) -> Vec<String> {
    let shown = process.arguments();
    (shown.len() <= 1).then(|| saved_arguments(process, binary)).flatten().unwrap_or(shown)
}

/// pm2 starts a script of its own, which loads the one that the environment names.
fn under_pm2(process: &Process, script: &Path) -> Option<PathBuf> {
    if !script.file_name()?.to_str()?.starts_with("ProcessContainer") {
        return None;
    }
    let in_cluster = || {
        let settings: serde_json::Value =
            serde_json::from_str(&process.variable("pm2_env")?).ok()?;
        settings["pm_exec_path"].as_str().map(str::to_owned)
    };
    process.real_path(&in_cluster().or_else(|| process.variable("pm_exec_path"))?)
}

/// With links resolved as Node resolves them: npx starts one in `node_modules/.bin`.
pub fn main_script(process: &Process, arguments: &[String]) -> Option<PathBuf> {
    // The process may have changed its directory since it started.
    let folders = [process.variable("PWD"), Some(String::new())];
    let find = |operand: &str| {
        let paths = folders.iter().rev().flatten().map(|folder| Path::new(folder).join(operand));
        let mut files =
            paths.flat_map(|path| ENDINGS.map(|ending| format!("{}{ending}", path.display())));
        files.find_map(|file| process.real_path(&file))
    };
    let script = command_line::operands(arguments).find_map(find)?;
    Some(under_pm2(process, &script).unwrap_or(script))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ops::Range;

    /// Memory that starts at address 0.
    struct Bytes(Vec<u8>);

    impl Memory for Bytes {
        fn read(&self, address: u64, into: &mut [u8]) -> bool {
            let from = self.0.get(address as usize..).and_then(|rest| rest.get(..into.len()));
            from.map(|from| into.copy_from_slice(from)).is_some()
        }

        fn data_regions(&self) -> Vec<Range<u64>> {
            Vec::new()
        }
    }

    /// The vector is at 0, two strings are at 24 and 56, and their text starts at 88.
    fn memory(vector: [u64; 3], second_length: u64) -> Bytes {
        let strings = [88, 4, 0, 0, 92, second_length, 0, 0];
        let words = vector.into_iter().chain(strings).flat_map(u64::to_le_bytes);
        Bytes(words.chain(*b"nodeapp.js").chain([b'x'; 8192]).collect())
    }

    #[test]
    fn a_vector_of_strings_is_read() {
        assert_eq!(strings_at(&memory([24, 88, 88], 6), 0).unwrap(), ["node", "app.js"]);
    }

    #[test]
    fn words_that_cannot_be_such_a_vector_are_passed_over() {
        for vector in
            [[24, 24, 88], [88, 24, 88], [24, 80, 80], [24, 88, 56], [24, 88, 88 + (1 << 40)]]
        {
            assert_eq!(strings_at(&memory(vector, 6), 0), None, "{vector:?}");
        }
    }

    #[test]
    fn a_huge_length_is_cut_short() {
        let strings = strings_at(&memory([24, 88, 88], u64::MAX), 0).unwrap();
        assert_eq!(strings[1].len() as u64, MAX_ARGUMENT_BYTES);
    }
}
