//! What is notable in one directory.

use super::tree::{Finding, Scope};
use crate::policy::names::{NAMES, name_of};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The parts of a `.git` that hold only data, and most of its directories.
const GIT_DATA: [&[u8]; 6] = [b"objects", b"refs", b"logs", b"lfs", b"rr-cache", b"reftable"];
/// Leaves room, below the longest path that the system takes, for the names in a git directory.
const LONGEST_PATH: usize = libc::PATH_MAX as usize - 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Found {
    /// It has the name of a file or directory of secrets.
    Secret,
    /// It has the name of a file that mixes settings and credentials.
    Mixed,
    /// At a project's root, it would be or hold what some tool acts on unasked.
    Autorun,
    DotGit,
    /// A directory that git would take for a repository.
    GitDirectory,
    Fifo,
    /// In a suspect git directory: neither a regular file nor a directory.
    Irregular,
    HardLink {
        device: u64,
        inode: u64,
        links: u64,
        size: u64,
    },
    /// A directory that cannot be listed.
    Closed,
    /// A directory whose path is too long to work with.
    TooDeep,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Note {
    /// Empty for the directory itself.
    pub name: Vec<u8>,
    pub found: Found,
}

#[derive(Default)]
pub(super) struct Listing {
    /// From before it was read. Absent if it could not be.
    pub stat: Option<Stat>,
    pub names: usize,
    pub notes: Vec<Note>,
    /// Those to enter, from the root.
    pub directories: Vec<PathBuf>,
}

pub(super) fn or_dot(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }
}

pub(super) fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Gives nothing if there is no directory at `path`, which starts at `root`.
pub(super) fn list(root: &OwnedFd, path: &Path, scope: &Scope) -> io::Result<Option<Listing>> {
    let only = |found| {
        Ok(Some(Listing { notes: vec![Note { name: Vec::new(), found }], ..Listing::default() }))
    };
    let whole = scope.root.join(path);
    if whole.as_os_str().len() > LONGEST_PATH {
        return only(Found::TooDeep);
    }
    match read(root, path, &whole, scope) {
        Ok(listing) => Ok(Some(listing)),
        Err(errno) if is_gone(errno) => Ok(None),
        Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(errno.into()),
        Err(_) => only(Found::Closed),
    }
}

fn read(root: &OwnedFd, path: &Path, whole: &Path, scope: &Scope) -> rustix::io::Result<Listing> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut dir = Dir::new(fs::openat(root, or_dot(path), flags, Mode::empty())?)?;
    // By a name, which needs the right to search it.
    let stat = fs::statat(dir.fd()?, c".", AtFlags::empty())?;
    let mut entries = Vec::new();
    while let Some(entry) = dir.read().transpose()? {
        if ![c".", c".."].contains(&entry.file_name()) {
            entries.push(entry);
        }
    }
    let has =
        |name: &[u8]| entries.iter().any(|it| it.file_name().to_bytes().eq_ignore_ascii_case(name));
    let is_git = has(b"HEAD") && (has(b"commondir") || has(b"objects") && has(b"refs"));
    let is_in_dot_git = whole.iter().any(|part| part == ".git");
    let mut listing = Listing { stat: Some(stat), names: entries.len(), ..Listing::default() };
    if is_git {
        listing.notes.push(Note { name: Vec::new(), found: Found::GitDirectory });
    }
    for entry in &entries {
        let name = entry.file_name().to_bytes();
        let mut note = |found| listing.notes.push(Note { name: name.into(), found });
        let mut kind = entry.file_type();
        if kind == FileType::Unknown || kind.is_file() && scope.is_writable && !is_in_dot_git {
            let Ok(stat) = fs::statat(dir.fd()?, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)
            else {
                continue;
            };
            kind = FileType::from_raw_mode(stat.st_mode);
            if kind.is_file() && stat.st_nlink > 1 && scope.is_writable {
                note(hard_link(&stat));
            }
        }
        if let Some(found) = by_name(name_of(whole), name, kind, is_git) {
            note(found);
        }
        if NAMES.hold.below(name).next().is_some() {
            note(Found::Autorun);
        }
        if scope.is_suspect && !kind.is_file() && !kind.is_dir() {
            note(Found::Irregular);
        }
        let is_data = is_git && is_in_dot_git && !scope.is_suspect && GIT_DATA.contains(&name);
        let name = OsStr::from_bytes(name);
        if kind.is_dir() && !is_data && !scope.skipped.contains(&whole.join(name)) {
            listing.directories.push(path.join(name));
        }
    }
    listing.notes.sort();
    Ok(listing)
}

#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
fn hard_link(stat: &Stat) -> Found {
    Found::HardLink {
        device: stat.st_dev as u64,
        inode: stat.st_ino as u64,
        links: stat.st_nlink as u64,
        size: stat.st_size as u64,
    }
}

/// What a file is taken for by its name, in a directory that is called `parent` and may be git's.
pub(super) fn by_name(parent: &[u8], name: &[u8], kind: FileType, in_git: bool) -> Option<Found> {
    if name.eq_ignore_ascii_case(b".git") {
        Some(Found::DotGit)
    } else if kind.is_dir() {
        NAMES.mask.directories.matches(name).then_some(Found::Secret)
    } else if NAMES.mask.is_secret(name) {
        Some(Found::Secret)
    } else if NAMES.redact.is_mixed(parent, name)
        || in_git && matches!(name, b"config" | b"config.worktree")
    {
        Some(Found::Mixed)
    } else {
        kind.is_fifo().then_some(Found::Fifo)
    }
}

/// What is notable in the directory `dir` itself.
pub(super) fn shallow(dir: &Path) -> Vec<Finding> {
    let scope = Scope { root: dir.into(), ..Scope::default() };
    let root = fs::open(dir, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    let listing = root.ok().and_then(|root| list(&root, "".as_ref(), &scope).ok()?);
    listing.unwrap_or_default().notes.iter().map(|note| note.finding(dir, "".as_ref())).collect()
}

impl Note {
    /// For the directory at `path` below `root`.
    pub(super) fn finding(&self, root: &Path, path: &Path) -> Finding {
        let mut whole = root.to_owned();
        whole.extend(
            [path.as_os_str(), OsStr::from_bytes(&self.name)].iter().filter(|it| !it.is_empty()),
        );
        (whole, self.found)
    }
}
