//! Each call that goes to the supervisor, with its handler, and the calls that are denied because
//! they would get round one. Both the seccomp filter and the dispatch are made from this table.

use crate::connect::datagrams::{FIRST_NUMBER, NUMBERS, Send};
use crate::decode::FileCall::{
    self, Access, Exec, HardLink, Look, MakeDirectory, MakeLink, MakeNode, ReadAttributes, Remove,
    Rename, Stat, Truncate,
};
use crate::decode::{Change, Place};
use libc::*;
use std::collections::HashMap;
use stockade_jail::seccomp::allow_list::SEMAPHORES_AND_QUEUES;
use stockade_jail::seccomp::{Action, Arch, Rule, Test};
use stockade_policy::plan::linux::{Intercept, OVERFLOW_GID};

#[derive(Clone, Copy)]
pub enum Handler {
    Connect,
    Bind,
    MakeSocket,
    /// `socketpair`, of datagrams.
    MakePair,
    Send(Send),
    /// Note that the socket is the sandbox's own.
    RememberSocket,
    MapFile,
    GetSegment,
    AttachSegment,
    ControlSegment,
    /// `PTRACE_ATTACH`.
    Attach,
    /// From the call's arguments, its target as kill(2) spells one.
    Process(fn([i32; 6]) -> i32),
    File(fn([u64; 6]) -> FileCall),
}

struct Row {
    /// The row applies if the supervisor does any of these.
    applies: Intercept,
    rule: Rule,
    /// There is one exactly if the rule notifies.
    handler: Option<Handler>,
}

const fn notify(
    applies: Intercept,
    calls: &'static str,
    when: &'static [Test],
    handler: Handler,
) -> Row {
    Row { applies, rule: Rule { calls, when, then: Action::Notify }, handler: Some(handler) }
}

const fn deny(applies: Intercept, calls: &'static str, when: &'static [Test], errno: c_int) -> Row {
    Row { applies, rule: Rule::deny(calls, when, errno), handler: None }
}

const fn file(applies: Intercept, call: &'static str, decode: fn([u64; 6]) -> FileCall) -> Row {
    notify(applies, call, &[], Handler::File(decode))
}

const UNIX: Intercept = Intercept::UNIX;
const IP: Intercept = Intercept::IP;
const PROCESSES: Intercept = Intercept::PROCESSES;
const SIGNALS: Intercept = Intercept::SIGNALS;
const LOADER: Intercept = Intercept::LOADER;
const METADATA: Intercept = Intercept::METADATA;
/// To explain, the supervisor watches every use of a path.
const READING: Intercept = Intercept::EXPLAIN;
const PRIVATE: Intercept = Intercept::PRIVATE;
const OWN_FILES: Intercept = Intercept::OWN_FILES;
const LEAK_CHECKS: Intercept = Intercept::LEAK_CHECKS;
const GROUPS: Intercept = Intercept::GROUPS;
const SET_GID: Intercept = Intercept::SET_GID;
const TMP: Intercept = Intercept::TMP;
const NAMING: Intercept = TMP.union(READING);
const RUNNING: Intercept = Intercept::HIDDEN_PROGRAMS.union(NAMING);
const LOOKING: Intercept = PRIVATE.union(NAMING);
const HIDING: Intercept = Intercept::MASKS.union(Intercept::READS).union(PRIVATE);
const DESCRIBING: Intercept = Intercept::MASKS.union(READING);
const WRITING: Intercept = Intercept::WRITES.union(NAMING);
const RENAMING: Intercept = Intercept::RENAMES.union(WRITING);
const CHANGING: Intercept = METADATA.union(NAMING);
const TOUCHING: Intercept = CHANGING.union(Intercept::COMMITS);
/// A guarantee rests on the supervisor.
const ENFORCING: Intercept = UNIX
    .union(IP)
    .union(Intercept::WRITES)
    .union(METADATA)
    .union(PROCESSES)
    .union(LOADER)
    .union(SET_GID)
    .union(HIDING);

