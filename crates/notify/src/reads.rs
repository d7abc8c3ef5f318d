//! Making every open for reading. Without namespaces, that is the only way to hide a file inside a
//! writable grant. The file is found first, and is then judged and opened by that descriptor.

use super::Notifier;
use super::caller::{Caller, descriptor_named};
use super::decode::{Place, is_writing};
use super::fifos::reopen;
use crate::sys::Response;
use rustix::fs::{self, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use std::os::fd::OwnedFd;
use std::path::Path;
use stockade_jail::procfs;
use stockade_jail::sys::errno;
use stockade_policy::paths::Resolved;
use stockade_policy::{Access, Operation};

/// The device `/dev/tty`, which is the terminal of whoever opens it.
const OWN_TERMINAL: (u32, u32) = (5, 0);

impl Notifier {
    /// Gives nothing if the response will be sent later.
    pub(super) fn open_to_read(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
        mode: u32,
    ) -> Result<Option<Response>> {
        let close_on_exec = flags.contains(OFlags::CLOEXEC);
        if is_writing(flags)
            && let Some(file) = self.open_if_writable(caller, at, flags, mode)?
        {
            return Ok(Some(Response::Descriptor { fd: file.into(), close_on_exec }));
        }
        let (file, is_open_already) = match find(caller, at) {
            Err(Errno::NOENT) if flags.contains(OFlags::CREATE) && could_be_made(caller, at) => {
                return Err(Errno::ACCESS);
            }
            Ok(_) if flags.contains(OFlags::CREATE | OFlags::EXCL) => return Err(Errno::EXIST),
            Ok((file, _)) if is_writing(flags) && is_a(FileType::Directory, &file) => {
                return Err(Errno::ISDIR);
            }
            Ok((file, _)) if flags.contains(OFlags::TRUNC) && !is_a(FileType::Symlink, &file) => {
                return Err(Errno::ACCESS);
            }
            found => found?,
        };
        let stat = fs::fstat(&file)?;
        let path = self.real_path(&file, &stat)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if self.has_stand_in(&path) {
            return self.open_stand_in(&path, flags).map(Some);
        }
        let file = match kind {
            FileType::Symlink => return Err(Errno::LOOP),
            FileType::CharacterDevice | FileType::BlockDevice => {
                self.device(caller, file, &stat, &path, is_open_already)?
            }
            FileType::Fifo if path.is_relative() => file,
            _ if is_open_already || stat.st_nlink > 0 && self.may_read(&path) => file,
            _ => return Err(Errno::ACCESS),
        };
        if kind == FileType::Fifo && path.is_absolute() {
            return self.open_fifo(caller, file, flags);
        }
        Ok(Some(Response::Descriptor { fd: reopen(&file, flags)?, close_on_exec }))
    }

    pub(super) fn may_read(&self, path: &Path) -> bool {
        let at = || Resolved { path: path.into(), ..Resolved::default() };
        self.policy.files.is_readable(path)
            || self.plan.is_own(path)
            || self.policy.borrowed_home().is_some_and(|kept| path.starts_with(kept.files()))
            || self.policy.judge(Operation::Read, path, &at()).allowed
                && !path.starts_with("/proc/self")
    }

    /// The device that the caller means by `file`, if it may have that.
    fn device(
        &self,
        caller: &Caller,
        file: OwnedFd,
        stat: &Stat,
        path: &Path,
        is_open_already: bool,
    ) -> Result<OwnedFd> {
        let number = (fs::major(stat.st_rdev), fs::minor(stat.st_rdev));
        let is_granted = self.policy.files.access(path) == Some(Access::Device);
        if number == OWN_TERMINAL {
            let terminal = terminal_of(caller).ok_or(Errno::NXIO)?;
            let path = format!("/dev/pts/{}", fs::minor(terminal));
            let own = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            return if fs::fstat(&own)?.st_rdev == terminal { Ok(own) } else { Err(Errno::NXIO) };
        }
        if is_granted || is_open_already || terminal_of(caller) == Some(stat.st_rdev) {
            Ok(file)
        } else {
            Err(Errno::ACCESS)
        }
    }
}

pub(super) fn is_a(kind: FileType, file: &OwnedFd) -> bool {
    fs::fstat(file).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == kind)
}

/// Whether the directory that `at` would be in exists.
fn could_be_made(caller: &Caller, at: Place) -> bool {
    caller.absolute(at).is_ok_and(|path| {
        !path.as_os_str().as_encoded_bytes().ends_with(b"/.")
            && path.parent().is_some_and(Path::is_dir)
    })
}

/// The file at `at`, and whether that names a descriptor by which the caller can read it already.
fn find(caller: &Caller, at: Place) -> Result<(OwnedFd, bool)> {
    let given = caller.string(at.path.ok_or(Errno::FAULT)?)?;
    let path = Path::new(&given);
    let mut is_open_already = false;
    let file = if given.is_empty() {
        Err(Errno::NOENT)
    } else if let Some(fd) = descriptor_named(path) {
        // The caller can put another file at that number, so the flags must be of the same one.
        let file = caller.open_descriptor(fd).map_err(|_| Errno::NOENT)?;
        let info = procfs::read(caller.call.thread, &format!("fdinfo/{fd}"))
            .map_err(errno)?
            .unwrap_or_default();
        let field = |key, radix| {
            let value = info.lines().find_map(|line| line.strip_prefix(key))?;
            u64::from_str_radix(value.trim(), radix).ok()
        };
        let is_readable = |flags| flags & (libc::O_PATH | libc::O_WRONLY) as u64 == 0;
        is_open_already = field("flags:", 8).is_some_and(is_readable)
            && field("ino:", 10) == Some(fs::fstat(&file)?.st_ino)
            && field("mnt_id:", 10)
                == Some(
                    fs::statx(&file, c"", fs::AtFlags::EMPTY_PATH, fs::StatxFlags::MNT_ID)?
                        .stx_mnt_id,
                );
        Ok(file)
    } else if let Ok(rest) = path.strip_prefix("/proc/self") {
        fs::open(
            Path::new(&caller.proc("")).join(rest),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )
    } else {
        caller.open_path(at.dir, path, at.follow)
    };
    caller.listener.confirm(&caller.call)?;
    Ok((file?, is_open_already))
}

/// The device of the caller's controlling terminal.
fn terminal_of(caller: &Caller) -> Option<u64> {
    let stat = procfs::read(caller.call.thread, "stat").ok()??;
    stat.rsplit_once(") ")?.1.split(' ').nth(4)?.parse().ok().filter(|&device| device != 0)
}
