//! Making, for the command, the writes that its policy allows and the kernel's walls do not: those
//! of a commit, and without namespaces those beside a protected path. Any other write proceeds to
//! the walls. Reads never come here.

use super::Notifier;
use super::caller::Caller;
use super::decode::{FileCall, Place, is_writing};
use crate::sys::Response;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use stockade_policy::git::GitWrite;
use stockade_policy::paths::{Kind, Node, Resolver};
use stockade_policy::plan::home::OWN_TMP;
use stockade_policy::plan::linux::ABI_TRUNCATE;
use stockade_policy::profile::{Guarantee, Limit};
use stockade_policy::{Access, Rule, WriteAccess};

/// Who can write a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Writer {
    Command,
    Supervisor,
    Git(GitWrite),
    /// The supervisor, and it is one of the files that are private to the project's runs.
    Private,
}

/// A name on the host that the policy lets be written.
pub(super) struct Name {
    /// With no link in it, so the text alone says where it is.
    pub path: PathBuf,
    pub kind: Option<Kind>,
    pub writer: Writer,
}

impl Name {
    /// The directory, opened without following a link that has appeared since, and the name in it.
    pub(crate) fn split(&self) -> Result<(OwnedFd, &OsStr)> {
        let (parent, name) = self.path.parent().zip(self.path.file_name()).ok_or(Errno::BUSY)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok((fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?, name))
    }

    /// Never waits, whatever has been put in the file's place.
    pub(crate) fn open(&self, flags: OFlags, mode: Mode) -> Result<File> {
        let (dir, name) = self.split()?;
        let file = fs::openat(
            dir,
            name,
            flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC,
            mode,
        )?;
        if !FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file() {
            return Err(Errno::ACCESS);
        }
        fs::fcntl_setfl(&file, flags).map(|()| file.into())
    }

    pub(crate) fn unlink(&self, flags: AtFlags) -> Result<()> {
        let (dir, name) = self.split()?;
        fs::unlinkat(dir, name, flags)
    }

    pub(crate) fn rename_to(&self, to: &Name, flags: RenameFlags) -> Result<()> {
        let ((from_dir, from_name), (to_dir, to_name)) = (self.split()?, to.split()?);
        fs::renameat_with(from_dir, from_name, to_dir, to_name, flags)
    }

    pub(crate) fn is_file_or_absent(&self) -> bool {
        self.kind.is_none_or(|kind| kind == Kind::File)
    }

    pub(crate) fn is_git(&self) -> bool {
        matches!(self.writer, Writer::Git(_) | Writer::Private)
    }

    /// Whether it is beside a protected path, where only we can write.
    fn is_beside(&self) -> bool {
        self.writer == Writer::Supervisor
    }
}

impl Notifier {
    /// Whether the real path `path` is in a writable grant, or in what stands in for scratch.
    pub(super) fn is_writable(&self, path: &Path) -> bool {
        let mut resolver = Resolver::default();
        resolver.resolve_name(path).is_ok()
            && matches!(self.writer_of(path, &resolver), Some(Writer::Command | Writer::Supervisor))
    }

    fn writer_of(&self, path: &Path, resolver: &Resolver) -> Option<Writer> {
        let files = &self.policy.files;
        if self.plan.is_own(path) {
            return Some(Writer::Command);
        }
        if let Some(write) =
            self.policy.lfs_cache_write(path).filter(|_| !self.jail.has_namespaces())
        {
            return Some(Writer::Git(write));
        }
        match self.policy.write_access(path)? {
            WriteAccess::Commit(write) => return Some(Writer::Git(write)),
            // The mounts give the command all that is granted.
            WriteAccess::Granted if self.jail.has_namespaces() => return None,
            WriteAccess::Granted => {}
        }
        let (root, _) = files.governing(path)?;
        if !files.leads_to_restriction(root) {
            return Some(Writer::Command);
        }
        // Where case is ignored, `.GIT` is `.git`: so compare files, not only names.
        let is_alias = |(seen, node): (&Path, Node)| {
            let is_it = |rule: &Rule| {
                rule.node.is_some_and(|it| (it.device, it.inode) == (node.device, node.inode))
            };
            files
                .below(root)
                .any(|(named, rule)| rule.access != Access::Write && named != seen && is_it(rule))
        };
        let is_misspelt = |part: &Path| {
            let folded = part.to_string_lossy().to_lowercase();
            let same =
                |named: &Path| named != part && named.to_string_lossy().to_lowercase() == folded;
            files.below(root).flat_map(|(named, _)| named.ancestors()).any(same)
        };
        let mut parts = path.ancestors().take_while(|part| *part != root);
        if resolver.visited().any(is_alias) || parts.any(is_misspelt) {
            return None;
        }
        Some(Writer::Supervisor)
    }

