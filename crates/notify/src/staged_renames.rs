//! Renaming a directory in a layer. overlayfs refuses that for one that the real tree has, so the
//! supervisor links all that is in it into a new directory, and then removes the old one.

use super::Notifier;
use super::caller::{Caller, read_link};
use super::decode::Place;
use rustix::fs::{
    self, AtFlags, Dir, FileType, Mode, OFlags, RenameFlags, StatxFlags, Timespec, Timestamps,
};
use rustix::io::{Errno, Result};
use std::ffi::{CStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use stockade_jail::sys::path_of;

const MAX_DEPTH: usize = 200;
const UNFINISHED: &CStr = c".stockade-renaming";

/// A name in a directory of the sandbox's own mounts.
struct Entry {
    dir: OwnedFd,
    name: OsString,
    path: PathBuf,
}

impl Entry {
    fn at(caller: &Caller, place: Place) -> Option<Self> {
        let given = PathBuf::from(caller.string(place.path?).ok()?);
        let name = given.file_name()?.to_owned();
        let dir = caller.open_path(place.dir, &Path::new(".").join(given.parent()?), true).ok()?;
        caller.listener.confirm(&caller.call).ok()?;
        Some(Self { path: read_link(&path_of(&dir)).ok()?.join(&name), dir, name })
    }
}

impl Notifier {
    /// Gives nothing if the kernel is to decide.
    pub(super) fn rename_in_layer(
        &self,
        caller: &Caller,
        from: Place,
        to: Place,
        flags: u32,
    ) -> Option<Result<()>> {
        let from = Entry::at(caller, from)?;
        let old = open_directory(from.dir.as_fd(), &from.name).ok()?;
        let to = Entry::at(caller, to)?;
        let files = &self.policy.files;
        // From outside the sandbox's namespace, its mounts would not stop us.
        let is_free = |path: &Path| {
            files.is_writable(path)
                && files.rules.get(path).is_none()
                && !files.leads_to_restriction(path)
        };
        let mount = mount_of(old.as_fd()).ok()?;
        let flags =
            RenameFlags::from_bits(flags).filter(|it| (*it - RenameFlags::NOREPLACE).is_empty())?;
        if !is_free(&from.path)
            || !is_free(&to.path)
            || [&from, &to].iter().any(|it| mount_of(it.dir.as_fd()) != Ok(mount))
        {
            return None;
        }
        match fs::renameat_with(&from.dir, &from.name, &to.dir, &to.name, flags) {
            Err(Errno::XDEV) => {}
            renamed => return Some(renamed),
        }
        let copied = link_tree(&old, to.dir.as_fd(), UNFINISHED, 0).map_err(|_| Errno::XDEV);
        let placed =
            copied.and_then(|()| fs::renameat_with(&to.dir, UNFINISHED, &to.dir, &to.name, flags));
        if placed.is_err() {
            let _ = remove_tree(to.dir.as_fd(), UNFINISHED, 0);
        }
        Some(placed.and_then(|()| remove_tree(from.dir.as_fd(), &from.name, 0)))
    }
}

fn open_directory(dir: BorrowedFd, name: impl rustix::path::Arg) -> Result<OwnedFd> {
    fs::openat(dir, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn mount_of(file: BorrowedFd) -> Result<u64> {
    fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).map(|it| it.stx_mnt_id)
}

/// Each name in `dir`, and whether it is a directory.
fn names(dir: &OwnedFd) -> Result<Vec<(std::ffi::CString, bool)>> {
    let entries = Dir::read_from(dir)?.collect::<Result<Vec<_>>>()?;
    let named = entries.iter().filter(|entry| ![c".", c".."].contains(&entry.file_name()));
    Ok(named
        .map(|entry| (entry.file_name().into(), entry.file_type() == FileType::Directory))
        .collect())
}

/// A file that is covered by a mount cannot be linked, so then all of this fails.
fn link_tree(old: &OwnedFd, parent: BorrowedFd, name: &CStr, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH || mount_of(old.as_fd())? != mount_of(parent)? {
        return Err(Errno::XDEV);
    }
    let stat = fs::fstat(old)?;
    let inside = names(old)?;
    fs::mkdirat(parent, name, Mode::RWXU)?;
    let new = open_directory(parent, name)?;
    for (name, is_directory) in inside {
        if is_directory {
            link_tree(&open_directory(old.as_fd(), &name)?, new.as_fd(), &name, depth + 1)?;
        } else {
            fs::linkat(old, &name, &new, &name, AtFlags::empty())?;
        }
    }
    let modified = Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ };
    fs::futimens(&new, &Timestamps { last_access: modified, last_modification: modified })?;
    fs::fchmod(new, Mode::from_raw_mode(stat.st_mode))
}

fn remove_tree(
    parent: BorrowedFd,
    name: impl rustix::path::Arg + Copy,
    depth: usize,
) -> Result<()> {
    let dir = open_directory(parent, name)?;
    if depth > MAX_DEPTH || mount_of(dir.as_fd())? != mount_of(parent)? {
        return Err(Errno::BUSY);
    }
    fs::fchmod(&dir, Mode::RWXU)?;
    for (name, is_directory) in names(&dir)? {
        if is_directory {
            remove_tree(dir.as_fd(), &*name, depth + 1)?;
        } else {
            fs::unlinkat(&dir, &name, AtFlags::empty())?;
        }
    }
    fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
}
