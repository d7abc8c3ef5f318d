//! Opening and replacing files in a git directory for a run.
//!
//! git writes a new index or ref to a lock file, and then renames that. The host's git does so
//! unchecked, and can hold a lock for as long as a hook or an editor runs. So a run may touch only
//! the locks that it made.

use super::Notifier;
use super::writes::Name;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use stockade_jail::sys::{errno, lock};
use stockade_policy::git::{self, names::Checked};
use stockade_policy::paths::Node;
use stockade_policy::text::quoted;

/// Device, inode and time of birth.
type Identity = (u64, u64, i64);

/// The lock files that the run has made.
#[derive(Default)]
pub(crate) struct GitLocks(Mutex<HashMap<PathBuf, Identity>>);

impl GitLocks {
    fn add(&self, path: &Path, meta: &Metadata) {
        lock(&self.0).insert(path.to_owned(), Node::from(meta).identity());
    }

    /// Whether the file `meta`, at `path`, is one that the run made.
    fn holds(&self, path: &Path, meta: &Metadata) -> bool {
        lock(&self.0).get(path) == Some(&Node::from(meta).identity())
    }

    pub(crate) fn forget(&self, path: &Path) {
        lock(&self.0).remove(path);
    }
}

impl Notifier {
    /// Opens `name` for the command to write.
    pub(super) fn open(&self, name: &Name, flags: OFlags, mode: Mode) -> Result<File> {
        if !name.is_git() {
            return name.open(flags, mode);
        }
        if flags.contains(OFlags::CREATE) {
            match name.open(flags | OFlags::EXCL, mode) {
                Ok(file) if name.is_git_lock() => {
                    self.git_locks.add(&name.path, &file.metadata().map_err(errno)?);
                    return Ok(file);
                }
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {}
                made => return made,
            }
        }
        // It is emptied only once it is known which file it is.
        let file = name.open(flags - OFlags::CREATE - OFlags::TRUNC, Mode::empty())?;
        let meta = file.metadata().map_err(errno)?;
        if name.is_git_lock() {
            self.check_lock(name, &meta)?;
        } else if meta.nlink() > 1 {
            // A local clone shares its objects with another repository.
            self.journal.note(format!("{} has another hard link", quoted(&name.path)));
            return Err(Errno::ACCESS);
        }
        if flags.contains(OFlags::TRUNC) {
            fs::ftruncate(&file, 0)?;
        }
        Ok(file)
    }

    fn check_lock(&self, name: &Name, meta: &Metadata) -> Result<()> {
        if self.git_locks.holds(&name.path, meta) {
            return Ok(());
        }
        self.journal.note(format!(
            "{} is not this run's lock; if no git is at work, remove it from outside",
            quoted(&name.path)
        ));
        Err(Errno::ACCESS)
    }

    /// Before `name` is removed or renamed: if it is a lock, it must be the run's.
    pub(super) fn check_if_lock(&self, name: &Name) -> Result<()> {
        if name.is_git_lock() {
            self.check_lock(name, &name.path.symlink_metadata().map_err(errno)?)?;
        }
        Ok(())
    }

    /// Checks that the lock `from` may become `to`, and leaves a fresh copy in its place, because
    /// the command may still have the checked one open.
    pub(super) fn check_and_copy(&self, from: &Name, to: &Name, kind: Checked) -> Result<()> {
        let file = from.open(OFlags::RDONLY, Mode::empty())?;
        let mut contents = Vec::new();
        (&file).take(git::MAX_BYTES).read_to_end(&mut contents).map_err(errno)?;
        let guarded = || self.policy.git_guarded();
        if let Err(objection) = git::check(&to.path, kind, &contents, guarded) {
            let path = quoted(&to.path);
            self.journal.note(format!("{path} was not replaced: the new one {objection}"));
            return Err(Errno::ACCESS);
        }
        let (dir, name) = from.split()?;
        fs::unlinkat(dir, name, AtFlags::empty())?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mut copy = self.open(from, flags, 0o666.into())?;
        copy.write_all(&contents).map_err(errno)?;
        file.metadata().and_then(|meta| copy.set_modified(meta.modified()?)).map_err(errno)
    }
}
