//! Mounting over a file in a running sandbox. Init has no capability left, so a short-lived
//! process of the supervisor's enters the sandbox's namespaces to do it.

use crate::init::mounts::{attach, attributes, copy, new_filesystem, open};
use crate::spec::Mode;
use crate::sys::{clone, confine};
use rustix::fs::{self, CWD, OFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::move_into_link_name_space;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

/// Only an attached mount can be copied, and nothing is kept here.
const WORKBENCH: &CStr = c"/proc/fs";

/// What to show, read-only, in place of a file.
#[derive(Debug, Clone, Copy)]
pub enum Shown<'a> {
    Itself,
    /// A file or directory that cannot be opened.
    Closed,
    File(&'a [u8]),
}

/// Covers the absolute `path` in the mount namespace `mounts`.
#[expect(unsafe_code)]
pub fn cover(mounts: BorrowedFd, path: &CStr, shown: Shown) -> Result<()> {
    let child =
        || clone::exit(enter_and_cover(mounts, path, shown).err().map_or(0, Errno::raw_os_error));
    // SAFETY: the child does not allocate, lock or print.
    let status = unsafe { clone::fork(0, None, child) }?.wait()?.ok_or(Errno::CHILD)?.status;
    match status {
        0 => Ok(()),
        _ if libc::WIFEXITED(status) => Err(Errno::from_raw_os_error(libc::WEXITSTATUS(status))),
        _ => Err(Errno::INTR),
    }
}

fn enter_and_cover(mounts: BorrowedFd, path: &CStr, shown: Shown) -> Result<()> {
    move_into_link_name_space(confine::owner_of(mounts)?.as_fd(), None)?;
    move_into_link_name_space(mounts, None)?;
    let target = open(CWD, path, OFlags::NOFOLLOW)?;
    let mount = if let Shown::Itself = shown {
        copy(CWD, path)?
    } else {
        let tmpfs = new_filesystem(c"tmpfs", &[(c"mode", c"0")])?;
        let is_directory = fs::FileType::from_raw_mode(fs::fstat(&target)?.st_mode).is_dir();
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let file = fs::openat(&tmpfs, c"file", flags, fs::Mode::empty())?;
        if let Shown::File(contents) = shown {
            fs::fchmod(&file, 0o644.into())?;
            if rustix::io::write(&file, contents)? != contents.len() {
                return Err(Errno::NOSPC);
            }
        }
        attach(&tmpfs, &open(CWD, WORKBENCH, OFlags::empty())?)?;
        copy(tmpfs.as_fd(), if is_directory { c"." } else { c"file" })?
    };
    let covered = confine::restrict_mount(mount.as_fd(), attributes(Mode::ReadOnly), 0, true)
        .and_then(|()| attach(&mount, &target));
    // Last, because it takes longest.
    let _ = unmount(WORKBENCH, UnmountFlags::DETACH);
    covered
}
