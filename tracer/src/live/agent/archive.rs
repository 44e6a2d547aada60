//! The agent's folder, and the cap on what it keeps there.

use crate::live::destination::{hand_over, open_folder};
use anyhow::{Context, Result, anyhow, ensure};
use skillspy_analysis::words;
use skillspy_event::TargetInfo;
use skillspy_live::path_walk::path_of;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

const PREFIX: &str = "skillspy-";
/// Names differ by the second and the PID, so more clashes than this mean that something is wrong.
const MAX_NAME_ATTEMPTS: u32 = 100;

/// Why a recording is saved. When room is short, those of exits are removed first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    Exit,
    Finding,
}

impl Trigger {
    fn suffix(self) -> &'static str {
        match self {
            Self::Exit => "-exit.spy",
            Self::Finding => "-finding.spy",
        }
    }
}

/// A saved recording. These sort in the order of their removal, since a name starts with the time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Saved {
    trigger: Trigger,
    name: String,
    bytes: u64,
}

impl Saved {
    /// Returns `None` for a file that is not named as the agent names its own.
    fn of(entry: &fs::DirEntry) -> Option<Self> {
        let name = entry.file_name().into_string().ok().filter(|name| name.starts_with(PREFIX))?;
        let trigger = [Trigger::Exit, Trigger::Finding]
            .into_iter()
            .find(|trigger| name.ends_with(trigger.suffix()))?;
        let bytes = entry.metadata().ok().filter(fs::Metadata::is_file)?.len();
        Some(Self { trigger, name, bytes })
    }
}

/// The folder that holds the saved recordings, and the unnamed files of the flight recorders.
pub struct Archive {
    pub folder: PathBuf,
    cap_bytes: u64,
    /// How many `Quota`s there are.
    recorders: AtomicU64,
    /// Recordings are stored one at a time, so that two never count on the same room.
    store_lock: Mutex<()>,
}

/// One flight recorder's equal share of the disk, which shrinks as others start.
pub struct Quota<'a>(&'a Archive);

impl Quota<'_> {
    pub fn bytes(&self) -> u64 {
        self.0.live_bytes() / self.0.recorders.load(Ordering::Relaxed).max(1)
    }
}

impl Drop for Quota<'_> {
    fn drop(&mut self) {
        self.0.recorders.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Archive {
    /// Makes the folder if it is missing, and checks that it can be written.
    pub fn open(folder: PathBuf, cap_bytes: u64) -> Result<Self> {
        let archive =
            Self { folder, cap_bytes, recorders: AtomicU64::new(0), store_lock: Mutex::default() };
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

    pub fn quota(&self) -> Quota<'_> {
        self.recorders.fetch_add(1, Ordering::Relaxed);
        Quota(self)
    }

    /// The room for all flight recorders together. The rest lets each of them be saved twice.
    fn live_bytes(&self) -> u64 {
        self.cap_bytes / 3
    }

    /// Makes room for `bytes` first. The file gets its name only once it is whole.
    pub fn store(
        &self,
        target: &TargetInfo,
        trigger: Trigger,
        bytes: u64,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<PathBuf> {
        let _guard = self.store_lock.lock().unwrap_or_else(PoisonError::into_inner);
        // The folder is reached through its handle, since a user may swap its path for a link.
        let handle = open_folder(&self.folder)?;
        let folder = path_of(&handle);
        self.make_room(&folder, bytes, trigger)?;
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
        let names = (0..MAX_NAME_ATTEMPTS).map(|number| {
            let number = if number == 0 { String::new() } else { format!(".{number}") };
            format!("{PREFIX}{time}{number}-{name}-{}{}", target.pid, trigger.suffix())
        });
        let name = names
            .into_iter()
            .find(|name| folder.join(name).symlink_metadata().is_err())
            .context("its name is taken")?;
        draft.persist_noclobber(folder.join(&name))?;
        Ok(self.folder.join(name))
    }

    /// Removes the agent's own recordings, the oldest first. An exit never displaces a finding.
    fn make_room(&self, folder: &Path, bytes: u64, trigger: Trigger) -> Result<()> {
        let mut saved: Vec<Saved> =
            fs::read_dir(folder)?.flatten().filter_map(|entry| Saved::of(&entry)).collect();
        saved.sort();
        let total_with =
            |files: &[Saved]| files.iter().map(|file| file.bytes).fold(bytes, u64::saturating_add);
        let limit = self.cap_bytes - self.live_bytes();
        let removable = saved.partition_point(|file| file.trigger <= trigger);
        ensure!(
            total_with(&saved[removable..]) <= limit,
            "it takes {}, and there is no room. Raise --disk-cap, or move recordings away",
            words::bytes(bytes)
        );
        let mut total = total_with(&saved);
        for file in &saved {
            if total <= limit {
                break;
            }
            fs::remove_file(folder.join(&file.name))?;
            total -= file.bytes;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    /// An archive with room for 200 bytes of saved recordings, and these files of 100 bytes each.
    fn archive_with(names: &[&str]) -> (tempfile::TempDir, Archive) {
        let folder = tempfile::tempdir().unwrap();
        for name in names {
            fs::write(folder.path().join(name), [0; 100]).unwrap();
        }
        let archive = Archive::open(folder.path().into(), 300).unwrap();
        (folder, archive)
    }

    fn store(archive: &Archive, trigger: Trigger) -> Result<PathBuf> {
        let target = TargetInfo { pid: 7, name: Some("../a b".into()), ..TargetInfo::default() };
        archive.store(&target, trigger, 100, |file| file.write_all(&[0; 100]))
    }

    #[test]
    fn exits_are_removed_first_and_then_the_oldest_finding() {
        let names = ["skillspy-3-exit.spy", "skillspy-1-finding.spy", "skillspy-2-finding.spy"];
        let (folder, archive) = archive_with(&names);
        store(&archive, Trigger::Finding).unwrap();
        assert_eq!(names.map(|name| folder.path().join(name).exists()), [false, false, true]);
    }

    #[test]
    fn an_exit_displaces_no_finding() {
        let (folder, archive) = archive_with(&["skillspy-1-finding.spy", "skillspy-2-finding.spy"]);
        let error = store(&archive, Trigger::Exit).unwrap_err().to_string();
        assert!(error.contains("there is no room"), "{error}");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[test]
    fn other_files_are_neither_counted_nor_removed() {
        let (folder, archive) = archive_with(&["mine-exit.spy", "skillspy-1.spy", "notes.txt"]);
        store(&archive, Trigger::Exit).unwrap();
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
    }

    #[test]
    fn a_targets_name_cannot_lead_out_of_the_folder() {
        let (folder, archive) = archive_with(&[]);
        let path = store(&archive, Trigger::Exit).unwrap();
        assert_eq!(path.parent(), Some(folder.path()));
        assert!(path.to_string_lossy().ends_with("-___a_b-7-exit.spy"), "{path:?}");
    }

    #[test]
    fn a_failed_write_leaves_no_file() {
        let (folder, archive) = archive_with(&[]);
        let fail = |_: &mut File| Err(io::ErrorKind::StorageFull.into());
        assert!(archive.store(&TargetInfo::default(), Trigger::Exit, 1, fail).is_err());
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    }

    #[test]
    fn flight_recorders_share_their_room_equally() {
        let (_folder, archive) = archive_with(&[]);
        let first = archive.quota();
        let second = archive.quota();
        assert_eq!([first.bytes(), second.bytes()], [50, 50]);
        drop(second);
        assert_eq!(first.bytes(), 100);
    }
}
