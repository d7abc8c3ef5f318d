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
