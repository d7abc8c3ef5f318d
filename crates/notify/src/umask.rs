//! Giving what the supervisor makes the mode that the caller's own call would have. A thread cannot
//! have a umask of its own where `unshare` is forbidden.

use super::caller::Caller;
use rustix::fs::{self, Mode};
use rustix::io::Result;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use stockade_jail::sys::path_of;

/// `mode`, less the caller's umask.
pub(super) fn masked(caller: &Caller, mode: u32) -> Result<Mode> {
    let umask = caller.field("status", "Umask:", 8)?;
    Ok(Mode::from_raw_mode(mode & 0o7777 & !umask))
}

pub(super) fn own_umask() -> Mode {
    static UMASK: LazyLock<u32> = LazyLock::new(|| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let value = status.lines().find_map(|line| line.strip_prefix("Umask:"));
        value.and_then(|it| u32::from_str_radix(it.trim(), 8).ok()).unwrap_or(0)
    });
    Mode::from_raw_mode(*UMASK)
}

/// `file` has just been made with `mode`.
pub(super) fn undo_own_umask(file: &OwnedFd, mode: Mode) -> Result<()> {
    let lost = mode & own_umask();
    if lost.is_empty() {
        return Ok(());
    }
    fs::chmod(path_of(file), Mode::from_raw_mode(fs::fstat(file)?.st_mode) | lost)
}
