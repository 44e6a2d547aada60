//! The agent's folder, and the cap on what it keeps there.

use crate::{event::TargetInfo, report::words};
use anyhow::{Context, Result, anyhow, ensure};
use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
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
    /// Gives a new file to whoever should have it.
    hand_over: fn(&File),
    turn: Mutex<()>,
}

impl Archive {
    pub fn open(folder: PathBuf, cap_bytes: u64, hand_over: fn(&File)) -> Result<Self> {
        let is_new = !folder.exists();
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)
            .and_then(|()| tempfile::tempfile_in(&folder));
        made.map_err(|error| {
            anyhow!("cannot write in {}: {error}. Give --dir a writable folder", folder.display())
        })?;
        File::open(&folder).iter().filter(|_| is_new).for_each(hand_over);
        Ok(Self { folder, cap_bytes, hand_over, turn: Mutex::default() })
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
        self.make_room(bytes, occasion)?;
        let mut draft = tempfile::Builder::new().prefix(".skillspy").tempfile_in(&self.folder)?;
        write(draft.as_file_mut())?;
        (self.hand_over)(draft.as_file());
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
            self.folder.join(format!(
                "{PREFIX}{time}{number}-{name}-{}{}",
                target.pid, ENDINGS[occasion as usize]
            ))
        });
        let path = names
            .into_iter()
            .find(|path| path.symlink_metadata().is_err())
            .context("its name is taken")?;
        draft.persist_noclobber(&path)?;
        Ok(path)
    }

    /// It removes only files that are named as its own, the oldest first. An exit displaces no finding.
    fn make_room(&self, bytes: u64, occasion: Occasion) -> Result<()> {
        let entries = fs::read_dir(&self.folder)?.flatten().filter_map(|entry| {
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
            fs::remove_file(self.folder.join(name))?;
            total -= length;
        }
        Ok(())
    }
}
