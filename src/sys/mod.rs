//! Thin wrappers over what rustix does not offer safely. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
pub mod clone;
#[cfg(target_os = "linux")]
pub mod confine;
#[cfg(target_os = "macos")]
pub mod darwin;
#[cfg(target_os = "linux")]
pub mod harmless;
#[cfg(target_os = "linux")]
pub mod notify;
#[cfg(target_os = "linux")]
pub mod process;
pub mod signals;
#[cfg(target_os = "linux")]
pub mod sockets;
pub mod wire;

use rustix::io::{Errno, Result};
use std::sync::LazyLock;

/// Turns libc's "-1, and see errno" into a result.
fn check<T: Into<i64> + Copy>(returned: T) -> Result<T> {
    match returned.into() {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(returned),
    }
}

/// The host's memory, in bytes.
pub fn physical_memory() -> u64 {
    // SAFETY: sysconf takes no pointers.
    static PAGES: LazyLock<libc::c_long> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) });
    (*PAGES).max(0) as u64 * rustix::param::page_size() as u64
}

/// A close-on-exec copy of the inherited descriptor `number`.
pub fn duplicate_inherited(number: i32) -> Result<std::os::fd::OwnedFd> {
    // SAFETY: F_DUPFD_CLOEXEC takes no pointers, and fails cleanly if `number` is not open.
    own(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })
}

/// Like [`duplicate_inherited`], for a number that the user gave. It may be one that this process
/// has opened itself, and those are all close-on-exec.
pub fn duplicate_given(number: i32) -> Result<std::os::fd::OwnedFd> {
    // SAFETY: F_GETFD takes no pointers, and fails cleanly if `number` is not open.
    match check(unsafe { libc::fcntl(number, libc::F_GETFD) })? & libc::FD_CLOEXEC {
        0 => duplicate_inherited(number),
        _ => Err(Errno::BADF),
    }
}

/// The usual soft limit of 1024 descriptors would hold only a few hundred connections or runs.
pub fn make_room_for_descriptors() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(10_240);
    if limit.current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
    }
}

/// A static program cannot safely load the host's name service modules, so it keeps to the two
/// sources that are built into glibc.
pub fn prepare_resolver() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        static PREPARED: std::sync::Once = std::sync::Once::new();
        // SAFETY: both strings end in NUL, and no lookup begins before this has returned.
        PREPARED.call_once(|| unsafe {
            if libc::getauxval(libc::AT_BASE) == 0 {
                __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            }
        });
    }
}

/// The user at the other end of a unix socket.
pub fn peer_user(socket: &std::os::unix::net::UnixStream) -> Result<u32> {
    #[cfg(target_os = "linux")]
    return rustix::net::sockopt::socket_peercred(socket).map(|peer| peer.uid.as_raw());
    #[cfg(not(target_os = "linux"))]
    {
        let (mut user, mut group) = (0, 0);
        // SAFETY: both pointers are to live locals.
        check(unsafe {
            libc::getpeereid(std::os::fd::AsRawFd::as_raw_fd(socket), &mut user, &mut group)
        })
        .map(|_| user)
    }
}

/// Takes ownership of the descriptor that a call has just returned.
fn own<T: Into<i64> + Copy>(returned: T) -> Result<std::os::fd::OwnedFd> {
    let number = check(returned)?.into() as i32;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(number) })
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
}

impl Rusage {
    pub fn add(&mut self, other: &Self) {
        self.cpu_us += other.cpu_us;
        self.max_rss_kb = self.max_rss_kb.max(other.max_rss_kb);
        self.faults += other.faults;
    }
}

/// wait4(2). Gives nothing if `options` says not to wait and no child has changed.
pub fn wait(pid: i32, options: i32) -> Result<Option<Waited>> {
    // SAFETY: all zeroes is a valid rusage.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are to live locals.
    let wait = || check(unsafe { libc::wait4(pid, &mut status, options, &mut usage) });
    let pid = rustix::io::retry_on_intr(wait)?;
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let cpu_us = micros(usage.ru_utime) + micros(usage.ru_stime);
    let max_rss_kb = usage.ru_maxrss as u64 / if cfg!(target_os = "macos") { 1024 } else { 1 };
    let faults = (usage.ru_minflt + usage.ru_majflt) as u64;
    Ok((pid != 0).then_some(Waited { pid, status, usage: Rusage { cpu_us, max_rss_kb, faults } }))
}

/// Has all threads allocate from one heap. Otherwise each of a burst's threads gets its own, which
/// keeps what it has used for good.
pub fn keep_one_heap() {
    // SAFETY: mallopt takes no pointers.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives the system the memory that the allocator has kept since it was freed.
pub fn release_free_memory() {
    // SAFETY: it takes the allocator's own locks, and touches only free memory.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}
