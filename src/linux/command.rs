//! Becoming the command. Runs in a child that borrows init's memory, so it does not allocate.

use super::protocol::{Spawn, Walls, items};
use crate::plan::root::PINNED_DESCRIPTOR;
use crate::policy::paths::Node;
use crate::sys::clone::{self, Executable};
use crate::sys::confine;
use crate::sys::wire::{Descriptors, Event};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, Result};
use rustix::process;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// Returns only if the command could not be started. `room` begins with the order's body.
pub fn exec(
    walls: &Walls,
    spawn: &Spawn,
    room: &mut [u8],
    [_, input, output, errors, ..]: &Descriptors,
    terminal: Option<&OwnedFd>,
) -> Event {
    let (body, table) = room.split_at_mut(spawn.body_length);
    let (mut body, terminal) = (&*body, terminal.map(AsFd::as_fd));
    let failed = |at_exec, errno: Errno| Event::Failed { at_exec, errno: errno.raw_os_error() };
    let mut next = || {
        let string = CStr::from_bytes_until_nul(body).unwrap_or_default();
        body = body.get(string.count_bytes() + 1..).unwrap_or_default();
        string
    };
    let (program, path, cwd) = (next(), next(), next());
    if let Err(errno) = attach(spawn, cwd, [input, output, errors], terminal) {
        return failed(false, errno);
    }
    let file =
        match spawn.identity.map(|identity| open_checked(program, identity, spawn)).transpose() {
            Ok(file) => file,
            Err(errno) => return failed(true, errno),
        };
    if let Err(errno) = restrict(walls) {
        return failed(false, errno);
    }
    let executable = match file.as_ref().filter(|_| path.is_empty()) {
        Some(file) => Executable::Descriptor(file.as_fd()),
        None => Executable::Path(path),
    };
    failed(true, clone::exec(executable, body, spawn.argument_count, table))
}

fn attach(
    spawn: &Spawn,
    cwd: &CStr,
    streams: [&Option<OwnedFd>; 3],
    terminal: Option<BorrowedFd>,
) -> Result<()> {
    clone::stop_sharing_descriptors()?;
    // In init's group, which no shell could resume, the kernel would ignore Ctrl-Z.
    process::setpgid(None, None)?;
    if let Some(terminal) = terminal.filter(|_| spawn.has_terminal) {
        rustix::termios::tcsetpgrp(terminal, process::getpid())?;
    }
    for ((stream, on_terminal), number) in streams.iter().zip(spawn.on_terminal).zip(0..) {
        match stream.as_ref().map(AsFd::as_fd).or(terminal.filter(|_| on_terminal)) {
            Some(fd) => clone::install(fd, number)?,
            None => clone::install(
                open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?.as_fd(),
                number,
            )?,
        }
    }
    process::chdir(cwd)
}

/// Opens the file that was hashed. It is opened here, not by the supervisor, so that
/// `/proc/self/exe` leads to the sandbox's read-only mount and not to the host's.
fn open_checked(program: &CStr, identity: (u64, u64, i64), spawn: &Spawn) -> Result<OwnedFd> {
    let file = open(program, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    let stat = rustix::fs::fstat(&file)?;
    if (stat.st_dev, stat.st_ino, Node::stamp(stat.st_ctime, stat.st_ctime_nsec as i64)) != identity
    {
        return Err(Errno::STALE);
    }
    if spawn.keeps_descriptor {
        clone::install(file.as_fd(), PINNED_DESCRIPTOR)?;
    }
    Ok(file)
}

fn restrict(walls: &Walls) -> Result<()> {
    for rlimit in items(walls.rlimits) {
        let (resource, limit) = rlimit?;
        confine::limit_resource(resource, limit)?;
    }
    clone::unblock_signals();
    walls.command_filter.map_or(Ok(()), confine::seccomp)
}
