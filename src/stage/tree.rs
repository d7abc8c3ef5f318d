//! Reading trees that a run has made or could have: no link in them is followed.

use super::manifest::State;
use crate::policy::digest;
use crate::policy::paths::is_missing;
use crate::profile::Digest;
use rustix::fs::{Mode, OFlags, openat};
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Set-id bits are no part of what is compared or applied.
const PERMISSIONS: u32 = 0o1777;

/// Files whose owner has been given back rights that a run took away, until this is dropped.
#[derive(Default)]
pub struct Unlocked(Vec<(PathBuf, u32)>);

impl Unlocked {
    pub fn add(&mut self, path: &Path, rights: u32) {
        let Ok(meta) = path.symlink_metadata() else { return };
        if !meta.is_symlink()
            && meta.mode() & rights != rights
            && set_mode(path, meta.mode() | rights).is_ok()
        {
            self.0.push((path.to_owned(), meta.mode()));
        }
    }

    /// Opens the way down from `top` to `path`, and `path` itself for reading.
    pub fn reach(top: &Path, path: &Path) -> Self {
        let mut unlocked = Self::default();
        let dirs: Vec<_> =
            path.ancestors().skip(1).take_while(|dir| dir.starts_with(top)).collect();
        dirs.into_iter().rev().for_each(|dir| unlocked.add(dir, 0o100));
        unlocked.add(path, 0o400);
        unlocked
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|(path, mode)| _ = set_mode(path, *mode));
    }
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(mode))
}

pub fn look(path: &Path) -> io::Result<Option<Metadata>> {
    path.symlink_metadata()
        .map(Some)
        .or_else(|error| if is_missing(&error) { Ok(None) } else { Err(error) })
}

/// Whether every directory between `root` and `path` is a directory, and not a link to one.
pub fn is_reachable(root: &Path, path: &Path) -> bool {
    path.ancestors()
        .skip(1)
        .take_while(|dir| dir.starts_with(root))
        .all(|dir| dir.symlink_metadata().is_ok_and(|it| it.is_dir()))
}

/// What is at `path`, which `meta` describes.
pub fn state(path: &Path, meta: &Metadata) -> io::Result<State> {
    let mode = meta.mode() & PERMISSIONS;
    Ok(if meta.is_dir() {
        State::Directory { mode }
    } else if meta.is_symlink() {
        State::Link { digest: digest::of_bytes(path.read_link()?.as_os_str().as_encoded_bytes()) }
    } else if meta.is_file() {
        let _unlocked = Unlocked::reach(path, path);
        State::File { mode, digest: hash(open(path)?)? }
    } else {
        State::Special
    })
}

fn hash(mut file: File) -> io::Result<Digest> {
    use sha2::Digest as _;
    let (mut hasher, mut buffer) = (sha2::Sha256::new(), [0; 32 << 10]);
    while let length @ 1.. = io::Read::read(&mut file, &mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(Digest(hasher.finalize().into()))
}

/// What the real tree at `root` has at `path` now.
pub fn current(root: &Path, path: &Path) -> io::Result<Option<State>> {
    let meta = if is_reachable(root, path) { look(path)? } else { None };
    meta.map(|meta| state(path, &meta)).transpose()
}

pub fn open(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(
        path,
        OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?
    .into())
}

/// Opens the directory at the real path `dir`, failing if a link has appeared on the way.
pub fn open_directory(dir: &Path) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    const SEARCH: OFlags = OFlags::PATH;
    #[cfg(not(target_os = "linux"))]
    const SEARCH: OFlags = OFlags::RDONLY;
    let flags = SEARCH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let root = rustix::fs::open("/", flags, Mode::empty())?;
    Ok(dir.iter().skip(1).try_fold(root, |at, name| openat(at, name, flags, Mode::empty()))?)
}

/// Removes a tree of ours, whatever modes a run has left in it.
pub fn remove(dir: &Path) -> io::Result<()> {
    let mut pending = Vec::from_iter(look(dir)?.filter(Metadata::is_dir).map(|_| dir.to_owned()));
    while let Some(dir) = pending.pop() {
        let _ = set_mode(&dir, 0o700);
        let entries = dir.read_dir().into_iter().flatten().flatten();
        pending.extend(
            entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()),
        );
    }
    std::fs::remove_dir_all(dir)
        .or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
}
