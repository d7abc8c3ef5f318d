//! Making a run's writes to a git directory, which is read-only to the run itself.
//!
//! git writes a new index or ref to a lock file, and then renames that. The host's git does so
//! unchecked, and can hold a lock for as long as a hook or an editor runs. So a run may touch only
//! the locks that it made.

mod install;
mod private;
mod signing;

use super::Notifier;
use super::caller::{Caller, read_link};
use super::decode::{Change, FileCall, Place, is_reading, is_writing};
use super::name::{Name, Writer};
use crate::sys::{self, Response};
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs::{File, Metadata};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use stockade_git::history;
use stockade_jail::procfs;
use stockade_jail::sys::{errno, path_of};
use stockade_policy::git::names::Checked;
use stockade_policy::git::{GitHome, GitWrite};
use stockade_policy::paths::{Node, Resolver};
use stockade_policy::plan::linux::Intercept;
use stockade_policy::text::quoted;
use stockade_policy::{Access, Flag};

/// Device, inode and time of birth.
type Identity = (u64, u64, i64);

/// What the run has done in its git directories.
#[derive(Default)]
pub(crate) struct GitFiles {
    locks: RefCell<HashMap<PathBuf, Identity>>,
    /// The objects that it has added, which are no loss if it deletes them.
    objects: RefCell<HashSet<Identity>>,
    /// The git directories whose refs have been recorded.
    recorded: RefCell<HashSet<PathBuf>>,
}

impl Name {
    fn git_write(&self) -> Option<GitWrite> {
        if let Writer::Git(write) = self.writer { Some(write) } else { None }
    }

    fn metadata(&self) -> Result<Metadata> {
        self.path.symlink_metadata().map_err(errno)
    }
}

impl Notifier {
    /// The places of the git directory that `path` is in.
    fn home_of(&self, path: &Path) -> Result<&GitHome> {
        let dir = self.policy.git.dir_of(path).map(|dir| &dir.path);
        self.policy.git.homes.iter().find(|home| Some(&home.git_dir) == dir).ok_or(Errno::ACCESS)
    }

    fn refuse<T>(&self, note: String) -> Result<T> {
        self.journal.note(note);
        Err(Errno::ACCESS)
    }

    /// Answers a call that reads a private file, or that changes the mode or time of one of git's.
    pub(super) fn handle_for_git(
        &self,
        caller: &Caller,
        call: FileCall,
    ) -> Result<Option<Response>> {
        if !self.intercepts(Intercept::COMMITS) && self.policy.git.lfs_caches.is_empty() {
            return Ok(None);
        }
        let at = match call {
            FileCall::Change { at, change } => {
                return Ok(self.git_change(caller, at, change).map(Response::Return));
            }
            FileCall::Open { at, flags, .. } if is_reading(flags) && !is_writing(flags) => at,
            FileCall::Open { at, flags, .. }
                if flags.contains(OFlags::TRUNC) && self.is_rewriting_pointer(caller, at) =>
            {
                let fd = fs::memfd_create(c"pointer", fs::MemfdFlags::CLOEXEC)?;
                return Ok(Some(Response::Descriptor { fd, close_on_exec: true }));
            }
            // Landlock does not answer this, and gpg takes a lock beside any keyring that it could write.
            FileCall::Access(at, libc::W_OK)
                if self.policy.git.signs && self.is_read_only(caller, at) =>
            {
                return Err(Errno::ACCESS);
            }
            FileCall::Access(at, _) | FileCall::Stat { at, .. } => at,
            _ => return Ok(None),
        };
        let Some(name) = self.private_to_read(caller, at) else { return Ok(None) };
        let file = match name.open(OFlags::RDONLY, Mode::empty()) {
            // A directory, which the view has too.
            Err(Errno::ACCESS) => return Ok(None),
            file => file?,
        };
        Ok(Some(match call {
            FileCall::Open { flags, .. } => Response::Descriptor {
                fd: file.into(),
                close_on_exec: flags.contains(OFlags::CLOEXEC),
            },
            FileCall::Stat { to, mask, .. } => {
                Response::Return(sys::describe_to(caller.call.thread, to, file.as_fd(), mask))
            }
            _ => Response::Return(Ok(())),
        }))
    }

