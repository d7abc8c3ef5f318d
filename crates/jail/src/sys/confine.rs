//! The system calls that raise the walls. None of them allocates.

use super::{check, own};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Result;
use rustix::thread::{CapabilitySet, CapabilitySets};
use std::ffi::CStr;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// Gives a setting to one of the kernel's own files.
pub fn write_file(dir: BorrowedFd, path: &CStr, text: &[u8]) -> Result<()> {
    rustix::io::write(openat(dir, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text)
        .map(drop)
}

pub fn unshare(namespaces: libc::c_int) -> Result<()> {
    // SAFETY: takes no pointers. CLONE_FILES, which would break descriptor ownership, is masked.
    check(unsafe { libc::unshare(namespaces & !libc::CLONE_FILES) }).map(drop)
}

/// Changes attributes of `mount`, or of all the tree at `mount`, and stops propagation into it.
pub fn restrict_mount(mount: BorrowedFd, set: u64, clear: u64, recursive: bool) -> Result<()> {
    let change = libc::mount_attr {
        attr_set: set,
        attr_clr: clear,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path is an empty string, and the size is that of the struct passed.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &change,
            size_of_val(&change),
        )
    })
    .map(drop)
}

/// Lowers both limits on the resource with this number.
pub fn limit_resource(resource: u32, limit: u64) -> Result<()> {
    let limits = [limit; 2];
    let none = std::ptr::null_mut::<u64>();
    // SAFETY: two 64-bit numbers are a `struct rlimit64`, which is only read.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, 0, resource, &limits, none) }).map(drop)
}

/// The kernel's Landlock ABI, or zero.
pub fn landlock_abi() -> u8 {
    // SAFETY: with the version flag, no attribute is read.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, 1) };
    abi.clamp(0, 255) as u8
}

pub fn landlock_allow(ruleset: BorrowedFd, beneath: BorrowedFd, access: u64) -> Result<()> {
    #[repr(C, packed)]
    struct PathBeneath(u64, i32);
    const RULE_PATH_BENEATH: libc::c_int = 1;
    let rule = PathBeneath(access, beneath.as_raw_fd());
    // SAFETY: the struct has the layout that this rule type names.
    check(unsafe {
        libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), RULE_PATH_BENEATH, &rule, 0)
    })
    .map(drop)
}

pub fn landlock_restrict(ruleset: BorrowedFd) -> Result<()> {
    // SAFETY: takes no pointers.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) })
        .map(drop)
}

fn load_filter(program: &[u8], flags: libc::c_ulong) -> libc::c_long {
    let len = (program.len() / size_of::<libc::sock_filter>()) as u16;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only copies the program, which outlives the call and need not be aligned.
    unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) }
}

pub fn seccomp(program: &[u8]) -> Result<()> {
    check(load_filter(program, 0)).map(drop)
}

/// Installs `program`, and returns the descriptor on which its notifications arrive. With
/// `killable`, only a fatal signal interrupts a call that the supervisor has begun to handle.
pub fn seccomp_with_listener(program: &[u8], killable: bool) -> Result<OwnedFd> {
    let wait = if killable { libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV } else { 0 };
    // SAFETY: with this flag, the call returns a new descriptor.
    unsafe { own(load_filter(program, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | wait)) }
}

/// Affects the calling thread alone.
pub fn drop_capabilities() -> Result<()> {
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, sets)
}

fn configure_interface(
    socket: BorrowedFd,
    request: libc::c_ulong,
    interface: &CStr,
    value: &[u8],
) -> Result<()> {
    // `struct ifreq`: a name, then a union.
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq[..interface.count_bytes()].copy_from_slice(interface.to_bytes());
    ifreq[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: the requests used here read one ifreq.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request as libc::Ioctl, ifreq.as_mut_ptr()) })
        .map(drop)
}

pub fn bring_up_loopback(socket: BorrowedFd) -> Result<()> {
    configure_interface(socket, libc::SIOCSIFFLAGS, c"lo", &(libc::IFF_UP as i16).to_ne_bytes())
}

pub fn add_loopback_address(socket: BorrowedFd, address: Ipv4Addr) -> Result<()> {
    // A `struct sockaddr_in`, with no port.
    let [low, high] = (libc::AF_INET as u16).to_ne_bytes();
    let [a, b, c, d] = address.octets();
    configure_interface(socket, libc::SIOCSIFADDR, c"lo:1", &[low, high, 0, 0, a, b, c, d])
}

/// The user namespace that owns `namespace`.
pub fn owner_of(namespace: BorrowedFd) -> Result<OwnedFd> {
    const NS_GET_USERNS: libc::Ioctl = 0xb701;
    // SAFETY: the request takes no argument, and returns a new descriptor.
    unsafe { super::own(libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS)) }
}
