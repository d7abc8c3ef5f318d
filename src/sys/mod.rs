//! Thin wrappers over what rustix does not offer safely.
#![allow(unsafe_code)]

#[cfg(target_os = "macos")]
pub mod darwin;
pub mod fork;
#[cfg(target_os = "linux")]
pub mod harmless;
#[cfg(target_os = "linux")]
pub mod process;
pub mod signals;

use rustix::io::{Errno, Result};
use stockade_jail::sys::{check, own};

/// A close-on-exec copy of the inherited descriptor `number`.
pub fn duplicate_inherited(number: i32) -> Result<std::os::fd::OwnedFd> {
    // SAFETY: F_DUPFD_CLOEXEC takes no pointers, and fails cleanly if `number` is not open.
    // What it returns is a new descriptor.
    unsafe { own(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3)) }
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

#[cfg(target_os = "linux")]
pub fn is_inside_stockade() -> bool {
    // SAFETY: the kernel has no such option, and it is given no pointer.
    unsafe { libc::prctl(stockade_policy::plan::linux::IS_INSIDE, 0, 0, 0, 0) == 0 }
}

/// This process's variables, in the very memory where it keeps them. Neighbours are joined.
pub fn variables_in_memory() -> Vec<&'static [u8]> {
    let mut places = Vec::<&[u8]>::new();
    // SAFETY: it is null, or a list of C strings that ends in null, which libc does not free. Two
    // are joined only if one begins where the other ends.
    unsafe {
        unsafe extern "C" {
            static environ: *const *const libc::c_char;
        }
        let mut next = environ;
        while !next.is_null() && !next.read().is_null() {
            let text = std::ffi::CStr::from_ptr(next.read()).to_bytes_with_nul();
            match places.last_mut().filter(|last| last.as_ptr_range().end == text.as_ptr()) {
                Some(last) => {
                    *last = std::slice::from_raw_parts(last.as_ptr(), last.len() + text.len())
                }
                None => places.push(text),
            }
            next = next.add(1);
        }
    }
    places
}

/// The usual soft limit of 1024 descriptors would hold only a few hundred connections or runs.
pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(10_240);
    if limit.current.is_some_and(|current| current < wanted) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit });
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
