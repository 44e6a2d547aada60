//! What to call a skill in telemetry: the same on every host, and after every restart.

use super::Process;
use skillspy_event::text::shorten;
use std::path::Path;

/// The name goes into each exported batch, and the target chooses it.
const MAX_CHARACTERS: usize = 64;
const MAX_MANIFEST_BYTES: u64 = 1 << 20;
/// A script is rarely deeper than this below its package.json.
const MAX_FOLDERS_UP: usize = 4;
const GENERIC: [&str; 9] =
    ["index", "main", "server", "app", "cli", "bin", "start", "run", "bundle"];

/// Its own `OTEL_SERVICE_NAME`, or else its script's name. If that is generic, its package's name.
pub fn skill_name(process: &Process, script: Option<&str>) -> Option<String> {
    let name = process.variable("OTEL_SERVICE_NAME").or_else(|| {
        let script = Path::new(script?);
        let stem = script.file_stem()?.to_str()?;
        let mut folders =
            script.ancestors().skip(1).take(MAX_FOLDERS_UP).filter(|_| GENERIC.contains(&stem));
        Some(folders.find_map(|folder| package_in(process, folder)).unwrap_or(stem.into()))
    })?;
    Some(shorten(&name, MAX_CHARACTERS).into())
}

fn package_in(process: &Process, folder: &Path) -> Option<String> {
    let bytes = process.read_file(&folder.join("package.json"), MAX_MANIFEST_BYTES).ok()?;
    let manifest: serde_json::Value =
        serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)).ok()?;
    manifest["name"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)
}
