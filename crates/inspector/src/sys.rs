//! What tokio does not offer safely.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use tokio::io::{Interest, unix::AsyncFd};

/// A way to wait until `fd` is ready, which neither reads it nor needs it not to block.
pub fn watch(fd: impl AsFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: it owns the copy, which so stays open and the same for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, interest) }?)
}