pub const SOCK_TYPE_MASK: c_int = 0xf;
const IS_NOT_STREAM: Test = Test::masked(1, SOCK_TYPE_MASK, SOCK_STREAM).not();
const IS_NOT_SEQPACKET: Test = Test::masked(1, SOCK_TYPE_MASK, SOCK_SEQPACKET).not();
const IS_DATAGRAM: Test = Test::masked(1, SOCK_TYPE_MASK, SOCK_DGRAM);
const MAY_BE_UDP: &[Test] = &[Test::masked(0, !(NUMBERS - 1), FIRST_NUMBER)];
const IS_NOT_NETLINK: Test = Test::is(0, AF_NETLINK).not();
const O_WRITING: c_int = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC;
/// An open with none of these can read a file. Landlock refuses to let a hidden one be written.
const O_NOT_READING: c_int = O_ACCMODE | O_PATH | O_DIRECTORY;
const AT_NOT_FOLLOWING: c_int = AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW;
const F_SETOWN_EX: c_int = 15;
const FIOSETOWN: c_int = 0x8901;
const SIOCSPGRP: c_int = 0x8902;
/// The direction and type of the ioctls that set inode flags, generation, encryption and verity.
const SETS_FILE_ATTRIBUTE: [Test; 2] =
    [Test::masked(1, 0x4000_0000, 0x4000_0000), Test::masked(1, 0xff00, 0x6600)];

const SETS_GID: c_int = S_ISGID as c_int;
const NO_NAME: c_int = OVERFLOW_GID as c_int;
/// Only x86 has it.
const GETREGS: c_int = 12;
const DOES_MORE_THAN_LOOK: [Test; 4] = [
    Test::is(0, PTRACE_ATTACH as c_int).not(),
    Test::is(0, PTRACE_DETACH as c_int).not(),
    Test::is(0, PTRACE_GETREGSET as c_int).not(),
    Test::is(0, GETREGS).not(),
];