    /// Whenever git enters a submodule, it writes that one's `.git` again with the same contents.
    fn is_rewriting_pointer(&self, caller: &Caller, at: Place) -> bool {
        let Ok(path) = caller.absolute(at) else { return false };
        let is_pointer = |real: PathBuf| {
            real.is_file() && self.policy.files.access(&real) == Some(Access::Protect)
        };
        path.ends_with(".git") && path.canonicalize().is_ok_and(is_pointer) && is_git(caller)
    }

    fn is_read_only(&self, caller: &Caller, at: Place) -> bool {
        let path = caller.absolute(at).ok().and_then(|path| path.canonicalize().ok());
        path.is_some_and(|path| {
            self.policy.files.access(&path) == Some(Access::Read)
                && self.policy.git.dir_of(&path).is_none()
        })
    }

    /// Gives nothing if the walls are to refuse it, as they do in all that follows.
    pub(super) fn git_open(&self, name: &Name, flags: OFlags, mode: Mode) -> Option<Result<File>> {
        let is_replaced = self.setup.replaced_files.iter().any(|(path, _)| *path == name.path);
        match name.git_write() {
            None => Some(self.open_private(name, flags, mode)),
            Some(GitWrite::Private { .. }) => Some(self.make_private(name, flags, mode)),
            Some(GitWrite::Data { .. } | GitWrite::Lock)
                if name.is_file_or_absent() && !is_replaced =>
            {
                Some(self.open_in_place(name, flags, mode))
            }
            Some(_) => None,
        }
    }

    fn open_in_place(&self, name: &Name, flags: OFlags, mode: Mode) -> Result<File> {
        let is_lock = name.git_write() == Some(GitWrite::Lock);
        if is_record_of_refs(&name.path) {
            self.record_refs(&name.path)?;
        }
        if flags.contains(OFlags::CREATE) {
            match name.open(flags | OFlags::EXCL, mode) {
                Ok(file) if is_lock => {
                    let identity = Node::from(&file.metadata().map_err(errno)?).identity();
                    let mut locks = self.git.locks.borrow_mut();
                    if locks.len().is_power_of_two() && locks.len() > 8 {
                        locks.retain(|path, _| path.exists());
                    }
                    locks.insert(name.path.clone(), identity);
                    return Ok(file);
                }
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => {}
                made => return made,
            }
        }
        // It is emptied only once it is known which file it is.
        let file = name.open(flags - OFlags::CREATE - OFlags::TRUNC, Mode::empty())?;
        let meta = file.metadata().map_err(errno)?;
        if is_lock {
            self.check_lock(name, &meta)?;
        } else if meta.nlink() > 1 {
            return self.refuse(format!("{} has another hard link", quoted(&name.path)));
        }
        if flags.contains(OFlags::TRUNC) {
            fs::ftruncate(&file, 0)?;
        }
        Ok(file)
    }

    fn check_lock(&self, name: &Name, meta: &Metadata) -> Result<()> {
        if self.git.locks.borrow().get(&name.path) == Some(&Node::from(meta).identity()) {
            return Ok(());
        }
        self.refuse(format!(
            "{} is not this run's lock; if no git is at work, remove it from outside",
            quoted(&name.path)
        ))
    }

    pub(super) fn git_make_directory(&self, name: &Name, mode: Mode) -> Option<Result<()>> {
        let write = name.git_write().filter(|write| write.may_be_directory())?;
        let made = name.split().and_then(|(dir, last)| fs::mkdirat(dir, last, mode | Mode::RWXU));
        Some(made.and_then(|()| {
            if matches!(write, GitWrite::Private { .. }) {
                self.mirror_directory(name)
            } else {
                Ok(())
            }
        }))
    }

