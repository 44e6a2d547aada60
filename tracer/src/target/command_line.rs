//! A command line without its values, since keys are often passed there.

const REDACTED: &str = "[redacted]";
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

/// Keeps the program, the names of flags, and arguments that are files.
pub fn redact(arguments: &[String], is_file: impl Fn(&str) -> bool) -> String {
    // `process.title` replaces all arguments with one string.
    let words: Vec<&str> = match arguments {
        [title] if !is_file(title) => title.split_whitespace().collect(),
        _ => arguments.iter().map(String::as_str).collect(),
    };
    let shown = words.iter().take(MAX_ARGUMENTS).enumerate().map(|(index, &word)| {
        if is_file(word) || (index == 0 && !word.contains(['=', ':'])) {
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
        assert_eq!(redacted(&["skill --token s3"]), "skill --token [redacted]");
    }
}
