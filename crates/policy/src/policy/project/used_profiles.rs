//! The profiles that earlier runs have used. A run that changed one would widen the next that names it.

use crate::policy::paths::Recorder;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Where stockade keeps what it must not forget. Every policy keeps runs from writing here.
pub fn state_dir() -> PathBuf {
    let configured = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let base = configured.filter(|path| path.is_absolute());
    base.unwrap_or_else(|| crate::accounts::home_dir().join(".local/state")).join("stockade")
}

/// Absolute paths, each followed by a NUL.
pub fn list_file() -> PathBuf {
    state_dir().join("used-profiles")
}

pub fn read(recorder: &Recorder) -> Vec<PathBuf> {
    let list = std::fs::read(recorder.reading(&list_file())).unwrap_or_default();
    let paths = list.split(|&byte| byte == 0).filter(|path| path.starts_with(b"/"));
    paths.map(|path| OsStr::from_bytes(path).into()).collect()
}
