//! Carrying out the steps that build the root.

use crate::error::{During, Failure, Phase};
use crate::landlock::Ruleset;
use crate::protocol::{InitConfig, decode_list};
use crate::spec::{Mode, NEW_ROOT, Source, Step};
use crate::sys::confine::{restrict_mount, write_file};
use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{self, CWD, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
    fsconfig_create, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount,
    open_tree,
};
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

struct NewRoot<'a> {
    root: OwnedFd,
    staging: OwnedFd,
    ruleset: Option<&'a Ruleset>,
    pid_max: Option<&'a str>,
}

/// Builds the root and moves into it. Returns its tmpfs.
pub fn enter_new_root(
    config: &InitConfig,
    ruleset: Option<&Ruleset>,
) -> std::result::Result<OwnedFd, Failure> {
    let new_root = NewRoot::create(config, ruleset).during(Phase::Root)?;
    let umask = rustix::process::umask(fs::Mode::empty());
    for (index, step) in decode_list(config.steps).enumerate() {
        let step = step.during(Phase::Process)?;
        match new_root.carry_out(&step) {
            Err(Errno::NOENT) if step.is_optional() => {}
            result => result.during(Phase::Mount(index))?,
        }
    }
    rustix::process::umask(umask);
    new_root.enter().during(Phase::Root)?;
    Ok(new_root.root)
}

/// Opens `path` without following any link in it, so that what is used is what was judged.
pub fn open(from: BorrowedFd, path: &CStr, flags: OFlags) -> Result<OwnedFd> {
    fs::openat2(
        from,
        path,
        flags | OFlags::PATH | OFlags::CLOEXEC,
        fs::Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
}

pub fn attributes(mode: Mode) -> u64 {
    MOUNT_ATTR_NOSUID
        | match mode {
            Mode::Writable => MOUNT_ATTR_NODEV,
            Mode::ReadOnly => MOUNT_ATTR_NODEV | MOUNT_ATTR_RDONLY,
            Mode::Devices => MOUNT_ATTR_RDONLY,
        }
}

/// A detached copy of the mounts at `path`.
pub fn copy(from: BorrowedFd, path: &CStr) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let flags = flags | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH;
    open_tree(open(from, path, OFlags::empty())?, c"", flags)
}

pub fn attach(mount: &OwnedFd, target: &OwnedFd) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(mount, c"", target, c"", flags)
}

/// An option with an empty value is a flag.
pub fn new_filesystem(kind: &CStr, options: &[(&CStr, &CStr)]) -> Result<OwnedFd> {
    new_mount(kind, options, MountAttrFlags::empty())
}

/// The kernel refuses a `/proc` that treats access times otherwise than the host's does.
fn new_proc() -> Result<OwnedFd> {
    // Hides init, whose command line and memory are the caller's.
    let with = |times| new_mount(c"proc", &[(c"hidepid", c"ptraceable")], times);
    let mut made = with(MountAttrFlags::MOUNT_ATTR_RELATIME);
    for times in [MountAttrFlags::MOUNT_ATTR_NOATIME, MountAttrFlags::MOUNT_ATTR_STRICTATIME] {
        made = made.or_else(|_| with(times));
        made = made.or_else(|_| with(times | MountAttrFlags::MOUNT_ATTR_NODIRATIME));
    }
    made.or_else(|_| with(MountAttrFlags::MOUNT_ATTR_NODIRATIME))
}

fn new_mount(kind: &CStr, options: &[(&CStr, &CStr)], flags: MountAttrFlags) -> Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in options {
        if value.is_empty() {
            fsconfig_set_flag(&context, key)?;
        } else {
            fsconfig_set_string(&context, key, value)?;
        }
    }
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags | MountAttrFlags::MOUNT_ATTR_NOSUID)
}

/// RLIMIT_NPROC does not bind root, so root's sandbox is given only so many process ids.
fn limit_processes(proc: BorrowedFd, pid_max: &str) -> Result<()> {
    write_file(proc, c"sys/kernel/pid_max", pid_max.as_bytes())?;
    // Ids wrap to 300, so starting there leaves the same number before and after.
    match write_file(proc, c"sys/kernel/ns_last_pid", b"299") {
        Err(Errno::NOENT) => Ok(()),
        result => result,
    }
}

impl<'a> NewRoot<'a> {
    fn create(config: &InitConfig<'a>, ruleset: Option<&'a Ruleset>) -> Result<Self> {
        let options = [
            (c"mode", c"755"),
            (c"size", &config.tmpfs_size),
            (c"nr_inodes", &config.tmpfs_inodes),
        ];
        let root = new_filesystem(c"tmpfs", &options)?;
        move_mount(&root, c"", CWD, NEW_ROOT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        fs::mkdirat(&root, c"proc", 0o755.into())?;
        let staging = open(root.as_fd(), c"proc", OFlags::empty())?;
        rustix::process::fchdir(&staging)?;
        Ok(Self { root, staging, ruleset, pid_max: config.pid_max })
    }

    fn carry_out(&self, step: &Step) -> Result<()> {
        match step {
            Step::Directory { path, mode } => fs::mkdirat(&self.root, &**path, (*mode).into()),
            Step::Link { path, target } => fs::symlinkat(&**target, &self.root, &**path),
            Step::File { path, mode, contents } if contents.is_empty() => {
                fs::mknodat(&self.root, &**path, fs::FileType::RegularFile, (*mode).into(), 0)
            }
            Step::File { path, mode, contents } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = fs::openat(&self.root, &**path, flags, (*mode).into())?;
                let written = rustix::io::write(file, contents)?;
                if written == contents.len() { Ok(()) } else { Err(Errno::NOSPC) }
            }
            Step::Bind { source, target, .. } => {
                rustix::mount::mount_bind_recursive(&**source, &**target)
            }
            Step::Seal(mode) => {
                restrict_mount(self.root.as_fd(), attributes(*mode), 0, true)?;
                restrict_mount(self.root.as_fd(), 0, MOUNT_ATTR_RDONLY, false)
            }
            Step::SealRoot => restrict_mount(self.root.as_fd(), MOUNT_ATTR_RDONLY, 0, false),
            Step::Mount { source, target, mode, rights, .. } => {
                let mount = self.detached(source)?;
                restrict_mount(mount.as_fd(), attributes(*mode), 0, true)?;
                attach(&mount, &open(self.root.as_fd(), target, OFlags::NOFOLLOW)?)?;
                self.ruleset.map_or(Ok(()), |ruleset| ruleset.allow(mount.as_fd(), *rights))
            }
        }
    }

    fn detached(&self, source: &Source) -> Result<OwnedFd> {
        match source {
            Source::Host(path) => copy(CWD, path),
            Source::Staging(path) => copy(self.staging.as_fd(), path),
            Source::Overlay([lower, upper, work]) => new_filesystem(
                c"overlay",
                &[
                    (c"lowerdir", lower),
                    (c"upperdir", upper),
                    (c"workdir", work),
                    (c"userxattr", c""),
                ],
            ),
            Source::Devpts => new_filesystem(c"devpts", &[(c"ptmxmode", c"666"), (c"max", c"256")]),
            Source::Proc => {
                let proc = new_proc()?;
                self.pid_max.map_or(Ok(()), |most| limit_processes(proc.as_fd(), most))?;
                Ok(proc)
            }
        }
    }

    /// The old root ends up on top of the new one, and is then detached.
    fn enter(&self) -> Result<()> {
        rustix::process::fchdir(&self.root)?;
        rustix::process::pivot_root(c".", c".")?;
        rustix::mount::unmount(c".", UnmountFlags::DETACH)
    }
}
