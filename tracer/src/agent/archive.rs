//! The agent's folder, and the cap on what it keeps there.

use crate::destination::{hand_over, open_folder};
use anyhow::{Context, Result, anyhow, ensure};
use skillspy_analysis::words;
use skillspy_event::TargetInfo;
use skillspy_live::path_walk::path_of;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::SystemTime,
};

const PREFIX: &str = "skillspy-";
const ENDINGS: [&str; 2] = ["-exit.spy", "-finding.spy"];
const MAX_NAMESAKES: u32 = 100;

/// In the order in which recordings give way.
#[derive(Clone, Copy)]
pub enum Occasion {
    Exit,
    Finding,
}

pub struct Archive {
    pub folder: PathBuf,
    cap_bytes: u64,
    turn: Mutex<()>,
}

impl Archive {
    pub fn open(folder: PathBuf, cap_bytes: u64) -> Result<Self> {
        let archive = Self { folder, cap_bytes, turn: Mutex::default() };
        archive.unnamed_file().map_err(|error| {
            anyhow!(
                "cannot write in {}: {error}. Give --dir a writable folder",
                archive.folder.display()
            )
        })?;
        Ok(archive)
    }

    pub fn unnamed_file(&self) -> io::Result<File> {
        let folder = open_folder(&self.folder)?;
        tempfile::tempfile_in(path_of(&folder))
    }

    /// For the flight recorders of all processes together. The rest is for what they save.
    pub fn live_bytes(&self) -> u64 {
        self.cap_bytes / 3
    }

    /// Makes room first. The file has its name only once it is whole.
    pub fn store(
        &self,
        target: &TargetInfo,
        occasion: Occasion,
        bytes: u64,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        // The folder is reached through its handle, since a user may swap its path for a link.
        let handle = open_folder(&self.folder)?;
        let folder = path_of(&handle);
        self.make_room(&folder, bytes, occasion)?;
        let mut draft = tempfile::Builder::new().prefix(".skillspy").tempfile_in(&folder)?;
        write(draft.as_file_mut())?;
        hand_over(draft.as_file(), None);
        let time =
            words::date(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
                .replace(['-', ':'], "");
        let name: String = target
            .name
            .iter()
            .flat_map(|name| name.chars())
            .map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' })
            .collect();
        let names = (0..MAX_NAMESAKES).map(|number| {
            let number = if number == 0 { String::new() } else { format!(".{number}") };
            format!("{PREFIX}{time}{number}-{name}-{}{}", target.pid, ENDINGS[occasion as usize])
        });
        let name = names
            .into_iter()
            .find(|name| folder.join(name).symlink_metadata().is_err())
            .context("its name is taken")?;
        draft.persist_noclobber(folder.join(&name))?;
        Ok(self.folder.join(name))
    }

    /// It removes only files that are named as its own, the oldest first. An exit displaces no finding.
    fn make_room(&self, folder: &Path, bytes: u64, occasion: Occasion) -> Result<()> {
        let entries = fs::read_dir(folder)?.flatten().filter_map(|entry| {
            let (name, file) = (
                entry.file_name().into_string().ok()?,
                entry.metadata().ok().filter(fs::Metadata::is_file)?,
            );
            let rank = ENDINGS
                .iter()
                .position(|ending| name.starts_with(PREFIX) && name.ends_with(ending))?;
            Some((rank, name, file.len()))
        });
        let mut saved: Vec<_> = entries.collect();
        saved.sort();
        let size = |files: &[(usize, String, u64)]| {
            files.iter().map(|file| file.2).fold(bytes, u64::saturating_add)
        };
        let (limit, may_go) = (
            self.cap_bytes - self.live_bytes(),
            saved.partition_point(|file| file.0 <= occasion as usize),
        );
        ensure!(
            size(&saved[may_go..]) <= limit,
            "it takes {}, and there is no room. Raise --disk-cap, or move recordings away",
            words::bytes(bytes)
        );
        let mut total = size(&saved);
        for (_, name, length) in &saved {
            if total <= limit {
                break;
            }
            fs::remove_file(folder.join(name))?;
            total -= length;
        }
        Ok(())
    }
}