    pub(super) fn locate(&self, caller: &Caller, place: Place) -> Option<Name> {
        let path = caller.absolute(place).ok()?;
        let text = path.as_os_str().as_encoded_bytes();
        if text.ends_with(b"/.") || path.file_name().is_none() {
            return None;
        }
        let mut resolver = Resolver::default();
        let at = if place.follow { resolver.resolve(&path) } else { resolver.resolve_name(&path) }
            .ok()?;
        if let Some(private) = self.private_at(&at.path) {
            return Some(private);
        }
        let mut path = at.path;
        let mut kind = at.node.map(|node| node.kind);
        if text.ends_with(b"/") && kind.is_some_and(|kind| kind != Kind::Directory) {
            return None;
        }
        // POSIX semaphores live at this fixed path, and Python's multiprocessing needs them.
        let shared_memory = self
            .policy
            .files
            .governing(&path)
            .filter(|it| it.0 == Path::new("/dev/shm") && it.1.access == Access::Scratch);
        let writer = match shared_memory.and(self.plan.scratch_directory()) {
            Some(scratch) => {
                path = scratch.join(OWN_TMP).join(path.strip_prefix("/dev/shm").ok()?);
                kind = None;
                Writer::Supervisor
            }
            None => self.writer_of(&path, &resolver)?,
        };
        // The reaper removes the directory that stands in for scratch, so its name stays put.
        let scratch = self.plan.scratch_directory();
        let tmp = scratch.map(|it| it.join(OWN_TMP));
        let is_top = [scratch, tmp.as_deref(), self.plan.moved_home()].contains(&Some(&path));
        (!is_top).then_some(Name { path, kind, writer })
    }

    /// Gives nothing if the response will be sent later.
    pub(super) fn write(&self, caller: &Caller, call: FileCall) -> Result<Option<Response>> {
        let made = match call {
            FileCall::Open { at, flags, mode } if is_writing(flags) => {
                return self.open_for(caller, at, flags, mode);
            }
            FileCall::Truncate { at, length } => self.truncate(self.locate(caller, at), length),
            FileCall::MakeDirectory { at, mode } => match self.locate(caller, at) {
                Some(name) if name.is_git() => {
                    self.git_make_directory(&name, masked(caller, mode)?)
                }
                name => name.filter(Name::is_beside).map(|name| {
                    let (dir, name) = name.split()?;
                    fs::mkdirat(dir, name, masked(caller, mode)?)
                }),
            },
            FileCall::MakeNode { at, mode } if FileType::from_raw_mode(mode) == FileType::Fifo => {
                self.locate_beside(caller, at).map(|name| {
                    let (dir, name) = name.split()?;
                    fs::mknodat(dir, name, FileType::Fifo, masked(caller, mode)?, 0)
                })
            }
            FileCall::MakeLink { at, target } => self.locate_beside(caller, at).map(|name| {
                let (dir, name) = name.split()?;
                fs::symlinkat(caller.string(target)?, dir, name)
            }),
            FileCall::Remove { at, directory } => self.remove(caller, at, directory),
            FileCall::Rename { from, to, flags } => {
                let flags = RenameFlags::from_bits_retain(flags);
                self.locate_pair(caller, from, to).and_then(|(from, to)| match from.is_git() {
                    true => self.git_move(&from, &to, flags, false),
                    false if flags.contains(RenameFlags::WHITEOUT) => Some(Err(Errno::INVAL)),
                    false => Some(from.rename_to(&to, flags)),
                })
            }
            FileCall::HardLink { from, to } => {
                self.locate_pair(caller, from, to).and_then(|(from, to)| match from.is_git() {
                    true => self.git_move(&from, &to, RenameFlags::empty(), true),
                    false => Some(hard_link(&from, &to)),
                })
            }
            _ => None,
        };
        Ok(Some(made.map_or(Response::Continue, Response::Return)))
    }

    fn locate_beside(&self, caller: &Caller, place: Place) -> Option<Name> {
        self.locate(caller, place).filter(Name::is_beside)
    }

