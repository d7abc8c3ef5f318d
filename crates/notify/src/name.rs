//! A name on the host that the supervisor writes for the command, and the calls that it makes on one.

use super::umask::{own_umask, undo_own_umask};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use stockade_policy::git::GitWrite;
use stockade_policy::paths::Kind;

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
    /// It was written with a slash at its end, so the kernel takes it only for a directory.
    pub has_slash: bool,
}

impl Name {
    /// The directory, opened without following a link that has appeared since, and the name in it.
    pub(crate) fn split(&self) -> Result<(OwnedFd, OsString)> {
        let (parent, name) = self.path.parent().zip(self.path.file_name()).ok_or(Errno::BUSY)?;
        let mut name = name.to_owned();
        name.push(if self.has_slash { "/" } else { "" });
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok((fs::openat2(CWD, parent, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?, name))
    }

    /// Never waits, whatever has been put in the file's place.
    pub(crate) fn open(&self, flags: OFlags, mode: Mode) -> Result<File> {
        let (dir, mut name) = self.split()?;
        // A slash makes the kernel follow a link. Any other open for writing then fails.
        if flags.contains(OFlags::TMPFILE) {
            name = self.path.file_name().unwrap_or_default().into();
        }
        let flags_here = flags | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = if flags.contains(OFlags::CREATE | OFlags::EXCL) {
            fs::openat(dir, name, flags_here, mode)?
        } else {
            let file = fs::openat(dir, name, flags_here | OFlags::NONBLOCK, mode)?;
            if !FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file() {
                return Err(Errno::ACCESS);
            }
            fs::fcntl_setfl(&file, flags).map(|()| file)?
        };
        let is_new = self.kind.is_none() && flags.contains(OFlags::CREATE)
            || flags.contains(OFlags::TMPFILE);
        if is_new && !self.is_git() {
            undo_own_umask(&file, mode)?;
        }
        Ok(file.into())
    }

    pub(crate) fn make(&self, kind: FileType, mode: Mode) -> Result<()> {
        let (dir, name) = self.split()?;
        match kind {
            FileType::Directory => fs::mkdirat(&dir, name, mode)?,
            _ => fs::mknodat(&dir, name, kind, mode, 0)?,
        }
        if mode.intersects(own_umask()) {
            let name = self.path.file_name().unwrap_or_default();
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            undo_own_umask(
                &fs::openat2(dir, name, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?,
                mode,
            )?;
        }
        Ok(())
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

    /// Whether an open for writing gives a regular file or the kernel's own error.
    pub(crate) fn can_be_opened(&self) -> bool {
        self.is_file_or_absent() || self.has_slash
    }

    pub(crate) fn is_git(&self) -> bool {
        matches!(self.writer, Writer::Git(_) | Writer::Private)
    }

    /// Whether it is beside a protected path, where only we can write.
    pub(crate) fn is_beside(&self) -> bool {
        self.writer == Writer::Supervisor
    }
}

pub(super) fn hard_link(from: &Name, to: &Name) -> Result<()> {
    let (from_dir, from_name) = from.split()?;
    // The kernel looks for the old name first.
    fs::statat(&from_dir, &from_name, AtFlags::SYMLINK_NOFOLLOW)?;
    let (to_dir, to_name) = to.split()?;
    fs::linkat(from_dir, from_name, to_dir, to_name, AtFlags::empty())
}
