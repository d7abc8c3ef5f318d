//! The calls that go to the supervisor, and the side doors that are shut so that they must.

use super::filter::{Action, Clause, Test};
use super::syscalls::{IPC, METADATA};
use libc::*;

/// What the supervisor does for a sandbox, beyond watching it run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Traps {
    /// See each `connect`, to list refusals and to carry allowed connections out.
    pub connect: bool,
    /// Judge and make unix connections, where Landlock cannot.
    pub unix: bool,
    /// Judge and make IP connections, where there is no network namespace.
    pub ip: bool,
    /// Make the writes that the policy allows but the kernel's walls cannot express.
    pub writes: bool,
    /// Judge and make changes of mode, owner, times and xattrs.
    pub metadata: bool,
    /// Judge calls that name another process, where there is no PID namespace.
    pub processes: bool,
    /// Judge signals too, where Landlock cannot.
    pub signals: bool,
    /// Keep the dynamic loader from being run as a program.
    pub loader: bool,
    /// See renames, to say why a staged one failed.
    pub renames: bool,
    /// See every use of a path and every refused call.
    pub explain: bool,
}

const fn trap(calls: &'static str, when: &'static [Test]) -> Clause {
    Clause { calls, when, then: Action::Notify }
}

const fn shut(calls: &'static str, when: &'static [Test], errno: c_int) -> Clause {
    Clause { calls, when, then: Action::Fail(errno) }
}

const SOCKET_TYPE: c_int = 0xf;
const WRITING: c_int = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
const F_SETOWN_EX: c_int = 15;
const FIOSETOWN: c_int = 0x8901;
const SIOCSPGRP: c_int = 0x8902;
/// The type byte of the ioctls that set inode flags, generation, encryption and verity.
const FILE_ATTRIBUTE_IOCTLS: [Test; 2] =
    [Test::masked(1, 0x4000_0000, 0x4000_0000), Test::masked(1, 0xff00, 0x6600)];

const CONNECT: &[Clause] = &[trap("connect", &[])];

const UNIX: &[Clause] = &[
    // A datagram names its destination in memory, with no `connect` to judge.
    shut(
        "socket socketpair",
        &[
            Test::is(0, AF_UNIX),
            Test::masked(1, SOCKET_TYPE, SOCK_STREAM).not(),
            Test::masked(1, SOCKET_TYPE, SOCK_SEQPACKET).not(),
        ],
        EACCES,
    ),
    trap("connect bind", &[]),
];

const IP: &[Clause] = &[
    shut("socket", &[Test::is(0, AF_NETLINK)], EACCES),
    shut(
        "socket",
        &[Test::is(0, AF_UNIX).not(), Test::masked(1, SOCKET_TYPE, SOCK_STREAM).not()],
        EACCES,
    ),
    // TCP Fast Open connects as it sends.
    shut("sendto sendmmsg", &[Test::has_any(3, MSG_FASTOPEN)], EOPNOTSUPP),
    shut("sendmsg", &[Test::has_any(2, MSG_FASTOPEN)], EOPNOTSUPP),
    trap("socket", &[Test::is(0, AF_UNIX).not()]),
    trap("connect listen", &[]),
];

const WRITES: &[Clause] = &[
    trap("open", &[Test::has_any(1, WRITING)]),
    trap("openat", &[Test::has_any(2, WRITING)]),
    trap(
        "creat mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink \
         symlinkat mknod mknodat truncate",
        &[],
    ),
    // Its flags are in memory. Callers fall back to openat.
    shut("openat2", &[], ENOSYS),
];

const METADATA_CHANGES: &[Clause] = &[
    trap(METADATA, &[]),
    shut("setxattrat removexattrat file_setattr", &[], ENOSYS),
    shut("ioctl", &FILE_ATTRIBUTE_IOCTLS, EPERM),
    // FS_IOC_FSSETXATTR, FS_IOC_SETVERSION and FS_IOC_SET_ENCRYPTION_POLICY.
    shut("ioctl", &[Test::is(1, 0x401c_5820)], EPERM),
    shut("ioctl", &[Test::is(1, 0x4008_7602)], EPERM),
    shut("ioctl", &[Test::masked(1, 0xffff, 0x6613)], EPERM),
];

const PROCESSES: &[Clause] = &[
    shut(IPC, &[], EPERM),
    trap(
        "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr",
        &[Test::is(0, 0).not()],
    ),
    trap("setpriority ioprio_set", &[]),
];

