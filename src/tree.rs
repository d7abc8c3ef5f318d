//! Working in trees that a run can change.

use rustix::fs::{Mode, OFlags, openat};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use stockade_policy::text::quoted;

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