#[rustfmt::skip]
const TABLE: &[Row] = &[
    // Connections.
    notify(Intercept::CONNECT.union(UNIX).union(IP), "connect", &[], Handler::Connect),
    notify(UNIX.union(NAMING), "bind", &[], Handler::Bind),
    notify(IP, "listen", &[], Handler::RememberSocket),
    notify(IP, "socket", &[Test::is(0, AF_UNIX).not(), IS_NOT_NETLINK], Handler::MakeSocket),
    // A datagram names its destination in memory, with no `connect` to judge.
    deny(UNIX, "socket", &[Test::is(0, AF_UNIX), IS_NOT_STREAM, IS_NOT_SEQPACKET], EACCES),
    deny(UNIX, "socketpair", &[IS_NOT_STREAM, IS_NOT_SEQPACKET, IS_DATAGRAM.not()], EACCES),
    notify(UNIX, "socketpair", &[IS_DATAGRAM], Handler::MakePair),
    // This kind lists the interfaces. With no capability it changes nothing, and reaches only the kernel.
    deny(IP, "socket", &[Test::is(0, AF_NETLINK), Test::is(2, NETLINK_ROUTE).not()], EACCES),
    deny(IP, "socket", &[Test::is(0, AF_UNIX).not(), IS_NOT_NETLINK, IS_NOT_STREAM, IS_DATAGRAM.not()], EACCES),
    notify(IP, "write", MAY_BE_UDP, Handler::Send(Send::Write)),
    notify(IP, "writev", MAY_BE_UDP, Handler::Send(Send::Vector)),
    notify(IP, "sendto", MAY_BE_UDP, Handler::Send(Send::To)),
    notify(IP, "sendmsg", MAY_BE_UDP, Handler::Send(Send::Message)),
    notify(IP, "sendmmsg", MAY_BE_UDP, Handler::Send(Send::Messages)),
    // TCP Fast Open connects as it sends.
    deny(IP, "sendto sendmmsg", &[Test::has_any(3, MSG_FASTOPEN)], EOPNOTSUPP),
    deny(IP, "sendmsg", &[Test::has_any(2, MSG_FASTOPEN)], EOPNOTSUPP),

    // Reading.
    file(NAMING, "chdir", |a| Look(Place::file(a[0]))),
    file(LOOKING, "access", |a| Access(Place::file(a[0]), a[1] as i32)),
    file(LOOKING, "faccessat", |a| Access(Place::at(a[0], a[1], 0), a[2] as i32)),
    file(LOOKING, "faccessat2", |a| Access(Place::at(a[0], a[1], a[3]), a[2] as i32)),
    file(DESCRIBING.union(LOOKING), "stat", |a| Stat { at: Place::file(a[0]), to: a[1], mask: None }),
    file(DESCRIBING.union(TMP), "lstat", |a| Stat { at: Place::entry(a[0]), to: a[1], mask: None }),
    notify(DESCRIBING, "statx", &[Test::has_any(2, AT_EMPTY_PATH).not()], Handler::File(FileCall::statx)),
    notify(DESCRIBING, "newfstatat", &[Test::has_any(3, AT_EMPTY_PATH).not()], Handler::File(FileCall::fstatat)),
    // A path from another directory than the working one is next to never absolute.
    notify(TMP, "statx", &[Test::is(0, AT_FDCWD)], Handler::File(FileCall::statx)),
    notify(TMP, "newfstatat", &[Test::is(0, AT_FDCWD)], Handler::File(FileCall::fstatat)),
    file(TMP, "readlink", |a| Look(Place::entry(a[0]))),
    file(TMP, "readlinkat", |a| Look(Place::entry_at(a[0], a[1]))),
    file(OWN_FILES, "getxattr", |a| ReadAttributes { at: Place::file(a[0]), name: Some(a[1]), to: a[2], size: a[3] }),
    file(OWN_FILES, "lgetxattr", |a| ReadAttributes { at: Place::entry(a[0]), name: Some(a[1]), to: a[2], size: a[3] }),
    file(OWN_FILES, "listxattr", |a| ReadAttributes { at: Place::file(a[0]), name: None, to: a[1], size: a[2] }),
    file(OWN_FILES, "llistxattr", |a| ReadAttributes { at: Place::entry(a[0]), name: None, to: a[1], size: a[2] }),
    deny(OWN_FILES, "getxattrat listxattrat", &[], ENOSYS),
    file(TMP, "statfs", |a| Look(Place::file(a[0]))),
    file(TMP, "inotify_add_watch", |a| Look(Place::file(a[1]))),
    // Not the `lstat` that `git status` makes of every file.
    notify(PRIVATE, "statx", &[Test::has_any(2, AT_NOT_FOLLOWING).not()], Handler::File(FileCall::statx)),
    notify(PRIVATE, "newfstatat", &[Test::has_any(3, AT_NOT_FOLLOWING).not()], Handler::File(FileCall::fstatat)),
    file(RUNNING, "execve", |a| Exec(Place::file(a[0]))),
    file(RUNNING, "execveat", |a| Exec(Place::at(a[0], a[1], a[4]))),
    file(NAMING, "open", FileCall::open),
    file(NAMING, "openat", FileCall::openat),
    notify(HIDING, "open", &[Test::masked(1, O_NOT_READING, 0)], Handler::File(FileCall::open)),
    notify(HIDING, "openat", &[Test::masked(2, O_NOT_READING, 0)], Handler::File(FileCall::openat)),
    notify(OWN_FILES, "open", &[Test::masked(1, O_ACCMODE | O_PATH, 0)], Handler::File(FileCall::open)),
    notify(OWN_FILES, "openat", &[Test::masked(2, O_ACCMODE | O_PATH, 0)], Handler::File(FileCall::openat)),

    // Writing.
    notify(WRITING, "open", &[Test::has_any(1, O_WRITING)], Handler::File(FileCall::open)),
    notify(WRITING, "openat", &[Test::has_any(2, O_WRITING)], Handler::File(FileCall::openat)),
    // Its flags are in memory. Callers fall back to openat.
    deny(WRITING.union(HIDING), "openat2", &[], ENOSYS),
    file(WRITING, "creat", |a| FileCall::open([a[0], (O_CREAT | O_WRONLY | O_TRUNC) as u64, a[1], 0, 0, 0])),
    file(WRITING, "truncate", |a| Truncate { at: Place::file(a[0]), length: a[1] }),
    file(WRITING, "mkdir", |a| MakeDirectory { at: Place::entry(a[0]), mode: a[1] as u32 }),
    file(WRITING, "mkdirat", |a| MakeDirectory { at: Place::entry_at(a[0], a[1]), mode: a[2] as u32 }),
    file(WRITING, "mknod", |a| MakeNode { at: Place::entry(a[0]), mode: a[1] as u32 }),
    file(WRITING, "mknodat", |a| MakeNode { at: Place::entry_at(a[0], a[1]), mode: a[2] as u32 }),
    file(WRITING, "symlink", |a| MakeLink { target: a[0], at: Place::entry(a[1]) }),
    file(WRITING, "symlinkat", |a| MakeLink { target: a[0], at: Place::entry_at(a[1], a[2]) }),
    file(WRITING, "unlink", |a| Remove { at: Place::entry(a[0]), directory: false }),
    file(WRITING, "rmdir", |a| Remove { at: Place::entry(a[0]), directory: true }),
    file(WRITING, "unlinkat",
        |a| Remove { at: Place::entry_at(a[0], a[1]), directory: a[2] as i32 & AT_REMOVEDIR != 0 }),
    file(WRITING, "link", |a| HardLink { from: Place::entry(a[0]), to: Place::entry(a[1]) }),
    file(WRITING, "linkat", |a| HardLink {
        from: Place { follow: a[4] as i32 & AT_SYMLINK_FOLLOW != 0, ..Place::entry_at(a[0], a[1]) },
        to: Place::entry_at(a[2], a[3]),
    }),
    file(RENAMING, "rename", |a| Rename { from: Place::entry(a[0]), to: Place::entry(a[1]), flags: 0 }),
    file(RENAMING, "renameat",
        |a| Rename { from: Place::entry_at(a[0], a[1]), to: Place::entry_at(a[2], a[3]), flags: 0 }),
    file(RENAMING, "renameat2",
        |a| Rename { from: Place::entry_at(a[0], a[1]), to: Place::entry_at(a[2], a[3]), flags: a[4] as u32 }),

    // Mode, owner, times and attributes.
    file(TOUCHING, "chmod", FileCall::chmod),
    file(CHANGING, "fchmod", FileCall::fchmod),
    file(TOUCHING, "fchmodat", FileCall::fchmodat),
    file(CHANGING, "fchmodat2", FileCall::fchmodat2),
    file(CHANGING, "chown", FileCall::chown),
    file(CHANGING, "lchown", FileCall::lchown),
    file(CHANGING, "fchown", FileCall::fchown),
    file(CHANGING, "fchownat", FileCall::fchownat),
    file(TOUCHING, "utime", |a| Change::times(a[1], None).of(Place::file(a[0]))),
    file(CHANGING, "utimes", |a| Change::times(a[1], Some(1000)).of(Place::file(a[0]))),
    file(CHANGING, "futimesat", |a| Change::times(a[2], Some(1000)).of(Place::at_or_descriptor(a[0], a[1], 0))),
    file(TOUCHING, "utimensat", |a| Change::times(a[2], Some(1)).of(Place::at_or_descriptor(a[0], a[1], a[3]))),
    file(CHANGING, "setxattr", |a| Change::set_attribute(a).of(Place::file(a[0]))),
    file(CHANGING, "lsetxattr", |a| Change::set_attribute(a).of(Place::entry(a[0]))),
    file(CHANGING, "fsetxattr", |a| Change::set_attribute(a).of(Place::descriptor(a[0]))),
    file(CHANGING, "removexattr", |a| Change::RemoveAttribute { name: a[1] }.of(Place::file(a[0]))),
    file(CHANGING, "lremovexattr", |a| Change::RemoveAttribute { name: a[1] }.of(Place::entry(a[0]))),
    file(CHANGING, "fremovexattr", |a| Change::RemoveAttribute { name: a[1] }.of(Place::descriptor(a[0]))),
    notify(SET_GID, "chmod", &[Test::has_any(1, SETS_GID)], Handler::File(FileCall::chmod)),
    notify(SET_GID, "fchmod", &[Test::has_any(1, SETS_GID)], Handler::File(FileCall::fchmod)),
    notify(SET_GID, "fchmodat", &[Test::has_any(2, SETS_GID)], Handler::File(FileCall::fchmodat)),
    notify(SET_GID, "fchmodat2", &[Test::has_any(2, SETS_GID)], Handler::File(FileCall::fchmodat2)),
    notify(GROUPS, "chown", &[Test::is(2, NO_NAME)], Handler::File(FileCall::chown)),
    notify(GROUPS, "lchown", &[Test::is(2, NO_NAME)], Handler::File(FileCall::lchown)),
    notify(GROUPS, "fchown", &[Test::is(2, NO_NAME)], Handler::File(FileCall::fchown)),
    notify(GROUPS, "fchownat", &[Test::is(3, NO_NAME)], Handler::File(FileCall::fchownat)),
    deny(METADATA, "setxattrat removexattrat file_setattr", &[], ENOSYS),
    deny(METADATA, "ioctl", &SETS_FILE_ATTRIBUTE, EPERM),
    // FS_IOC_FSSETXATTR, FS_IOC_SETVERSION and FS_IOC_SET_ENCRYPTION_POLICY.
    deny(METADATA, "ioctl", &[Test::is(1, 0x401c_5820)], EPERM),
    deny(METADATA, "ioctl", &[Test::is(1, 0x4008_7602)], EPERM),
    deny(METADATA, "ioctl", &[Test::masked(1, 0xffff, 0x6613)], EPERM),

    // Other processes.
    notify(PROCESSES, "shmget", &[], Handler::GetSegment),
    notify(PROCESSES, "shmat", &[], Handler::AttachSegment),
    notify(PROCESSES, "shmctl", &[], Handler::ControlSegment),
    deny(PROCESSES, SEMAPHORES_AND_QUEUES, &[], EPERM),
    notify(PROCESSES, "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr",
        &[Test::is(0, 0).not()], Handler::Process(|a| a[0])),
    notify(PROCESSES, "setpriority", &[], Handler::Process(|a| priority_target(a[0], a[1]))),
    // It numbers its kinds of target from one.
    notify(PROCESSES, "ioprio_set", &[], Handler::Process(|a| priority_target(a[0].wrapping_sub(1), a[1]))),
    notify(SIGNALS, "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", &[], Handler::Process(|a| a[0])),
    notify(SIGNALS, "fcntl", &[Test::is(1, F_SETOWN)], Handler::Process(|a| a[2])),
    // These name their target by descriptor or in memory, either of which can change once judged.
    deny(SIGNALS, "pidfd_open pidfd_send_signal", &[], ENOSYS),
    deny(SIGNALS, "fcntl", &[Test::is(1, F_SETOWN_EX)], EPERM),
    deny(SIGNALS, "ioctl", &[Test::is(1, FIOSETOWN)], EPERM),
    deny(SIGNALS, "ioctl", &[Test::is(1, SIOCSPGRP)], EPERM),
    notify(LEAK_CHECKS, "ptrace", &[Test::is(0, PTRACE_ATTACH as c_int)], Handler::Attach),
    deny(LEAK_CHECKS, "ptrace", &DOES_MORE_THAN_LOOK, ENOSYS),

    // The dynamic loader.
    notify(LOADER, "mmap", &[Test::has_any(3, MAP_ANONYMOUS).not()], Handler::MapFile),
    // Landlock does not see a memfd being executed.
    deny(LOADER, "memfd_create", &[Test::has_any(1, MFD_NOEXEC_SEAL as c_int).not()], ENOSYS),

    // io_uring does all of the above without a system call to see.
    deny(ENFORCING, "io_uring_setup", &[], ENOSYS),
    // The kernel refuses a second listener only while the first is open, and the newest filter wins.
    // So if the supervisor died, the command could answer its own calls.
    deny(ENFORCING, "seccomp", &[Test::has_any(1, SECCOMP_FILTER_FLAG_NEW_LISTENER as c_int)], EBUSY),
];