    fn open_for(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<Option<Response>> {
        let Some(name) = self.locate(caller, at) else {
            self.note_stopped_checkout(caller, at);
            return Ok(Some(Response::Continue));
        };
        if name.is_beside() && name.kind == Some(Kind::Other) && !flags.contains(OFlags::EXCL) {
            let (dir, name) = name.split()?;
            let found = fs::openat(
                dir,
                name,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            if FileType::from_raw_mode(fs::fstat(&found)?.st_mode).is_fifo() {
                return self.open_fifo(caller, found, flags);
            }
        }
        let Some(file) = self.open_if_ours(&name, flags, masked(caller, mode)?) else {
            return Ok(Some(Response::Continue));
        };
        Ok(Some(Response::Descriptor {
            fd: file?.into(),
            close_on_exec: flags.contains(OFlags::CLOEXEC),
        }))
    }

    fn open_if_ours(&self, name: &Name, flags: OFlags, mode: Mode) -> Option<Result<File>> {
        let is_unnamed = flags.contains(OFlags::TMPFILE);
        if name.is_git() && !is_unnamed {
            return self.git_open(name, flags, mode);
        }
        (name.is_beside() && (is_unnamed || name.is_file_or_absent()))
            .then(|| name.open(flags, mode))
    }

    /// Makes or empties a file and opens it, if the policy lets anyone write it.
    pub(super) fn open_if_writable(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<Option<File>> {
        match self.locate(caller, at) {
            Some(name) if name.writer == Writer::Command && name.is_file_or_absent() => {
                name.open(flags, masked(caller, mode)?).map(Some)
            }
            Some(name) => self.open_if_ours(&name, flags, masked(caller, mode)?).transpose(),
            None => Ok(None),
        }
    }

    fn remove(&self, caller: &Caller, at: Place, directory: bool) -> Option<Result<()>> {
        let Some(name) = self.locate(caller, at) else {
            // git tries to remove the directory of each file that it has removed.
            if !directory {
                self.note_stopped_checkout(caller, at);
            }
            return None;
        };
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        match name.is_git() {
            _ if !self.may_move(&name) => None,
            true => self.git_remove(&name, directory),
            false => name.is_beside().then(|| name.unlink(flags)),
        }
    }

    fn may_move(&self, name: &Name) -> bool {
        let files = &self.policy.files;
        !files.leads_to_restriction(&name.path) && files.rules.get(&name.path).is_none()
    }

    /// Both ends of a rename or link, if it is ours to make. Nothing crosses into or out of git's.
    fn locate_pair(&self, caller: &Caller, from: Place, to: Place) -> Option<(Name, Name)> {
        let from = self.locate(caller, from)?;
        let to = self.locate(caller, to)?;
        let is_ours =
            from.is_git() == to.is_git() && (from.is_git() || from.is_beside() || to.is_beside());
        // A config that is shown without its credentials has a rule of its own.
        let may_replace =
            self.may_move(&to) || to.is_git() && self.policy.files.redacted.contains_key(&to.path);
        (is_ours && self.may_move(&from) && may_replace).then_some((from, to))
    }

    fn truncate(&self, name: Option<Name>, length: u64) -> Option<Result<()>> {
        let host = &self.plan.host;
        // Before ABI 3 Landlock lets any file be truncated, so there the decision is ours alone.
        let is_unguarded = !host.has_namespaces()
            && host.landlock < ABI_TRUNCATE
            && !self.policy.waives(Guarantee::Files);
        let open = |name: Name| match name.writer {
            Writer::Command if is_unguarded => Some(name.open(OFlags::WRONLY, Mode::empty())),
            _ => self.open_if_ours(&name, OFlags::WRONLY, Mode::empty()),
        };
        let Some(file) = name.and_then(open) else {
            return is_unguarded.then_some(Err(Errno::ACCESS));
        };
        if self.policy.limit(Limit::FileSize).is_some_and(|most| length > most) {
            return Some(Err(Errno::FBIG));
        }
        Some(file.and_then(|file| fs::ftruncate(file, length)))
    }
}

/// `mode`, less the caller's umask.
fn masked(caller: &Caller, mode: u32) -> Result<Mode> {
    let umask = caller.field("status", "Umask:", 8)?;
    Ok(Mode::from_raw_mode(mode & 0o7777 & !umask))
}

pub(super) fn hard_link(from: &Name, to: &Name) -> Result<()> {
    let (from_dir, from_name) = from.split()?;
    let (to_dir, to_name) = to.split()?;
    fs::linkat(from_dir, from_name, to_dir, to_name, AtFlags::empty())
}