const SIGNALS: &[Clause] = &[
    trap("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", &[]),
    trap("fcntl", &[Test::is(1, F_SETOWN)]),
    // These name their target by descriptor or in memory, either of which can change once judged.
    shut("pidfd_open pidfd_send_signal", &[], ENOSYS),
    shut("fcntl", &[Test::is(1, F_SETOWN_EX)], EPERM),
    shut("ioctl", &[Test::is(1, FIOSETOWN)], EPERM),
    shut("ioctl", &[Test::is(1, SIOCSPGRP)], EPERM),
];

const LOADER: &[Clause] = &[
    trap("mmap", &[Test::has_any(3, MAP_ANONYMOUS).not()]),
    // Landlock does not see a memfd being executed.
    shut("memfd_create", &[Test::has_any(1, MFD_NOEXEC_SEAL as c_int).not()], ENOSYS),
];

const RENAMES: &[Clause] = &[trap("rename renameat renameat2", &[])];

const READS: &[Clause] = &[
    trap("open openat execve execveat stat lstat statx access faccessat faccessat2 chdir", &[]),
    trap("newfstatat", &[Test::has_any(3, AT_EMPTY_PATH).not()]),
    trap(METADATA, &[]),
    trap("bind", &[]),
];

/// io_uring does all of the above without a system call to see.
const IO_URING: &[Clause] = &[shut("io_uring_setup", &[], ENOSYS)];

/// Landlock does not keep a hidden file's attributes from being read by its path.
pub const ATTRIBUTES_BY_PATH: &[Clause] =
    &[shut("getxattr lgetxattr listxattr llistxattr getxattrat listxattrat", &[], EOPNOTSUPP)];

/// The meters cannot read a process that is not dumpable. Programs such as ssh-agent stop if they
/// are refused that, so they are told that it worked.
pub const HIDING_FROM_METERS: &[Clause] =
    &[Clause { calls: "prctl", when: &[Test::is(0, PR_SET_DUMPABLE)], then: Action::Skip }];

/// With huge pages, page faults do not bound the peak of memory.
pub const HUGE_PAGES: &[Clause] =
    &[Clause { calls: "prctl", when: &[Test::is(0, PR_SET_THP_DISABLE)], then: Action::Skip }];

const fn is_set_uid(argument: u8) -> Test {
    Test::has_any(argument, S_ISUID as c_int)
}

const CREATING: c_int = O_CREAT | O_TMPFILE & !O_DIRECTORY;

/// A set-user-id file of root's would make root of whoever ran it on the host.
pub const SET_UID_FILES: &[Clause] = &[
    shut("chmod fchmod creat mknod", &[is_set_uid(1)], EPERM),
    shut("fchmodat fchmodat2 mknodat", &[is_set_uid(2)], EPERM),
    shut("open", &[is_set_uid(2), Test::has_any(1, CREATING)], EPERM),
    shut("openat", &[is_set_uid(3), Test::has_any(2, CREATING)], EPERM),
    shut("openat2", &[], ENOSYS),
];

/// Before Landlock ABI 3, nothing else stops an open for reading from emptying the file.
pub const TRUNCATING_READS: &[Clause] = &[
    shut("open", &[Test::masked(1, O_ACCMODE | O_TRUNC, O_TRUNC)], EACCES),
    shut("openat", &[Test::masked(2, O_ACCMODE | O_TRUNC, O_TRUNC)], EACCES),
    shut("open", &[Test::masked(1, O_ACCMODE, O_ACCMODE)], EACCES),
    shut("openat", &[Test::masked(2, O_ACCMODE, O_ACCMODE)], EACCES),
];

impl Traps {
    /// Whether a guarantee rests on the supervisor.
    pub fn enforce(self) -> bool {
        self.unix || self.ip || self.writes || self.metadata || self.processes || self.loader
    }

    pub fn any(self) -> bool {
        self != Self::default()
    }

    pub fn clauses(self) -> impl Iterator<Item = &'static Clause> {
        [
            (self.connect, CONNECT),
            (self.unix, UNIX),
            (self.ip, IP),
            (self.writes || self.explain, WRITES),
            (self.metadata, METADATA_CHANGES),
            (self.processes, PROCESSES),
            (self.signals, SIGNALS),
            (self.loader, LOADER),
            (self.renames, RENAMES),
            (self.explain, READS),
            (self.enforce(), IO_URING),
        ]
        .into_iter()
        .filter(|(on, _)| *on)
        .flat_map(|(_, clauses)| clauses)
    }
}
