//! Becoming the command, in a child of init's that shares its memory until `exec`.

use crate::PINNED_DESCRIPTOR;
use crate::channel::{self, Descriptors};
use crate::event::Event;
use crate::protocol::{ExecRequest, FileIdentity, InitConfig, decode_list};
use crate::sys::clone::{self, Executable};
use crate::sys::confine;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Errno, Result};
use rustix::process;
use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

/// Returns only if the command could not be started. `buffer` begins with the request's body.
///
/// # Safety
/// It replaces descriptors by number, so the process must exit if this returns.
#[expect(unsafe_code)]
pub unsafe fn exec(
    config: &InitConfig,
    request: &ExecRequest,
    buffer: &mut [u8],
    fds: &Descriptors,
    terminal: Option<&OwnedFd>,
) -> Event {
    let failed = |at_exec, errno: Errno| Event::Failed { at_exec, errno: errno.raw_os_error() };
    let (body, pointers) = buffer.split_at_mut(request.body_length);
    let (program, body) = split_string(body);
    let (path, body) = split_string(body);
    let (cwd, strings) = split_string(body);
    // SAFETY: the caller's promise.
    if let Err(errno) = unsafe { attach(request, cwd, fds, terminal) } {
        return failed(false, errno);
    }
    let file = match request.identity.map(|identity| open_checked(program, identity)).transpose() {
        Ok(file) => file,
        Err(errno) => return failed(true, errno),
    };
    if let Some(file) = file.as_ref().filter(|_| request.keeps_descriptor)
        // SAFETY: the caller's promise.
        && let Err(errno) = unsafe { clone::install(file.as_fd(), PINNED_DESCRIPTOR) }
    {
        return failed(true, errno);
    }
    if let Err(errno) = restrict(config) {
        return failed(false, errno);
    }
    let executable = match &file {
        Some(file) if path.is_empty() => Executable::Descriptor(file.as_fd()),
        _ => Executable::Path(path),
    };
    failed(true, clone::exec(executable, strings, request.argument_count, pointers))
}

/// The first string of `bytes`, and the rest.
fn split_string(bytes: &[u8]) -> (&CStr, &[u8]) {
    let string = CStr::from_bytes_until_nul(bytes).unwrap_or_default();
    (string, bytes.get(string.count_bytes() + 1..).unwrap_or_default())
}

/// Takes the command's process group, streams and directory. Init's other descriptors close on exec.
///
/// # Safety
/// As for [`exec`].
#[expect(unsafe_code)]
unsafe fn attach(
    request: &ExecRequest,
    cwd: &CStr,
    [events, input, output, errors, ..]: &Descriptors,
    terminal: Option<&OwnedFd>,
) -> Result<()> {
    // SAFETY: a new process has one thread.
    unsafe { clone::stop_sharing_descriptors()? };
    // Without a PID namespace, nothing else would end it if all of stockade were killed.
    process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
    // In init's group, which no shell could resume, the kernel would ignore Ctrl-Z.
    process::setpgid(None, None)?;
    if let Some(terminal) = terminal.filter(|_| request.has_terminal) {
        rustix::termios::tcsetpgrp(terminal, process::getpid())?;
    }
    for (number, given) in [input, output, errors].into_iter().enumerate() {
        let stream = match given.as_ref().or(terminal.filter(|_| request.on_terminal[number])) {
            Some(stream) => stream,
            None => &open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?,
        };
        // SAFETY: the caller's promise.
        unsafe { clone::install(stream.as_fd(), number as i32)? };
    }
    if let ((count @ 1.., above), Some(events)) = (request.others, events) {
        let events = rustix::io::fcntl_dupfd_cloexec(events, above)?;
        for _ in 0..count {
            let (number, [given, ..]) = channel::receive(&events)?;
            let null = || open(c"/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
            let stream = given.map_or_else(null, Ok)?;
            // SAFETY: the caller's promise.
            unsafe { clone::install(stream.as_fd(), number)? };
            if stream.as_raw_fd() == number {
                std::mem::forget(stream);
            }
        }
    }
    process::chdir(cwd)
}

/// Opens the file that was hashed. It is opened here, not by the supervisor, so that
/// `/proc/self/exe` leads to the sandbox's read-only mount and not to the host's.
fn open_checked(program: &CStr, wanted: FileIdentity) -> Result<OwnedFd> {
    // A supervisor that makes opens for reading cannot see this process's memory before exec.
    let file = open(program, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let stat = rustix::fs::fstat(&file)?;
    let ctime_ns = crate::sys::nanoseconds(stat.st_ctime, stat.st_ctime_nsec as i64);
    let found = FileIdentity { device: stat.st_dev, inode: stat.st_ino, ctime_ns };
    if found == wanted { Ok(file) } else { Err(Errno::STALE) }
}

/// What holds for commands and not for init.
fn restrict(config: &InitConfig) -> Result<()> {
    for rlimit in decode_list(config.rlimits) {
        let (resource, limit) = rlimit?;
        confine::limit_resource(resource, limit)?;
    }
    clone::unblock_signals();
    config.command_filter.map_or(Ok(()), confine::seccomp)
}
