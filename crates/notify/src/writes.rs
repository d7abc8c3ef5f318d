//! Making, for the command, the writes that its policy allows and the kernel's walls do not: those
//! of a commit, and without namespaces those beside a protected path. Any other write proceeds to
//! the walls. Reads never come here.

use super::Notifier;
use super::aliases::Aliases;
use super::caller::Caller;
use super::decode::{FileCall, Place, is_writing};
use super::name::{Name, Writer, hard_link};
use crate::sys::Response;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use std::fs::File;
use std::path::{Path, PathBuf};
use stockade_policy::paths::{Kind, Resolver};
use stockade_policy::plan::home::OWN_TMP;
use stockade_policy::plan::linux::ABI_TRUNCATE;
use stockade_policy::profile::{Guarantee, Limit};
use stockade_policy::{Access, WriteAccess};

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
        let aliases = self.shared.aliases.get_or_init(|| Aliases::new(files));
        if resolver.visited().any(|(seen, node)| aliases.has_file(root, seen, node))
            || aliases.is_misspelt(root, path)
        {
            return None;
        }
        Some(Writer::Supervisor)
    }

    pub(super) fn locate(&self, caller: &Caller, place: Place) -> Option<Name> {
        self.locate_path(&caller.absolute(place).ok()?, place.follow)
    }

    pub(super) fn locate_path(&self, path: &Path, follow: bool) -> Option<Name> {
        let text = path.as_os_str().as_encoded_bytes();
        if text.ends_with(b"/.") || path.file_name().is_none() {
            return None;
        }
        let mut resolver = Resolver::default();
        let at = if follow { resolver.resolve(path) } else { resolver.resolve_name(path) }.ok()?;
        if let Some(private) = self.private_at(&at.path) {
            return Some(private);
        }
        let mut path = at.path;
        let mut kind = at.node.map(|node| node.kind);
        let ends_there = |(link, target): &(PathBuf, PathBuf)| {
            target.as_os_str().as_encoded_bytes().ends_with(b"/")
                && Resolver::default().resolve(link).is_ok_and(|it| it.path == path)
        };
        let has_slash = text.ends_with(b"/") || follow && at.links.iter().any(ends_there);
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
        let name = Name { path, kind, writer, has_slash };
        let is_no_directory = has_slash && kind.is_some_and(|kind| kind != Kind::Directory);
        (!(is_top || name.is_git() && is_no_directory)).then_some(name)
    }

    /// Gives nothing if the response will be sent later.
    pub(super) fn write(&self, caller: &Caller, call: FileCall) -> Result<Option<Response>> {
        let made = match call {
            _ if is_invalid(call) => None,
            FileCall::Open { at, flags, mode } if is_writing(flags) => {
                return self.open_for(caller, at, flags, mode);
            }
            FileCall::Truncate { at, length } => self.truncate(self.locate(caller, at), length),
            FileCall::MakeDirectory { at, mode } => match self.locate(caller, at) {
                Some(name) if name.is_git() => {
                    self.git_make_directory(&name, self.umasks.apply(caller, mode)?)
                }
                name => name
                    .filter(Name::is_beside)
                    .map(|name| name.make(FileType::Directory, self.umasks.apply(caller, mode)?)),
            },
            FileCall::MakeNode { at, mode } if FileType::from_raw_mode(mode) == FileType::Fifo => {
                self.locate_beside(caller, at)
                    .map(|name| name.make(FileType::Fifo, self.umasks.apply(caller, mode)?))
            }
            FileCall::MakeLink { at, target } => self.locate_beside(caller, at).map(|name| {
                let target =
                    Some(caller.string(target)?).filter(|it| !it.is_empty()).ok_or(Errno::NOENT)?;
                let (dir, name) = name.split()?;
                fs::symlinkat(target, dir, name)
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
        if name.is_beside()
            && !name.has_slash
            && name.kind == Some(Kind::Other)
            && !flags.contains(OFlags::EXCL)
        {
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
        if name.writer == Writer::Command {
            return Ok(Some(Response::Continue));
        }
        let Some(file) = self.open_if_ours(&name, flags, self.umasks.apply(caller, mode)?) else {
            return Ok(Some(Response::Continue));
        };
        let file = file?;
        if name.is_beside() {
            let stat = fs::fstat(&file)?;
            self.last_changed.replace((name.path, stat.st_dev, stat.st_ino));
        }
        Ok(Some(Response::Descriptor {
            fd: file.into(),
            close_on_exec: flags.contains(OFlags::CLOEXEC),
        }))
    }

    fn open_if_ours(&self, name: &Name, flags: OFlags, mode: Mode) -> Option<Result<File>> {
        let is_unnamed = flags.contains(OFlags::TMPFILE);
        if name.is_git() && !is_unnamed {
            return self.git_open(name, flags, mode);
        }
        (name.is_beside() && (is_unnamed || name.can_be_opened())).then(|| name.open(flags, mode))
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
            Some(name) if name.writer == Writer::Command && name.can_be_opened() => {
                name.open(flags, self.umasks.apply(caller, mode)?).map(Some)
            }
            Some(name) => {
                self.open_if_ours(&name, flags, self.umasks.apply(caller, mode)?).transpose()
            }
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

/// Whether the kernel refuses `call` for its registers alone, before it looks at any path.
fn is_invalid(call: FileCall) -> bool {
    let contradicting = (RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).bits();
    match call {
        FileCall::Open { flags, .. } => flags.contains(OFlags::CREATE | OFlags::DIRECTORY),
        FileCall::Truncate { length, .. } => i64::try_from(length).is_err(),
        FileCall::Rename { flags, .. } => flags & contradicting == contradicting,
        _ => false,
    }
}
