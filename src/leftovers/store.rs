//! The directories that hold what runs have left. Each has the files below their paths in the run.

use crate::caller::make_own_directory;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use stockade_policy::leftovers_directory;

pub const MAX_RUN_BYTES: u64 = 1 << 30;
const MAX_BYTES: u64 = 4 << 30;
const LIFE: Duration = Duration::from_secs(7 * 24 * 3600);

/// What one run left. Its directory is called `TIME_BYTES_RANDOM`.
pub struct Entry {
    pub dir: PathBuf,
    pub time: SystemTime,
    pub bytes: u64,
}

/// Removes the entries that are too old, and the oldest of those that leave no `room`. Returns the
/// rest, the latest first.
pub fn prune(state: &Path, room: u64) -> Vec<Entry> {
    let parse = |found: fs::DirEntry| {
        let name = found.file_name().into_string().ok()?;
        let mut fields = name.split('_');
        let time = humantime::parse_rfc3339(&fields.next()?.replace('.', ":")).ok()?;
        Some(Entry { dir: found.path(), time, bytes: fields.next()?.parse().ok()? })
    };
    let found = leftovers_directory(state).read_dir().into_iter().flatten().flatten();
    let mut entries = Vec::from_iter(found.filter_map(parse));
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.time));
    let mut total = room;
    entries.retain(|entry| {
        total += entry.bytes;
        let is_expired = total > MAX_BYTES || entry.time.elapsed().is_ok_and(|age| age > LIFE);
        !is_expired || crate::tree::remove(&entry.dir).is_err()
    });
    entries
}

pub struct NewEntry {
    pub dir: PathBuf,
}

impl NewEntry {
    pub fn create(state: &Path, bytes: u64) -> io::Result<Self> {
        let parent = leftovers_directory(state);
        make_own_directory(&parent)?;
        prune(state, bytes);
        let time =
            humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', ".");
        let dir = tempfile::Builder::new()
            .prefix(&format!("{time}_{bytes}_"))
            .tempdir_in(parent.canonicalize()?)?;
        Ok(Self { dir: dir.keep() })
    }

    /// Where `path` goes, with the directories above it made. None of them is a link that was added.
    fn place(&self, path: &Path) -> io::Result<PathBuf> {
        let mut place = self.dir.clone();
        for name in path.parent().into_iter().flatten().skip(1) {
            place.push(name);
            if !place.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
                fs::create_dir(&place)?;
            }
        }
        Ok(place.join(path.file_name().unwrap_or_default()))
    }

    pub fn add_file(&self, path: &Path, source: &File) -> io::Result<()> {
        let copy = File::create_new(self.place(path)?)?;
        crate::sparse::copy(source, &copy)?;
        let meta = source.metadata()?;
        copy.set_modified(meta.modified()?)?;
        copy.set_permissions(Permissions::from_mode(meta.mode() & 0o755 | 0o600))
    }

    pub fn add_link(&self, path: &Path, text: &OsStr) -> io::Result<()> {
        std::os::unix::fs::symlink(text, self.place(path)?)
    }
}
