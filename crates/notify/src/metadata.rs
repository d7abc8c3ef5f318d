//! Mode, owner, times and extended attributes, which Landlock does not cover.

use super::Notifier;
use super::caller::{Caller, read_link};
use super::decode::{Change, Place};
use super::reads::is_a;
use crate::sys::{Response, write_memory};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};
use std::os::fd::OwnedFd;
use stockade_jail::sys::path_of;
use stockade_policy::plan::linux::Intercept;

const MAX_ATTRIBUTE: usize = 64 << 10;

impl Notifier {
    pub(super) fn change(&self, caller: &Caller, at: Place, change: Change) -> Result<()> {
        let file = caller.open(at)?;
        if !self.may_change(&file)? {
            return Err(Errno::PERM);
        }
        let path = path_of(&file);
        match change {
            Change::Mode(_) if self.guards(change) && !is_a(FileType::Directory, &file) => {
                Err(Errno::PERM)
            }
            Change::Mode(mode) => fs::chmod(path, fs::Mode::from_raw_mode(mode)),
            Change::Owner(user, group) => {
                let given = |id| Some(id).filter(|&id| id != u32::MAX);
                fs::chownat(
                    file,
                    "",
                    given(user).map(Uid::from_raw),
                    given(group).map(Gid::from_raw),
                    AtFlags::EMPTY_PATH,
                )
            }
            Change::Times { address, unit } => {
                fs::utimensat(CWD, path, &times(caller, address, unit)?, AtFlags::empty())
            }
            Change::SetAttribute { size, .. } if size > MAX_ATTRIBUTE => Err(Errno::TOOBIG),
            Change::SetAttribute { name, value, size, flags } => fs::setxattr(
                path,
                caller.string(name)?,
                &caller.bytes(value, size)?,
                XattrFlags::from_bits_retain(flags),
            ),
            Change::RemoveAttribute { name } => fs::removexattr(path, caller.string(name)?),
        }
    }

    /// The arguments are as in [`FileCall::ReadAttributes`](super::decode::FileCall::ReadAttributes).
    pub(super) fn read_attributes(
        &self,
        caller: &Caller,
        at: Place,
        name: Option<u64>,
        to: u64,
        size: u64,
    ) -> Result<Response> {
        let file = caller.open(at)?;
        // A hidden file looks as if its filesystem had none, so that `ls -l` does not complain.
        if !self.may_read(&self.real_path(&file, &fs::fstat(&file)?)?) {
            return Err(Errno::OPNOTSUPP);
        }
        let mut bytes = vec![0; (size as usize).min(MAX_ATTRIBUTE)];
        let length = match name {
            Some(name) => fs::getxattr(path_of(&file), caller.string(name)?, &mut bytes[..])?,
            None => fs::listxattr(path_of(&file), &mut bytes[..])?,
        };
        if size > 0 && length > 0 {
            write_memory(caller.call.thread, to, &bytes[..length])?;
        }
        Ok(Response::Number(length as i32))
    }

    /// `rsync -a` and `cp -a` ask for the group that they saw, and every other group looks the same
    /// inside. The workspace's is the likeliest, and then the only one that the user has.
    pub(super) fn give_unnamed_group(&self, caller: &Caller, at: Place, user: u32) -> Result<()> {
        let mut others = rustix::process::getgroups()?;
        others.retain(|group| *group != rustix::process::getegid());
        let standing = [fs::fstat(caller.open(at)?)?.st_gid, fs::stat(&self.policy.cwd)?.st_gid];
        let known =
            standing.into_iter().find(|group| others.iter().any(|it| it.as_raw() == *group));
        let only = others.first().filter(|_| others.len() == 1).map(|it| it.as_raw());
        self.change(caller, at, Change::Owner(user, known.or(only).ok_or(Errno::PERM)?))
    }

    /// Whether `change` is one that only a directory may have.
    pub(super) fn guards(&self, change: Change) -> bool {
        matches!(change, Change::Mode(mode) if mode & libc::S_ISGID != 0)
            && self.intercepts(Intercept::SET_GID)
    }

    fn may_change(&self, file: &OwnedFd) -> Result<bool> {
        let stat = fs::fstat(file)?;
        if self.jail.has_namespaces() {
            // The mounts judge every file but this program and those that came in as streams.
            let own = fs::stat("/proc/self/exe")?;
            let identity = (stat.st_dev, stat.st_ino);
            return Ok(identity != (own.st_dev, own.st_ino)
                && !self.setup.guarded_streams.contains(&identity));
        }
        let this = (read_link(&path_of(file))?, stat.st_dev, stat.st_ino);
        // Unpacking sets a file's times, owner and mode in a row.
        if this.0.is_relative() || stat.st_nlink == 0 || *self.last_changed.borrow() == this {
            return Ok(true);
        }
        let is_writable = self.is_writable(&this.0);
        if is_writable {
            self.last_changed.replace(this);
        }
        Ok(is_writable)
    }
}

fn times(caller: &Caller, address: u64, unit: Option<i64>) -> Result<Timestamps> {
    if address == 0 {
        let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        return Ok(Timestamps { last_access: now, last_modification: now });
    }
    let bytes = caller.bytes(address, if unit.is_some() { 32 } else { 16 })?;
    let words: Vec<i64> =
        bytes.as_chunks().0.iter().map(|word| i64::from_ne_bytes(*word)).collect();
    let time = |which: usize| match unit {
        Some(unit) => Timespec {
            tv_sec: words[2 * which],
            tv_nsec: words[2 * which + 1].saturating_mul(unit),
        },
        None => Timespec { tv_sec: words[which], tv_nsec: 0 },
    };
    Ok(Timestamps { last_access: time(0), last_modification: time(1) })
}