    pub(super) fn git_remove(&self, name: &Name, directory: bool) -> Option<Result<()>> {
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match name.git_write() {
            None => Some(name.unlink(flags)),
            Some(write) if directory && !write.may_be_directory() && write != GitWrite::Removal => {
                None
            }
            Some(GitWrite::Private { .. }) => Some(self.remove_private(name, flags)),
            Some(_) if directory => Some(name.unlink(flags)),
            Some(GitWrite::Checked(_)) if !self.policy.commits() => None,
            Some(write) if write.may_be_removed() && name.is_file_or_absent() => {
                Some(self.before_removal(name).and_then(|()| name.unlink(flags)))
            }
            Some(_) => None,
        }
    }

    /// Before the file `name` is removed or renamed.
    fn before_removal(&self, name: &Name) -> Result<()> {
        let meta = name.metadata()?;
        match name.git_write() {
            Some(GitWrite::Lock) => self.check_lock(name, &meta),
            Some(GitWrite::Checked(Checked::Object(_)))
                if !self.git.objects.borrow().contains(&Node::from(&meta).identity()) =>
            {
                self.record_refs(&name.path)?;
                let kept = history::keep(self.home_of(&name.path)?, &name.path);
                kept.or_else(|error| {
                    self.refuse(format!("{} could not be kept: {error}", quoted(&name.path)))
                })
            }
            Some(GitWrite::Checked(kind)) if kind.holds_refs() => {
                if let Err(objection) =
                    self.with_checker(|checker| checker.check_removal(&name.path, kind))
                {
                    return self.refuse(format!(
                        "{} was not removed: that {objection}",
                        quoted(&name.path)
                    ));
                }
                self.record_refs(&name.path)
            }
            _ if is_record_of_refs(&name.path) => self.record_refs(&name.path),
            _ => Ok(()),
        }
    }

    /// Takes a snapshot of the repository that `path` is in, unless this run has taken one.
    fn record_refs(&self, path: &Path) -> Result<()> {
        let home = self.home_of(path)?;
        if self.git.recorded.borrow().contains(&home.git_dir) {
            return Ok(());
        }
        if let Err(error) = history::take_snapshot(home) {
            return self.refuse(format!(
                "the refs in {} could not be recorded: {error}",
                quoted(&home.git_dir)
            ));
        }
        self.git.recorded.borrow_mut().insert(home.git_dir.clone());
        Ok(())
    }

    /// A rename, or if it `keeps_source` a hard link. Nothing crosses into or out of git's directories.
    pub(super) fn git_move(
        &self,
        from: &Name,
        to: &Name,
        flags: RenameFlags,
        keeps_source: bool,
    ) -> Option<Result<()>> {
        use GitWrite::{Checked, Data, Lock, Private};
        if !from.is_git() || !to.is_git() {
            return None;
        }
        if !(flags - RenameFlags::NOREPLACE).is_empty() {
            return Some(Err(Errno::INVAL));
        }
        let flags = if keeps_source { RenameFlags::NOREPLACE } else { flags };
        let is_file = from.is_file_or_absent();
        Some(match (from.git_write(), to.git_write()) {
            (None, None) if !keeps_source => from.rename_to(to, flags),
            (Some(Data { .. } | Lock), Some(Checked(kind))) if is_file => {
                self.install(from, to, kind, flags, keeps_source)
            }
            // It has been checked, and cannot have changed. Its name says what a loose object holds.
            (Some(Checked(was)), Some(Checked(kind)))
                if was == kind && install::is_packed(kind) && !keeps_source =>
            {
                self.before_removal(from).and_then(|()| self.move_object(from, to))
            }
            (Some(Data { .. } | Lock), Some(Data { .. } | Lock))
                if is_file && to.is_file_or_absent() =>
            {
                self.move_in_place(from, to, flags, keeps_source)
            }
            (Some(Private { .. }), Some(Private { .. } | Data { .. }))
            | (Some(Data { .. } | Lock), Some(Private { .. })) => {
                self.move_by_copy(from, to, flags, keeps_source)
            }
            _ => return None,
        })
    }

