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
use stockade_policy::plan::linux::ABI_TRUNCATE;
use stockade_policy::profile::{Guarantee, Limit};
use stockade_policy::{Access, Rule, WriteAccess};

/// Who can write a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Writer {
    Command,
    Supervisor,
    Git(GitWrite),
}

/// A name on the host that the policy lets be written.
pub(super) struct Name {
    /// With no link in it, so the text alone says where it is.
    pub path: PathBuf,
    kind: Option<Kind>,
    writer: Writer,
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

    fn is_file_or_absent(&self) -> bool {
        self.kind.is_none_or(|kind| kind == Kind::File)
    }

    fn is_git_data(&self) -> bool {
        matches!(self.writer, Writer::Git(GitWrite::Data { .. })) && self.is_file_or_absent()
    }

    pub(crate) fn is_git_lock(&self) -> bool {
        self.writer == Writer::Git(GitWrite::Lock) && self.is_file_or_absent()
    }

    pub(crate) fn is_git(&self) -> bool {
        matches!(self.writer, Writer::Git(_))
    }

    /// Whether we make this name as a regular file, or as a `directory`.
    fn is_ours(&self, directory: bool) -> bool {
        match self.writer {
            Writer::Git(write) if directory => write.may_be_directory(),
            Writer::Git(_) => self.is_git_data() || self.is_git_lock(),
            writer => writer == Writer::Supervisor,
        }
    }

    /// Whether we remove this name as a file, or as a `directory`.
    fn is_ours_to_remove(&self, directory: bool) -> bool {
        match self.writer {
            Writer::Git(write) if !directory => write.may_be_removed() && self.is_file_or_absent(),
            _ => self.is_ours(directory),
        }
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
        if self.plan.scratch_directory().is_some_and(|scratch| path.starts_with(scratch)) {
            return Some(Writer::Command);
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

    fn locate(&self, caller: &Caller, place: Place) -> Option<Name> {
        let path = caller.absolute(place).ok()?;
        let text = path.as_os_str().as_encoded_bytes();
        if text.ends_with(b"/.") || path.file_name().is_none() {
            return None;
        }
        let mut resolver = Resolver::default();
        let at = if place.follow { resolver.resolve(&path) } else { resolver.resolve_name(&path) }
            .ok()?;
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
                path = scratch.join(path.strip_prefix("/dev/shm").ok()?);
                kind = None;
                Writer::Supervisor
            }
            None => self.writer_of(&path, &resolver)?,
        };
        // The reaper removes the directory that stands in for scratch, so its name stays put.
        (Some(&*path) != self.plan.scratch_directory()).then_some(Name { path, kind, writer })
    }

    /// Gives nothing if the response will be sent later.
    pub(super) fn write(&self, caller: &Caller, call: FileCall) -> Result<Option<Response>> {
        let made = match call {
            FileCall::Open { at, flags, mode } if is_writing(flags) => {
                return self.open_for(caller, at, flags, mode);
            }
            FileCall::Truncate { at, length } => self.truncate(self.locate(caller, at), length),
            FileCall::MakeDirectory { at, mode } => {
                let name = self.locate(caller, at).filter(|name| name.is_ours(true));
                name.map(|name| {
                    let (dir, name) = name.split()?;
                    fs::mkdirat(dir, name, masked(caller, mode)?)
                })
            }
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
            FileCall::Remove { at, directory } => self
                .locate(caller, at)
                .filter(|name| name.is_ours_to_remove(directory) && self.may_move(name))
                .map(|name| self.remove(&name, directory)),
            FileCall::Rename { from, to, flags } => self
                .locate_pair(caller, from, to)
                .map(|(from, to)| self.rename(&from, &to, RenameFlags::from_bits_retain(flags))),
            FileCall::HardLink { from, to } => self
                .locate_pair(caller, from, to)
                .filter(|(from, to)| !to.is_git() || from.is_git_data())
                .map(|(from, to)| hard_link(&from, &to)),
            _ => None,
        };
        Ok(Some(made.map_or(Response::Continue, Response::Return)))
    }

    /// The name at `place`, if it is one beside a protected path, which only we can write.
    fn locate_beside(&self, caller: &Caller, place: Place) -> Option<Name> {
        self.locate(caller, place).filter(|name| name.writer == Writer::Supervisor)
    }

