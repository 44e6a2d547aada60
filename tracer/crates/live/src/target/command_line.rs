//! A command line without its values, since keys are often passed there.

use super::binary::is_named_node;
use skillspy_event::redact::looks_generated;

const REDACTED: &str = "[redacted]";
/// The first arguments are enough to tell one process from another.
const MAX_ARGUMENTS: usize = 32;
const FLAGS_WITH_A_FILE: [&str; 7] = [
    "-r",
    "--require",
    "--import",
    "--loader",
    "--experimental-loader",
    "--env-file",
    "--env-file-if-exists",
];

/// Node programs that only start another. Some read stdin or listen, as a server does.
pub const LAUNCHERS: [&str; 17] = [
    "npm",
    "npx",
    "npm-cli",
    "npx-cli",
    "pnpm",
    "pnpx",
    "yarn",
    "yarnpkg",
    "corepack",
    "tsx",
    "nodemon",
    "cross-env",
    "dotenv",
    "dotenvx",
    "concurrently",
    "pm2-runtime",
    "PM2",
];

/// The first word may be a title, which can be any text.
fn is_known_program(word: &str) -> bool {
    is_named_node(word) && !looks_generated(word)
        || LAUNCHERS.contains(&word)
        || ["bun", "deno", "next-server"].contains(&word)
}

/// Keeps only the program, the names of flags, and arguments that are files.
pub fn redact(arguments: &[String], is_file: impl Fn(&str) -> bool) -> String {
    // `process.title` replaces all arguments with one string.
    let words: Vec<&str> = match arguments {
        [title] if !is_file(title) => title.split_whitespace().collect(),
        _ => arguments.iter().map(String::as_str).collect(),
    };
    let shown = words.iter().take(MAX_ARGUMENTS).enumerate().map(|(index, &word)| {
        let is_program =
            is_known_program(word) || (arguments.len() > 1 && !word.contains(['=', ':']));
        if is_file(word) || (index == 0 && is_program) {
            return word.to_owned();
        }
        match word.split_once('=') {
            Some((name, _)) if is_flag(name) => format!("{name}={REDACTED}"),
            None if is_flag(word) => word.to_owned(),
            _ => REDACTED.to_owned(),
        }
    });
    shown.collect::<Vec<_>>().join(" ")
}

/// The arguments that may be the main script, without what Node's flags load before it.
pub fn operands(arguments: &[String]) -> impl Iterator<Item = &str> {
    let pairs = arguments
        .array_windows()
        .filter(|[before, _]| !FLAGS_WITH_A_FILE.contains(&before.as_str()));
    pairs.map(|[_, word]| word.as_str()).filter(|word| !word.starts_with('-'))
}

/// A value may start with a dash too, so only words in the usual spelling count.
fn is_flag(word: &str) -> bool {
    match word.strip_prefix("--") {
        Some(name) => {
            name.len() <= 40
                && !looks_generated(name)
                && name.bytes().filter(u8::is_ascii_digit).count() <= 1
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
        }
        None => word.starts_with('-') && word.len() == 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(arguments: &[&str]) -> String {
        let arguments: Vec<String> = arguments.iter().map(|&word| word.into()).collect();
        redact(&arguments, |path| path == "app.js")
    }

    #[test]
    fn keeps_the_script_and_the_flags_and_no_value() {
        assert_eq!(
            redacted(&[
                "node",
                "--expose-gc",
                "app.js",
                "--key=s3",
                "-t",
                "s3",
                "-ps3",
                "--Xs3cr3t"
            ]),
            "node --expose-gc app.js --key=[redacted] -t [redacted] [redacted] [redacted]"
        );
    }

    #[test]
    fn looks_inside_a_process_title() {
        assert_eq!(redacted(&["npm --token s3"]), "npm --token [redacted]");
        assert_eq!(redacted(&["hunter2"]), "[redacted]");
    }
}
