//! Giving what the supervisor makes the mode that the caller's own call would have. A thread cannot
//! have a umask of its own where `unshare` is forbidden.

use super::caller::Caller;
use rustix::fs::{self, Mode};
use rustix::io::{Errno, Result};
use std::cell::RefCell;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use stockade_jail::sys::{errno, path_of};

/// Keeps the last caller's `status` open, since opening it costs more than reading it.
#[derive(Default)]
pub(super) struct Umasks(RefCell<Option<(i32, File)>>);

impl Umasks {
    /// `mode`, less the caller's umask.
    pub(super) fn apply(&self, caller: &Caller, mode: u32) -> Result<Mode> {
        let mut last = self.0.borrow_mut();
        let thread = caller.call.thread;
        // The file of a thread that has gone cannot be read, even once its id is another's.
        let known = last.as_ref().filter(|(of, _)| *of == thread).and_then(|(_, it)| umask_in(it));
        let umask = match known {
            Some(umask) => umask,
            None => {
                let status = File::open(caller.proc("status")).map_err(errno)?;
                umask_in(&last.insert((thread, status)).1).ok_or(Errno::SRCH)?
            }
        };
        Ok(Mode::from_raw_mode(mode & 0o7777 & !umask))
    }
}

fn umask_in(status: &File) -> Option<u32> {
    // It is the second line, and the first is short.
    let mut start = [0; 128];
    let length = rustix::io::pread(status, &mut start, 0).ok()?;
    let start = String::from_utf8_lossy(&start[..length]);
    u32::from_str_radix(start.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8).ok()
}

pub(super) fn own_umask() -> Mode {
    static UMASK: LazyLock<Option<u32>> =
        LazyLock::new(|| umask_in(&File::open("/proc/self/status").ok()?));
    Mode::from_raw_mode(UMASK.unwrap_or(0))
}

/// `file` has just been made with `mode`.
pub(super) fn undo_own_umask(file: &OwnedFd, mode: Mode) -> Result<()> {
    let lost = mode & own_umask();
    if lost.is_empty() {
        return Ok(());
    }
    fs::chmod(path_of(file), Mode::from_raw_mode(fs::fstat(file)?.st_mode) | lost)
}
