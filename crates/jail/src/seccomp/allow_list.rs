//! The system calls that a command may make, and why. Anything else fails with ENOSYS, which
//! runtimes take as their cue to fall back. A name that an architecture lacks is skipped there.
//!
//! Left out on purpose: whatever makes mounts or namespaces, loads kernel code (modules, bpf,
//! kexec), or changes the machine (clock, swap, reboot); ptrace and process_vm_*; the keyrings,
//! which no namespace separates; open_by_handle_at, which bypasses paths; io_uring, userfaultfd
//! and perf_event_open, for their record of kernel bugs; and clone3, whose flags a filter cannot
//! read.

use super::{Rule, Test};
use libc::*;

/// Each reason, and the calls that it lets in.
pub const ALLOWED: &[(&str, &str)] = &[
    (
        "I/O on descriptors that the process already holds",
        "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close \
         close_range dup dup2 dup3 fcntl flock ioctl pipe pipe2 sendfile splice tee vmsplice \
         copy_file_range fsync fdatasync sync syncfs sync_file_range fadvise64 readahead fallocate \
         ftruncate getdents getdents64 io_setup io_destroy io_submit io_cancel io_getevents \
         io_pgetevents",
    ),
    (
        "paths, which the mounts and Landlock judge",
        "open openat openat2 creat stat lstat fstat newfstatat statx statfs fstatfs access \
         faccessat faccessat2 readlink readlinkat getcwd chdir fchdir mkdir mkdirat rmdir unlink \
         unlinkat rename renameat renameat2 link linkat symlink symlinkat mknod mknodat truncate \
         umask getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr inotify_init \
         inotify_init1 inotify_add_watch inotify_rm_watch",
    ),
    ("metadata, which read-only mounts or the supervisor judge", METADATA),
    (
        "the process's own memory",
        "brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall \
         munlockall membarrier memfd_create mseal map_shadow_stack pkey_alloc pkey_free \
         pkey_mprotect get_mempolicy set_mempolicy mbind",
    ),
    (
        "threads and children, which inherit every wall",
        "clone fork vfork execve execveat exit exit_group wait4 waitid set_tid_address \
         set_robust_list rseq arch_prctl prctl personality futex futex_waitv futex_wake futex_wait \
         futex_requeue restart_syscall getpid getppid gettid getpgid getpgrp setpgid getsid setsid",
    ),
    (
        "signals, which reach only the run's own processes",
        "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open pidfd_send_signal \
         rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait \
         sigaltstack signalfd signalfd4 pause",
    ),
    (
        "waiting, and reading the time",
        "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait \
         epoll_pwait2 eventfd eventfd2 nanosleep clock_nanosleep clock_gettime clock_getres \
         gettimeofday time times alarm getitimer setitimer timer_create timer_delete timer_gettime \
         timer_settime timer_getoverrun timerfd_create timerfd_gettime timerfd_settime",
    ),
    (
        "sockets, of the families listed below",
        "socket socketpair bind listen accept accept4 connect shutdown getsockname getpeername \
         getsockopt setsockopt sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg",
    ),
    ("System V shared memory, of the run's own", "shmget shmat shmdt shmctl"),
    ("other IPC, inside the run's IPC namespace", SEMAPHORES_AND_QUEUES),
    (
        "identity: with no capabilities, a process can only keep the ids it has",
        "getuid geteuid getgid getegid getresuid getresgid getgroups setuid setgid setreuid \
         setregid setresuid setresgid setfsuid setfsgid setgroups capget capset",
    ),
    (
        "scheduling and resource limits, which can only be lowered",
        "getrlimit setrlimit prlimit64 getrusage getpriority setpriority ioprio_get ioprio_set \
         sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam \
         sched_getscheduler sched_setscheduler sched_getattr sched_setattr sched_get_priority_max \
         sched_get_priority_min sched_rr_get_interval",
    ),
    ("facts about the machine", "uname sysinfo getcpu getrandom"),
    (
        "a program confining itself further",
        "seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self",
    ),
];

pub const METADATA: &str = "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime \
    utimes futimesat utimensat setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr";

pub const SEMAPHORES_AND_QUEUES: &str = "semget semop semtimedop semctl msgget msgsnd msgrcv \
    msgctl mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr";

/// What the sandbox's init calls once it is confined. A spec's `deny` of one of these is
/// applied to the command alone.
pub const INIT_NEEDS: &str = "ppoll read recvmsg sendmsg close clone wait4 kill socket ioctl \
    setpgid prlimit64 chdir openat fstat newfstatat statx dup2 dup3 fcntl rt_sigprocmask \
    rt_sigaction seccomp exit exit_group getpid getpgid futex close_range clock_gettime pread64";

const NEW_NAMESPACES: c_int = CLONE_NEWUSER
    | CLONE_NEWNS
    | CLONE_NEWPID
    | CLONE_NEWNET
    | CLONE_NEWIPC
    | CLONE_NEWUTS
    | CLONE_NEWCGROUP;

/// Uses of allowed calls that are refused all the same, and why.
pub const NARROWED: &[(&str, Rule)] = &[
    (
        "a new user namespace would hand out capabilities",
        Rule::deny("clone", &[Test::has_any(0, NEW_NAMESPACES)], EPERM),
    ),
    ("pushes input into a terminal", Rule::deny("ioctl", &[Test::is(1, TIOCSTI as c_int)], EPERM)),
    (
        "pastes into a virtual console",
        Rule::deny("ioctl", &[Test::is(1, TIOCLINUX as c_int)], EPERM),
    ),
    (
        "other families reach past the network namespace (vsock) or load rarely used kernel code",
        Rule::deny(
            "socket socketpair",
            &[
                Test::is(0, AF_UNIX).not(),
                Test::is(0, AF_INET).not(),
                Test::is(0, AF_INET6).not(),
                Test::is(0, AF_NETLINK).not(),
            ],
            EAFNOSUPPORT,
        ),
    ),
    (
        "netlink is only for listing interfaces and sockets",
        Rule::deny(
            "socket",
            &[
                Test::is(0, AF_NETLINK),
                Test::is(2, NETLINK_ROUTE).not(),
                Test::is(2, NETLINK_SOCK_DIAG).not(),
            ],
            EPROTONOSUPPORT,
        ),
    ),
    (
        "SCTP, MPTCP and their like are large kernel modules that nothing ordinary needs",
        Rule::deny(
            "socket",
            &[
                Test::is(0, AF_NETLINK).not(),
                Test::is(0, AF_UNIX).not(),
                Test::is(2, 0).not(),
                Test::is(2, IPPROTO_TCP).not(),
                Test::is(2, IPPROTO_UDP).not(),
            ],
            EPROTONOSUPPORT,
        ),
    ),
];