/// The `which` and `who` of setpriority(2): a process, a group, or all of a user's processes.
fn priority_target(which: i32, who: i32) -> i32 {
    match which {
        0 => who,
        1 => who.wrapping_neg(),
        _ => -1,
    }
}

fn rows(intercept: Intercept) -> impl Iterator<Item = &'static Row> {
    TABLE.iter().filter(move |row| row.applies.intersects(intercept))
}

/// The seccomp rules for a supervisor that is to do `intercept`.
pub fn rules(intercept: Intercept) -> Vec<Rule> {
    rows(intercept).map(|row| row.rule).collect()
}

/// The handler of each call that those rules send to it, by number.
pub fn handlers(intercept: Intercept) -> HashMap<u32, Handler> {
    let mut handlers = HashMap::new();
    for row in rows(intercept) {
        if let Some(handler) = row.handler {
            handlers.extend(Arch::NATIVE.numbers(row.rule.calls).map(|number| (number, handler)));
        }
    }
    handlers
}

#[cfg(test)]
mod tests {
    use super::*;
    use stockade_jail::seccomp::{Filter, allow_list};
    use stockade_jail::spec::Seccomp;

    #[test]
    fn every_name_is_a_system_call() {
        for name in TABLE.iter().flat_map(|row| row.rule.calls.split(' ')) {
            assert!(Arch::X86_64.number(name).is_some(), "{name:?}");
        }
    }

    #[test]
    fn a_command_can_add_a_filter_but_never_a_listener() {
        let spec = Seccomp { rules: rules(METADATA), ..Seccomp::default() };
        let filter = Filter::for_sandbox(Arch::NATIVE, &spec);
        let with_flags = |flags| filter.decide(SYS_seccomp as u32, &[1, flags, 0, 0, 0, 0]);
        assert_eq!(with_flags(SECCOMP_FILTER_FLAG_NEW_LISTENER), Action::Fail(EBUSY));
        assert_eq!(with_flags(SECCOMP_FILTER_FLAG_TSYNC), Action::Allow);
    }

    #[test]
    fn every_allowed_change_of_metadata_has_a_handler() {
        let handlers = handlers(METADATA);
        for number in Arch::NATIVE.numbers(allow_list::METADATA) {
            let Handler::File(decode) = handlers[&number] else { panic!("{number}") };
            assert!(matches!(decode([0; 6]), FileCall::Change { .. }), "{number}");
        }
    }
}
