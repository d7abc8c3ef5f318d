//! Reading trees that a run has made or could have: no link in them is followed.

use crate::sparse;
pub use crate::tree::{lstat, naming, open_directory, remove, set_mode};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use stockade_policy::digest;
use stockade_policy::paths::Node;
use stockade_policy::profile::Digest;

/// Set-id bits are no part of what is compared or applied.
const PERMISSIONS: u32 = 0o1777;
/// A larger file is hashed without its holes.
const MOST_HASHED_WHOLE: u64 = 1 << 30;

/// What is at a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum State {
    File {
        mode: u32,
        digest: Digest,
    },
    Directory {
        mode: u32,
    },
    /// The digest is of its text.
    Link {
        digest: Digest,
    },
    /// A socket, FIFO or device. None is ever brought from a stage.
    Special,
}

impl State {
    pub fn is_directory(state: Option<Self>) -> bool {
        matches!(state, Some(Self::Directory { .. }))
    }
}

/// Files whose owner has been given back rights that a run took away, until this is dropped.
#[derive(Default)]
pub struct Unlocked(Vec<(PathBuf, u32)>);

impl Unlocked {
    pub fn add(&mut self, path: &Path, rights: u32) {
        let Ok(meta) = path.symlink_metadata() else { return };
        // No mode keeps root out.
        if !meta.is_symlink()
            && !rustix::process::geteuid().is_root()
            && meta.mode() & rights != rights
            && set_mode(path, meta.mode() | rights).is_ok()
        {
            self.0.push((path.to_owned(), meta.mode()));
        }
    }

    /// Opens the way down from `top` to `path`, unless something on it is not a directory.
    pub fn way_to(top: &Path, path: &Path) -> Option<Self> {
        let mut unlocked = Self::default();
        let dirs: Vec<_> =
            path.ancestors().skip(1).take_while(|dir| dir.starts_with(top)).collect();
        for dir in dirs.into_iter().rev() {
            if dir.symlink_metadata().ok().filter(Metadata::is_dir)?.mode() & 0o100 == 0 {
                unlocked.add(dir, 0o100);
            }
        }
        Some(unlocked)
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        for (path, mode) in self.0.iter().rev() {
            let _ = set_mode(path, *mode);
        }
    }
}

pub fn has_changed_since(meta: &Metadata, time: i64) -> bool {
    Node::stamp(meta.ctime(), meta.ctime_nsec()) > time
}

/// What is at `path`, which `meta` describes.
pub fn state(path: &Path, meta: &Metadata) -> io::Result<State> {
    let mode = meta.mode() & PERMISSIONS;
    Ok(if meta.is_dir() {
        State::Directory { mode }
    } else if meta.is_symlink() {
        State::Link { digest: digest::of_bytes(path.read_link()?.as_os_str().as_encoded_bytes()) }
    } else if meta.is_file() {
        State::File { mode, digest: hash(path, meta)? }
    } else {
        State::Special
    })
}

fn hash(path: &Path, meta: &Metadata) -> io::Result<Digest> {
    match open(path) {
        Ok(file) if meta.len() <= MOST_HASHED_WHOLE => digest::of_reader(file),
        Ok(file) => sparse::digest(&file),
        // Another user's file that is closed to us is known by its ctime, which nobody can set.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let stamp = format!("inode {} {} {}", meta.ino(), meta.ctime(), meta.ctime_nsec());
            Ok(digest::of_bytes(stamp.as_bytes()))
        }
        Err(error) => Err(error),
    }
}

/// The other form in which a stored stage may describe a large or closed file.
pub fn state_by_size_and_time(meta: &Metadata) -> State {
    let stamp = format!("{} {} {}", meta.len(), meta.mtime(), meta.mtime_nsec());
    State::File { mode: meta.mode() & PERMISSIONS, digest: digest::of_bytes(stamp.as_bytes()) }
}

/// What the real tree at `root` has at `path` now.
pub fn current(root: &Path, path: &Path) -> io::Result<Option<State>> {
    let Some(_way) = Unlocked::way_to(root, path) else { return Ok(None) };
    lstat(path)?.map(|meta| state(path, &meta)).transpose()
}

/// Opens a file for reading, even if its mode keeps its owner out.
pub fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let open = || rustix::fs::open(path, flags, Mode::empty());
    let mut unlocked = Unlocked::default();
    let file = open().or_else(|_| {
        unlocked.add(path, 0o400);
        open()
    });
    Ok(file?.into())
}

pub fn names(dir: &Path) -> io::Result<Vec<OsString>> {
    let mut unlocked = Unlocked::default();
    unlocked.add(dir, 0o400);
    dir.read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
}
