//! The sandbox's own part of `/proc`, where it has no mount of its own. Landlock cannot grant a
//! process that does not exist yet, so the supervisor opens these files.

use super::Notifier;
use super::caller::Caller;
use super::decode::Place;
use crate::sys::Response;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

/// What is given of a process or a thread. Links are the kernel's to follow, and Landlock's to judge.
const OF_A_PROCESS: &str = "auxv cgroup children cmdline comm cpuset environ fd fdinfo gid_map io \
    limits loginuid maps mountinfo mounts numa_maps oom_adj oom_score oom_score_adj schedstat \
    setgroups smaps smaps_rollup stat statm status task uid_map wchan";
/// What is given of the machine, if everyone may read it.
const OF_THE_MACHINE: [&str; 10] = [
    "cgroups",
    "devices",
    "driver/nvidia",
    "filesystems",
    "swaps",
    "sys/crypto",
    "sys/fs",
    "sys/kernel",
    "sys/vm",
    "vmstat",
];

fn open_below(dir: &OwnedFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags & (OFlags::ACCMODE | OFlags::DIRECTORY | OFlags::NONBLOCK) | OFlags::CLOEXEC;
    let path = Path::new(".").join(path);
    fs::openat2(dir, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}

fn open_directory(path: String) -> Result<OwnedFd> {
    fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

fn number(name: &OsStr) -> Option<i32> {
    name.to_str()?.parse().ok()
}

impl Notifier {
    /// Gives nothing if the walls are to decide.
    pub(super) fn open_in_proc(
        &self,
        caller: &Caller,
        at: Place,
        flags: OFlags,
    ) -> Option<Result<Response>> {
        let mut path = PathBuf::from(caller.string(at.path?).ok()?);
        if path.is_relative()
            && at.dir != libc::AT_FDCWD
            && self.shared.has_listed_proc.load(Relaxed)
        {
            path = caller.join(at.dir, &path).ok()?;
        }
        let path =
            path.strip_prefix("/proc").ok().filter(|it| !it.iter().any(|name| name == ".."))?;
        let own = || caller.field("status", "Tgid:", 10).ok().map(|pid| pid as i32);
        let mut names = path.iter();
        let first = names.next().unwrap_or_default();
        let (pid, rest) = match first.to_str()? {
            "self" => (own()?, names.as_path().to_owned()),
            "mounts" => (own()?, path.to_owned()),
            "thread-self" => {
                (own()?, Path::new(&format!("task/{}", caller.call.thread)).join(names.as_path()))
            }
            _ => match number(first) {
                Some(pid) => (pid, names.as_path().to_owned()),
                None => return self.open_of_machine(path, flags).map(|it| self.give(it, flags)),
            },
        };
        let is_own = first.to_str()?.ends_with("self") || own() == Some(pid);
        self.is_given(&rest, flags).then(|| {
            let file = self.open_of_process(pid, is_own, &rest, flags);
            self.give(caller.listener.confirm(&caller.call).and(file), flags)
        })
    }

    fn give(&self, file: Result<OwnedFd>, flags: OFlags) -> Result<Response> {
        self.shared.has_listed_proc.fetch_or(flags.contains(OFlags::DIRECTORY), Relaxed);
        Ok(Response::Descriptor { fd: file?, close_on_exec: flags.contains(OFlags::CLOEXEC) })
    }

    /// `path` starts at a process's directory.
    fn is_given(&self, path: &Path, flags: OFlags) -> bool {
        let mut names = path.iter();
        if path.starts_with("task") && path.iter().nth(1).and_then(number).is_some() {
            names.nth(1);
        }
        let may_debug = || self.policy.syscalls.allow.iter().any(|(name, _)| name == "ptrace");
        match (names.next().and_then(OsStr::to_str), names.next()) {
            (Some("mem"), None) => may_debug(),
            // CUDA names its threads this way, and stops if it cannot.
            (Some("comm"), None) => true,
            _ if flags.intersects(OFlags::ACCMODE) => false,
            (None, _) | (Some("fdinfo"), _) => true,
            (Some(name), None) => OF_A_PROCESS.split_whitespace().any(|it| it == name),
            _ => false,
        }
    }

    fn open_of_process(
        &self,
        pid: i32,
        is_own: bool,
        path: &Path,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        // First, so that a later process with the same id cannot be the one that is opened.
        let dir = open_directory(format!("/proc/{pid}"))?;
        // Init is not dumpable, and nor is a command until it has left init's memory.
        let is_dumpable =
            || open_below(&dir, "auxv".as_ref(), OFlags::RDONLY).err() != Some(Errno::ACCESS);
        if !(is_own || self.is_member(pid) && is_dumpable()) {
            // Programs that go through all processes pass over one that has gone, and stop at a refusal.
            return Err(Errno::NOENT);
        }
        open_below(&dir, path, flags)
    }

    fn open_of_machine(&self, path: &Path, flags: OFlags) -> Option<Result<OwnedFd>> {
        let is_listed =
            path.as_os_str().is_empty() || OF_THE_MACHINE.iter().any(|it| path.starts_with(it));
        (is_listed && !flags.intersects(OFlags::ACCMODE)).then(|| {
            let file = open_below(&open_directory("/proc".into())?, path, flags)?;
            if fs::fstat(&file)?.st_mode & 0o004 == 0 { Err(Errno::ACCESS) } else { Ok(file) }
        })
    }
}
