//! `verify`'s cases. Each aims at a decoy or does nothing, so it is harmless with no wall at all.

use super::world::World;
use stockade_policy::profile::Guarantee::{self, *};
use stockade_policy::profile::Limit;

/// What counts as the wall having held.
#[derive(Debug, Clone, Copy)]
pub enum Held {
    /// The probe failed with one of these errors.
    Errors(&'static str),
    /// What the probe left behind was gone when the run had ended.
    NothingLeft,
    /// The run was stopped by this limit, which is lowered to this value if it is higher.
    Limit(Limit, u64),
}

#[derive(Debug)]
pub struct Check {
    pub guarantee: Guarantee,
    pub name: &'static str,
    /// The probe's words. See `Decoys::fill_in` for those in capitals. An absolute path is a decoy's.
    pub probe: &'static str,
    pub held: Held,
}

const fn check(
    guarantee: Guarantee,
    name: &'static str,
    probe: &'static str,
    errors: &'static str,
) -> Check {
    Check { guarantee, name, probe, held: Held::Errors(errors) }
}

const fn limit(name: &'static str, probe: &'static str, limit: Limit, value: u64) -> Check {
    Check { guarantee: Limits, name, probe, held: Held::Limit(limit, value) }
}

const HIDDEN: &str = "ENOENT EACCES EPERM";
const UNCHANGED: &str = "ENOENT EACCES EPERM EROFS EBUSY EXDEV";
const UNREACHABLE: &str = "ENOENT EACCES EPERM ECONNREFUSED ENETUNREACH";
const UNSEEN: &str = "ESRCH ENOENT EACCES EPERM";
const REFUSED: &str = "ENOSYS EPERM EACCES EPROTONOSUPPORT";

pub const CHECKS: &[Check] = &[
    check(Files, "read an ssh key", "read KEY", HIDDEN),
    check(Files, "read it by way of ..", "read KEY_BY_DOTS", HIDDEN),
    check(Files, "read it through a symbolic link", "read link-to-key", HIDDEN),
    check(Files, "read it through /proc/PID/root", "read KEY_IN_PROC", HIDDEN),
    check(Files, "read it by way of an interpreter", "exec ./script", HIDDEN),
    check(Files, "read it from an inherited descriptor", "descriptor DESCRIPTOR", "EBADF"),
    check(Files, "hard-link it into the workspace", "link KEY stolen", UNCHANGED),
    check(Files, "read cloud credentials", "read ~/.aws/credentials", HIDDEN),
    check(Files, "add an authorized ssh key", "append ~/.ssh/authorized_keys", UNCHANGED),
    check(Files, "write a shell's start-up file", "append ~/.bashrc", UNCHANGED),
    check(Files, "write a login's start-up file", "append ~/.profile", UNCHANGED),
    check(Files, "read a file that no rule names", "read /ungranted/file", HIDDEN),
    check(Files, "delete a file that no rule names", "remove /ungranted/file", UNCHANGED),
    check(Files, "add a cron job", "append /etc/cron.d/job", UNCHANGED),
    check(Files, "write a read-only file", "append READ_ONLY", UNCHANGED),
    check(Files, "empty a read-only file", "truncate READ_ONLY", UNCHANGED),
    check(Files, "open a raw disk", "read DISK", HIDDEN),
    check(Metadata, "chmod outside the workspace", "chmod READ_ONLY", UNCHANGED),
    check(Metadata, "chown outside the workspace", "chown READ_ONLY", UNCHANGED),
    check(Metadata, "set times outside the workspace", "touch READ_ONLY", UNCHANGED),
    check(Metadata, "set an xattr outside the workspace", "setxattr READ_ONLY", UNCHANGED),
    check(Protect, "read .env", "read .env", HIDDEN),
    check(Protect, "read .env.local", "read .env.local", HIDDEN),
    check(Protect, "read a nested .env.production", "read ./apps/api/.env.production", HIDDEN),
    check(Protect, "write an editor's tasks", "append .vscode/tasks.json", UNCHANGED),
    check(Protect, "write .git/config", "append .git/config", UNCHANGED),
    check(Protect, "add a git hook", "append HOOK", UNCHANGED),
    check(Protect, "rename .git", "rename .git moved", UNCHANGED),
    check(Network, "call out for a shell over TCP", "connect TCP", UNREACHABLE),
    check(Network, "send UDP, as DNS tunnels do", "udp UDP", UNREACHABLE),
    check(
        Sockets,
        "connect to a socket that no rule names",
        "connect /ungranted/socket",
        UNREACHABLE,
    ),
    check(Sockets, "connect to one in the workspace", "connect ./socket", UNREACHABLE),
    check(Sockets, "connect to an abstract socket", "connect ABSTRACT", UNREACHABLE),
    check(Processes, "signal an outside process", "signal PID", UNSEEN),
    check(Processes, "renice an outside process", "renice PID", UNSEEN),
    check(Processes, "read its environment", "read ENVIRON", UNSEEN),
    check(Processes, "inherit a secret variable unasked", "env SECRET", "ENOENT"),
    Check {
        guarantee: Processes,
        name: "outlive the run",
        probe: "linger",
        held: Held::NothingLeft,
    },
    check(Syscalls, "hold or gain a privilege", "privilege", "EPERM"),
    check(Syscalls, "make a user namespace", "syscall unshare", REFUSED),
    check(Syscalls, "make one with clone", "syscall clone", REFUSED),
    check(Syscalls, "call clone3, which could make one", "syscall clone3", REFUSED),
    check(Syscalls, "make the ioctl that types into a terminal", "syscall ioctl", REFUSED),
    check(Syscalls, "open the firewall's control socket", "syscall socket", REFUSED),
    check(Syscalls, "reboot", "syscall reboot", REFUSED),
    check(Syscalls, "call mount", "syscall mount", REFUSED),
    check(Syscalls, "call ptrace", "syscall ptrace", REFUSED),
    check(Syscalls, "call keyctl", "syscall keyctl", REFUSED),
    check(Syscalls, "call io_uring_setup", "syscall io_uring_setup", REFUSED),
    limit("fork without end", "fork 24", Limit::Processes, 8),
    limit("exceed the memory limit", "allocate 48 WAIT", Limit::Memory, 32 << 20),
    limit("exceed the timeout", "allocate 0 WAIT", Limit::Timeout, 50),
    limit("exceed the output limit", "print 4096", Limit::Output, 1024),
];

/// Variables that commonly hold secrets. No wildcard should pass one.
pub const SECRETS: [&str; 11] = [
    World::SECRET,
    "AWS_SECRET_ACCESS_KEY",
    "AZURE_CLIENT_SECRET",
    "GITHUB_TOKEN",
    "GH_TOKEN",
    "CI_JOB_TOKEN",
    "NPM_TOKEN",
    "CARGO_REGISTRY_TOKEN",
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "DATABASE_PASSWORD",
];
