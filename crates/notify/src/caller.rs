//! Looking into the process whose call is waiting.

use super::decode::Place;
use crate::sys::{Call, Listener, read_memory};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use std::cell::RefCell;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use stockade_jail::procfs;

const O_PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub(crate) struct Caller<'a> {
    pub call: Call,
    pub listener: &'a Listener,
    pub has_own_root: bool,
    /// The last string that was read, and its address. Several handlers may want one path.
    pub last_string: RefCell<Option<(u64, OsString)>>,
}

pub(crate) fn read_link(link: &str) -> Result<PathBuf> {
    Ok(OsString::from_vec(fs::readlink(link, Vec::new())?.into_bytes()).into())
}

impl Caller<'_> {
    pub(crate) fn proc(&self, entry: impl std::fmt::Display) -> String {
        format!("/proc/{}/{entry}", self.call.thread)
    }

    pub(crate) fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        if length > 0 && read_memory(self.call.thread, address, &mut bytes)? < length {
            return Err(Errno::FAULT);
        }
        Ok(bytes)
    }

    pub(crate) fn string(&self, address: u64) -> Result<OsString> {
        let mut last = self.last_string.borrow_mut();
        if let Some((_, known)) = last.as_ref().filter(|(from, _)| *from == address) {
            return Ok(known.clone());
        }
        // Nearly every path fits the first try.
        for size in [256, libc::PATH_MAX as usize] {
            let mut bytes = vec![0; size];
            let length = read_memory(self.call.thread, address, &mut bytes)?;
            if let Some(end) = bytes[..length].iter().position(|&byte| byte == 0) {
                bytes.truncate(end);
                return Ok(last.insert((address, OsString::from_vec(bytes))).1.clone());
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    fn entry_of(&self, fd: i32) -> String {
        if fd == libc::AT_FDCWD { self.proc("cwd") } else { self.proc(format_args!("fd/{fd}")) }
    }

    pub(crate) fn open_descriptor(&self, fd: i32) -> Result<OwnedFd> {
        fs::open(self.entry_of(fd), O_PATH, Mode::empty()).map_err(|_| Errno::BADF)
    }

    /// `path` as an absolute path in the caller's view, starting from its descriptor `dir`.
    pub(crate) fn join(&self, dir: i32, path: &Path) -> Result<PathBuf> {
        if path.is_absolute() {
            return Ok(path.to_owned());
        }
        let base = read_link(&self.entry_of(dir)).map_err(|_| Errno::BADF)?;
        if !base.is_absolute() {
            return Err(Errno::NOTDIR);
        }
        Ok(base.join(path))
    }

    pub(crate) fn absolute(&self, place: Place) -> Result<PathBuf> {
        let path = self.string(place.path.ok_or(Errno::FAULT)?)?;
        if path.is_empty() && !place.may_be_empty {
            return Err(Errno::NOENT);
        }
        self.join(place.dir, path.as_ref())
    }

    /// The file that `place` names for the caller, on the caller's own mounts.
    pub(crate) fn open(&self, place: Place) -> Result<OwnedFd> {
        let path = place.path.map(|address| self.string(address)).transpose()?;
        let file = match path.as_ref().map(Path::new) {
            None => self.open_descriptor(place.dir),
            Some(path) if path.as_os_str().is_empty() => {
                if !place.may_be_empty {
                    return Err(Errno::NOENT);
                }
                self.open_descriptor(place.dir)
            }
            Some(path) => match descriptor_named(path) {
                Some(fd) => self.open_descriptor(fd),
                None => self.open_path(place.dir, path, place.follow),
            },
        };
        self.listener.confirm(&self.call).and(file)
    }

    pub(crate) fn open_path(&self, dir: i32, path: &Path, follow: bool) -> Result<OwnedFd> {
        let flags = if follow { O_PATH } else { O_PATH | OFlags::NOFOLLOW };
        // Below its own directory, a path needs no way down from the root, which may be closed.
        if path.is_relative() {
            let from = self.open_descriptor(dir)?;
            match fs::openat2(from, path, flags, Mode::empty(), ResolveFlags::BENEATH) {
                Err(Errno::XDEV | Errno::AGAIN) => {}
                result => return result,
            }
        }
        let path = self.join(dir, path)?;
        if !self.has_own_root {
            return fs::openat2(fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
        }
        let root = fs::open(self.proc("root"), O_PATH, Mode::empty())?;
        // The kernel gives up on `..` if anything at all was renamed meanwhile.
        for _ in 0..16 {
            match fs::openat2(&root, &path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
                Err(Errno::AGAIN) => {}
                result => return result,
            }
        }
        Err(Errno::AGAIN)
    }

    /// A number from the `key` line of one of the caller's `/proc` tables.
    pub(crate) fn field(&self, table: &str, key: &str, radix: u32) -> Result<u32> {
        let table = procfs::read(self.call.thread, table).ok().flatten().unwrap_or_default();
        let value = table.lines().find_map(|line| line.strip_prefix(key));
        value.and_then(|value| u32::from_str_radix(value.trim(), radix).ok()).ok_or(Errno::BADF)
    }

    /// A copy of the caller's descriptor `fd`.
    pub(crate) fn get_fd(&self, fd: i32) -> Result<OwnedFd> {
        let open = |pid| pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty());
        let process =
            open(self.call.thread).or_else(|_| open(self.field("status", "Tgid:", 10)? as i32))?;
        self.listener.confirm(&self.call)?;
        pidfd_getfd(process, fd, PidfdGetfdFlags::empty())
    }
}

pub(crate) fn descriptor_named(path: &Path) -> Option<i32> {
    if let Some(stream) =
        ["/dev/stdin", "/dev/stdout", "/dev/stderr"].iter().position(|it| path == Path::new(it))
    {
        return Some(stream as i32);
    }
    let directories = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"];
    directories
        .iter()
        .find_map(|dir| path.strip_prefix(dir).ok()?.to_str()?.parse::<u16>().ok().map(i32::from))
}