    fn move_in_place(
        &self,
        from: &Name,
        to: &Name,
        flags: RenameFlags,
        keeps_source: bool,
    ) -> Result<()> {
        let is_lock = |name: &Name| name.git_write() == Some(GitWrite::Lock);
        if keeps_source && (is_lock(from) || is_lock(to)) {
            return Err(Errno::ACCESS);
        }
        self.before_removal(from)?;
        // A hook's `git add` replaces the lock of the commit that started it.
        if to.metadata().is_ok() {
            self.before_removal(to)?;
        }
        if keeps_source {
            return super::name::hard_link(from, to);
        }
        from.rename_to(to, flags)?;
        if is_lock(to) {
            self.git
                .locks
                .borrow_mut()
                .insert(to.path.clone(), Node::from(&to.metadata()?).identity());
        }
        Ok(())
    }

    /// git gives its new files the repository's modes, and marks an object as in use by its time.
    fn git_change(&self, caller: &Caller, at: Place, change: Change) -> Option<Result<()>> {
        // `sed -i` gives the file that it makes the owner and mode of the one that it replaces.
        if at.path.is_none() {
            let path = read_link(&caller.proc(format_args!("fd/{}", at.dir))).ok()?;
            return self
                .policy
                .git
                .homes
                .iter()
                .any(|home| path.starts_with(home.private()))
                .then_some(Ok(()));
        }
        let name = self.locate(caller, at).filter(Name::is_git)?;
        let is_new = |meta: &Metadata| {
            meta.created().is_ok_and(|born| born + stockade_policy::paths::SETTLING >= self.began)
        };
        let apply = || {
            let (dir, last) = name.split()?;
            let file = fs::openat(
                dir,
                last,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            let meta = std::fs::metadata(path_of(&file)).map_err(errno)?;
            match change {
                // git must always be able to read it, and other users gain no right to write it.
                Change::Mode(mode) if meta.is_dir() && is_new(&meta) => {
                    fs::chmod(path_of(&file), Mode::from_raw_mode(mode & 0o2775 | 0o700))
                }
                Change::Mode(mode) if meta.is_file() && is_new(&meta) => {
                    fs::chmod(path_of(&file), Mode::from_raw_mode(mode & 0o775 | 0o400))
                }
                Change::Times { address: 0, .. } => File::open(path_of(&file))
                    .and_then(|it| it.set_modified(SystemTime::now()))
                    .map_err(errno),
                _ => Err(Errno::PERM),
            }
        };
        Some(apply())
    }

    /// git has asked to change the path at `at`, and the walls will refuse. If it is updating the
    /// working tree, it says so and goes on, and would leave that half done.
    pub(super) fn note_stopped_checkout(&self, caller: &Caller, at: Place) {
        let is_at_work = self
            .git
            .locks
            .borrow()
            .keys()
            .any(|lock| lock.ends_with("index.lock") && lock.exists());
        let Some(top) = self.policy.git.top.as_ref().filter(|_| is_at_work) else { return };
        let Ok(Ok(at)) = caller.absolute(at).map(|path| Resolver::default().resolve_name(&path))
        else {
            return;
        };
        let is_guarded = at.path.starts_with(top) && self.policy.git.dir_of(&at.path).is_none();
        let Some((rule, _)) =
            self.policy.files.governing(&at.path).filter(|(_, it)| it.access != Access::Write)
        else {
            return;
        };
        if is_guarded && is_git(caller) {
            self.journal.fail(format!(
                "git was stopped half-way, because the run cannot change {}. `git status` shows what it left; \
                 finish or undo that outside, or grant the file with {}",
                quoted(&at.path),
                Flag::Write.with(rule)
            ));
        }
    }
}

fn is_git(caller: &Caller) -> bool {
    procfs::read(caller.call.thread, "comm").is_ok_and(|it| it.as_deref() == Some("git\n"))
}

/// Whether losing the data file at `path` would lose history.
fn is_record_of_refs(path: &Path) -> bool {
    path.ends_with("logs/refs/stash") || path.ends_with("shallow")
}
