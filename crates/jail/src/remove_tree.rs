//! Removing a tree that a run has filled, with no allocation, recursion or following of links.

use rustix::fs::{self, AtFlags, Mode, OFlags, RawDir};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub fn open_directory(parent: BorrowedFd, name: &CStr) -> Result<OwnedFd> {
    fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Removes the directory `top`, which is at `path`, by moving what is deep in it up to the top.
pub fn remove_tree(path: &CStr, top: OwnedFd) -> Result<()> {
    fs::fchmod(&top, Mode::RWXU)?;
    let mut moved = 0u64;
    let mut has_more = true;
    while std::mem::take(&mut has_more) {
        let mut hoist = |dir: BorrowedFd, name: &CStr| loop {
            moved += 1;
            match fs::renameat_with(dir, name, &top, DecInt::new(moved), fs::RenameFlags::NOREPLACE)
            {
                Err(Errno::EXIST) => {}
                result => break result,
            }
        };
        remove_entries(top.as_fd(), c".", &mut |top, name| {
            has_more = true;
            remove_entries(top, name, &mut hoist)
        })?;
    }
    fs::rmdir(path)
}

/// Removes the files and empty directories in `parent`'s `name`, and gives the rest to `deeper`.
fn remove_entries(
    parent: BorrowedFd,
    name: &CStr,
    deeper: &mut dyn FnMut(BorrowedFd, &CStr) -> Result<()>,
) -> Result<()> {
    let dir = open_directory(parent, name)?;
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(&dir, &mut buffer);
    while let Some(entry) = entries.next() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        let removed = match fs::unlinkat(&dir, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => fs::unlinkat(&dir, name, AtFlags::REMOVEDIR),
            result => result,
        };
        match removed {
            Err(Errno::NOTEMPTY) => {
                fs::chmodat(&dir, name, Mode::RWXU, AtFlags::empty())?;
                deeper(dir.as_fd(), name)?;
            }
            Err(Errno::NOENT) => {}
            result => result?,
        }
    }
    Ok(())
}
