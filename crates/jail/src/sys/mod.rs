//! Thin wrappers over what rustix does not offer safely.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
pub(crate) mod clone;
#[cfg(target_os = "linux")]
pub(crate) mod confine;

#[cfg(target_os = "linux")]
pub use {
    clone::close_all_but,
    confine::{drop_capabilities, landlock_abi},
};

use rustix::io::{Errno, Result};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
#[cfg(target_os = "linux")]
use std::os::unix::net::UnixStream;
use std::sync::{LazyLock, Mutex, MutexGuard};

/// The number in `error`, or `EIO` if it has none.
pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Turns libc's "-1, and see errno" into a result.
pub fn check<T: Into<i64> + Copy>(returned: T) -> Result<T> {
    match returned.into() {
        -1 => Err(errno(std::io::Error::last_os_error())),
        _ => Ok(returned),
    }
}

/// Takes ownership of the descriptor that a call has just returned, unless that failed.
///
/// # Safety
/// Nothing else may own the descriptor.
pub unsafe fn own<T: Into<i64> + Copy>(returned: T) -> Result<OwnedFd> {
    let number = check(returned)?.into() as i32;
    // SAFETY: the caller's promise.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Locks `mutex`. Nothing that stockade guards is left half-changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// A path by which this process can reach the file that `fd` has open, on Linux.
pub fn path_of(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// A file's time as one number.
pub fn nanoseconds(seconds: i64, fraction: i64) -> i64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(fraction)
}

/// The host's memory, in bytes.
pub fn physical_memory() -> u64 {
    // SAFETY: sysconf takes no pointers.
    static PAGES: LazyLock<libc::c_long> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) });
    (*PAGES).max(0) as u64 * rustix::param::page_size() as u64
}

/// kill(2), with its meanings of zero and negative `pid`.
pub fn kill(pid: i32, signal: i32) -> Result<()> {
    // SAFETY: kill takes no pointers.
    check(unsafe { libc::kill(pid, signal) }).map(drop)
}

/// Returns the previous handler.
///
/// # Safety
/// `handler` must be `SIG_DFL`, `SIG_IGN`, or an async-signal-safe function that takes a siginfo.
pub unsafe fn set_handler(signal: i32, handler: usize) -> Result<usize> {
    // SAFETY: all zeroes is a valid sigaction, and the rest is the caller's promise.
    unsafe {
        let mut new: libc::sigaction = std::mem::zeroed();
        let mut old: libc::sigaction = std::mem::zeroed();
        new.sa_sigaction = handler;
        new.sa_flags = libc::SA_RESTART | libc::SA_SIGINFO;
        check(libc::sigaction(signal, &new, &mut old))?;
        Ok(old.sa_sigaction)
    }
}

#[cfg(target_os = "linux")]
pub(crate) fn socket_pair() -> Result<(UnixStream, UnixStream)> {
    UnixStream::pair().map_err(errno)
}

/// A pidfd of this process. Unlike a parent-death signal, it does not follow one thread.
#[cfg(target_os = "linux")]
pub(crate) fn own_pidfd() -> Result<OwnedFd> {
    rustix::process::pidfd_open(rustix::process::getpid(), rustix::process::PidfdFlags::empty())
}

/// What became of a child, and what it used.
#[derive(Debug, Clone, Copy)]
pub struct Waited {
    pub pid: i32,
    pub status: i32,
    pub usage: Rusage,
}

/// What a process used, with all the descendants that were reaped.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Rusage {
    pub cpu_us: u64,
    pub max_rss_kb: u64,
    pub faults: u64,
    /// What it wrote to disks, in units of 512 bytes.
    pub blocks: u64,
}

impl Rusage {
    pub fn add(&mut self, other: &Self) {
        self.cpu_us += other.cpu_us;
        self.max_rss_kb = self.max_rss_kb.max(other.max_rss_kb);
        self.faults += other.faults;
        self.blocks += other.blocks;
    }
}

/// wait4(2). Gives nothing if `options` says not to wait and no child has changed.
pub fn wait(pid: i32, options: i32) -> Result<Option<Waited>> {
    let mut status = 0;
    // SAFETY: all zeroes is a valid rusage.
    let mut usage = unsafe { std::mem::zeroed::<libc::rusage>() };
    // SAFETY: both pointers are to live locals.
    let wait = || check(unsafe { libc::wait4(pid, &mut status, options, &mut usage) });
    let pid = rustix::io::retry_on_intr(wait)?;
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let cpu_us = micros(usage.ru_utime) + micros(usage.ru_stime);
    let max_rss_kb = usage.ru_maxrss as u64 / if cfg!(target_os = "macos") { 1024 } else { 1 };
    let faults = (usage.ru_minflt + usage.ru_majflt) as u64;
    let usage = Rusage { cpu_us, max_rss_kb, faults, blocks: usage.ru_oublock as u64 };
    Ok((pid != 0).then_some(Waited { pid, status, usage }))
}