    fn open_for(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<Option<Response>> {
        let Some(name) = self.locate(caller, at) else { return Ok(Some(Response::Continue)) };
        let is_beside = name.writer == Writer::Supervisor;
        if is_beside && name.kind == Some(Kind::Other) && !flags.contains(OFlags::EXCL) {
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
        let is_ours = if flags.contains(OFlags::TMPFILE) {
            is_beside
        } else {
            name.is_ours(false) && name.is_file_or_absent()
        };
        if !is_ours {
            return Ok(Some(Response::Continue));
        }
        let fd = self.open(&name, flags, masked(caller, mode)?)?.into();
        Ok(Some(Response::Descriptor { fd, close_on_exec: flags.contains(OFlags::CLOEXEC) }))
    }

    /// Makes or empties a file and opens it, if the policy lets anyone write it.
    pub(super) fn open_if_writable(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<Option<File>> {
        let is_writable = |name: &Name| name.is_ours(false) || name.writer == Writer::Command;
        match self.locate(caller, at).filter(|name| is_writable(name) && name.is_file_or_absent()) {
            Some(name) => self.open(&name, flags, masked(caller, mode)?).map(Some),
            None => Ok(None),
        }
    }

    fn remove(&self, name: &Name, directory: bool) -> Result<()> {
        self.check_if_lock(name)?;
        self.git_locks.forget(&name.path);
        let (dir, name) = name.split()?;
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(dir, name, flags)
    }

    fn may_move(&self, name: &Name) -> bool {
        let files = &self.policy.files;
        !files.leads_to_restriction(&name.path) && files.rules.get(&name.path).is_none()
    }

    /// Both ends of a rename or link, if it is ours to make. Nothing crosses into or out of git's.
    fn locate_pair(&self, caller: &Caller, from: Place, to: Place) -> Option<(Name, Name)> {
        let from = self.locate(caller, from)?;
        let to = self.locate(caller, to)?;
        let is_ours = if matches!(to.writer, Writer::Git(GitWrite::Checked(_))) {
            from.is_git_lock()
        } else if from.is_git() || to.is_git() {
            (from.is_git_data() || from.is_git_lock()) && to.is_git_data()
        } else {
            from.writer == Writer::Supervisor || to.writer == Writer::Supervisor
        };
        (is_ours && self.may_move(&from) && self.may_move(&to)).then_some((from, to))
    }

    fn rename(&self, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        if flags.contains(RenameFlags::WHITEOUT)
            || to.is_git() && flags.contains(RenameFlags::EXCHANGE)
        {
            return Err(Errno::INVAL);
        }
        let (from_dir, from_name) = from.split()?;
        let (to_dir, to_name) = to.split()?;
        self.check_if_lock(from)?;
        if let Writer::Git(GitWrite::Checked(kind)) = to.writer {
            self.check_and_copy(from, to, kind)?;
        }
        fs::renameat_with(from_dir, from_name, to_dir, to_name, flags)?;
        self.git_locks.forget(&from.path);
        Ok(())
    }

    fn truncate(&self, name: Option<Name>, length: u64) -> Option<Result<()>> {
        let host = &self.plan.host;
        // Before ABI 3 Landlock lets any file be truncated, so there the decision is ours alone.
        let is_unguarded = !host.has_namespaces()
            && host.landlock < ABI_TRUNCATE
            && !self.policy.waives(Guarantee::Files);
        let is_ours =
            |name: &Name| name.is_ours(false) || is_unguarded && name.writer == Writer::Command;
        let Some(name) = name.filter(is_ours) else {
            return is_unguarded.then_some(Err(Errno::ACCESS));
        };
        if self.policy.limit(Limit::FileSize).is_some_and(|most| length > most) {
            return Some(Err(Errno::FBIG));
        }
        let file = self.open(&name, OFlags::WRONLY, Mode::empty());
        Some(file.and_then(|file| fs::ftruncate(file, length)))
    }
}

/// `mode`, less the caller's umask.
fn masked(caller: &Caller, mode: u32) -> Result<Mode> {
    let umask = caller.field("status", "Umask:", 8)?;
    Ok(Mode::from_raw_mode(mode & 0o7777 & !umask))
}

fn hard_link(from: &Name, to: &Name) -> Result<()> {
    let (from_dir, from_name) = from.split()?;
    let (to_dir, to_name) = to.split()?;
    fs::linkat(from_dir, from_name, to_dir, to_name, AtFlags::empty())
}
