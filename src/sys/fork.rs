//! libc's fork, whose child may allocate.

use rustix::io::Result;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use stockade_jail::sys::{check, set_handler};

#[cfg(target_os = "macos")]
pub use super::darwin::close_all_but;
#[cfg(target_os = "linux")]
pub use stockade_jail::sys::close_all_but;

/// Runs `child` in a copy of this process, with every signal blocked.
///
/// # Safety
/// The copy of a threaded caller holds locks that will never be released, so `child` must take none
/// but malloc's, which libc renews.
pub unsafe fn fork(child: impl FnOnce()) -> Result<i32> {
    let mut all = MaybeUninit::<libc::sigset_t>::zeroed();
    let mut previous = MaybeUninit::<libc::sigset_t>::zeroed();
    // SAFETY: the masks are live locals. The child ends in _exit, and so never returns or unwinds
    // into the caller's code.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), previous.as_mut_ptr());
        let pid = check(libc::fork());
        if pid == Ok(0) {
            let _ = set_handler(libc::SIGCHLD, libc::SIG_DFL);
            libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), std::ptr::null_mut());
        pid
    }
}

/// Makes every descriptor but `keep` a socket on which nothing ever comes. A library that remembers
/// one from before the fork, as tokio does for signals, would fail if it were closed.
///
/// # Safety
/// Their owners must never be dropped.
#[cfg(target_os = "linux")]
pub unsafe fn blank_all_but(keep: i32) -> std::io::Result<()> {
    use std::os::fd::IntoRawFd;
    let open = stockade_jail::procfs::numbers_in("/proc/self/fd")?;
    let blank = std::os::unix::net::UnixDatagram::unbound()?;
    blank.set_nonblocking(true)?;
    let blank = blank.into_raw_fd();
    for fd in open.into_iter().filter(|&fd| fd != keep) {
        // SAFETY: the caller's promise.
        check(unsafe { libc::dup2(blank, fd) })?;
    }
    Ok(())
}
