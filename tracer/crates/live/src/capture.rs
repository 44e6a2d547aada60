//! Saves a trace's observations to the file that `SKILLSPY_CAPTURE` names, for `cargo xtask capture`.

#[cfg(not(debug_assertions))]
compile_error!("the `capture` feature saves users' plaintext, so a release build must not have it");

use anyhow::{Context, Result};
use skillspy_detect::detector::Settings;
use skillspy_observation::{
    Observation, Observed,
    capture::{self, PATH_VARIABLE, Writer},
};
use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    sync::{Mutex, PoisonError},
};

/// The fastest level, because a slow writer would change what the trace sees.
const ZSTD_LEVEL: i32 = 1;

static WRITER: Mutex<Option<Writer<File>>> = Mutex::new(None);

/// A capture holds one process. The file must be new, so a second trace in this run fails to start.
pub fn start(settings: &Settings) -> Result<()> {
    let Some(path) = std::env::var_os(PATH_VARIABLE) else { return Ok(()) };
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    let file = file.with_context(|| format!("cannot create the capture {}", path.display()))?;
    let settings = capture::Settings {
        origin_unix_ms: settings.origin_unix_ms,
        user_from: settings.user_from.iter().map(ToString::to_string).collect(),
        tenant_from: settings.tenant_from.iter().map(ToString::to_string).collect(),
        refusal_phrases: settings.refusal_phrases.clone(),
        session_names: settings.session_names.clone(),
        keep_values: settings.keep_values,
        has_children: settings.has_children,
    };
    let writer = Writer::new(file, &settings, ZSTD_LEVEL)?;
    *WRITER.lock().unwrap_or_else(PoisonError::into_inner) = Some(writer);
    Ok(())
}

/// After an error the capture stays unfinished, and so cannot be mistaken for a whole one.
pub fn save(observation: &Observation) {
    let mut slot = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(mut writer) = slot.take() else { return };
    let saved = writer.write(observation).and_then(|()| {
        match observation.what {
            Observed::End => drop(writer.finish()?),
            _ => *slot = Some(writer),
        }
        Ok(())
    });
    if let Err(error) = saved {
        eprintln!("cannot write the capture: {error:#}");
    }
}
