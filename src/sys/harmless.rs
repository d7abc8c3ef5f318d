//! Privileged or dangerous system calls, made with arguments that do nothing. They show whether a
//! call reaches the kernel.

use super::check;
use libc::*;
use rustix::io::{Errno, Result};

/// Each call, its arguments, and the errors with which the kernel itself rejects those.
const CALLS: &[(&str, c_long, [c_long; 3], &[Errno])] = &[
    ("reboot", SYS_reboot, [0, 0, 0], &[Errno::INVAL]),
    ("mount", SYS_mount, [0, 0, 0], &[Errno::FAULT]),
    ("init_module", SYS_init_module, [0, 0, 0], &[Errno::NOEXEC]),
    ("bpf", SYS_bpf, [-1, 0, 0], &[Errno::INVAL]),
    ("io_uring_setup", SYS_io_uring_setup, [0, 0, 0], &[Errno::FAULT]),
    ("keyctl", SYS_keyctl, [-1, 0, 0], &[Errno::OPNOTSUPP]),
    ("ptrace", SYS_ptrace, [PTRACE_CONT as c_long, 0, 0], &[Errno::SRCH]),
    ("clone3", SYS_clone3, [0, 0, 0], &[Errno::INVAL]),
    ("uname", SYS_uname, [0, 0, 0], &[Errno::FAULT]),
    ("unshare", SYS_unshare, [CLONE_NEWUSER as c_long, 0, 0], &[]),
    // The kernel refuses CLONE_FS together with a new user namespace.
    ("clone", SYS_clone, [(CLONE_NEWUSER | CLONE_FS) as c_long, 0, 0], &[Errno::INVAL]),
    // On a descriptor that is not open. The high bits are ones that the kernel ignores.
    ("ioctl", SYS_ioctl, [-1, TIOCSTI as c_long | 1 << 32, 0], &[Errno::BADF]),
    (
        "socket",
        SYS_socket,
        [AF_NETLINK as c_long, SOCK_RAW as c_long, NETLINK_NETFILTER as c_long],
        &[],
    ),
];

/// Succeeds if the call got through. Nothing, if `name` is not one of the above.
pub fn call(name: &str) -> Option<Result<()>> {
    let &(_, number, [a, b, c], rejections) = CALLS.iter().find(|(known, ..)| *known == name)?;
    // SAFETY: every pointer is null, and no call that can succeed touches this process's memory.
    let result = check(unsafe { syscall(number, a, b, c, 0, 0, 0) });
    Some(match result {
        Err(errno) if !rejections.contains(&errno) => Err(errno),
        _ => Ok(()),
    })
}
