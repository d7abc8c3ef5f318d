//! Working in trees that a run can change.

use rustix::fs::{self, AtFlags, Mode, OFlags, openat};
use std::ffi::{OsStr, OsString};
use std::fs::{Metadata, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::UNIX_EPOCH;
use stockade_policy::paths::is_missing;
use stockade_policy::project::HELD;
use stockade_policy::text::quoted;

/// Leaves room for the suffix in the longest name that a filesystem takes.
const LONGEST_STEM: usize = 200;

/// Makes a failure say which path it was about.
pub fn naming<T>(path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", quoted(path))))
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

pub fn lstat(path: &Path) -> io::Result<Option<Metadata>> {
    match path.symlink_metadata() {
        Ok(meta) => Ok(Some(meta)),
        Err(error) if is_missing(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    std::fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Removes a tree of ours, however deep it is and whatever modes a run has left in it.
pub fn remove(top: &Path) -> io::Result<()> {
    match lstat(top)? {
        Some(meta) if meta.is_dir() => set_mode(top, 0o700)?,
        Some(_) => return std::fs::remove_file(top),
        None => return Ok(()),
    }
    let mut pending = vec![top.to_owned()];
    let mut moved = 0;
    while let Some(dir) = pending.pop() {
        let entries = dir.read_dir()?.map(|entry| Ok(entry?.path()));
        for mut path in entries.collect::<io::Result<Vec<_>>>()? {
            if !path.symlink_metadata()?.is_dir() {
                // At once, so that on a full filesystem there is room for the renames below.
                std::fs::remove_file(&path)?;
                continue;
            }
            set_mode(&path, 0o700)?;
            // Deep directories are brought to the top, so that no path grows too long to use.
            if path.as_os_str().len() > top.as_os_str().len() + 512 {
                let near = loop {
                    moved += 1;
                    let near = top.join(format!("deep-{moved}"));
                    if lstat(&near)?.is_none() {
                        break near;
                    }
                };
                std::fs::rename(&path, &near)?;
                path = near;
            }
            pending.push(path);
        }
    }
    std::fs::remove_dir_all(top)
}

/// A name in `dir` under which `name` can be set aside.
pub fn free_name(dir: &OwnedFd, name: &OsStr) -> OsString {
    let stem = &name.as_bytes()[..name.len().min(LONGEST_STEM)];
    let mut number = 1_u64;
    loop {
        let suffix = if number == 1 { HELD.to_owned() } else { format!("{HELD}-{number}") };
        let held = OsString::from_vec([stem, suffix.as_bytes()].concat());
        if fs::statat(dir, &held, AtFlags::SYMLINK_NOFOLLOW).is_err() {
            return held;
        }
        // A run can leave any number of them.
        number = if number < 100 {
            number + 1
        } else {
            number.max(UNIX_EPOCH.elapsed().map_or(0, |it| it.as_nanos() as u64)) + 1
        };
    }
}
