//! A process outside the walls that clears up after a sandbox, even one whose supervisor was killed.
#![expect(unsafe_code)]

use super::mark::Mark;
use crate::sys::{darwin, signals};
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A process that is stuck in the kernel must not hold up the end of a run for ever.
const MOST_SWEEPS: u32 = 1000;

/// Ends the sandbox and removes the directories `made` when `lifeline` is closed.
pub fn main(mut lifeline: &UnixStream, mark: &Mark, buffer: &mut [i32], made: &[PathBuf]) {
    // Out of reach of a signal to the supervisor's whole group.
    let _ = rustix::process::setsid();
    // SAFETY: this process only ever exits, and uses no other descriptor again.
    if unsafe { darwin::close_all_but(&mut [lifeline.as_raw_fd()]) }.is_ok() {
        let _ = lifeline.read_exact(&mut [0]);
    }
    for _ in 0..MOST_SWEEPS {
        let living = mark.bearers(buffer).filter(|&pid| darwin::usage(pid).is_some());
        if living.filter(|&pid| stockade_jail::sys::kill(pid, libc::SIGKILL).is_ok()).count() == 0 {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    // Nothing was allocated before this, so nothing could keep the processes from being ended.
    for dir in made {
        if fs::remove_dir_all(dir).is_err() {
            unlock(dir);
            let _ = fs::remove_dir_all(dir);
        }
    }
}

/// Undoes the modes and flags that keep a tree from being removed.
fn unlock(top: &Path) {
    let mut pending = vec![top.to_owned()];
    while let Some(path) = pending.pop() {
        let _ = darwin::clear_flags(&path);
        if path.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
            let _ = fs::set_permissions(&path, Permissions::from_mode(0o700));
            pending.extend(fs::read_dir(&path).into_iter().flatten().flatten().map(|it| it.path()));
        }
    }
}
