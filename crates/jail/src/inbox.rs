//! Taking the supervisor's messages, in a process that must not allocate or outlive it.

use crate::channel::{self, Descriptors};
use crate::landlock::Ruleset;
use crate::protocol::{InitConfig, Request};
use crate::sys::clone;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use serde::de::DeserializeOwned;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Waits for a message on `socket`, for as long as `supervisor` lives.
pub fn next_message<T: DeserializeOwned>(
    socket: BorrowedFd,
    supervisor: BorrowedFd,
) -> Result<(T, Descriptors)> {
    let mut fds = [supervisor, socket].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
    if fds[0].revents().is_empty() { channel::receive(socket) } else { Err(Errno::PIPE) }
}

/// The body of an exec request is put at the start of `buffer`.
pub fn next_request(
    control: BorrowedFd,
    supervisor: BorrowedFd,
    buffer: &mut [u8],
) -> Result<(Request, Descriptors)> {
    let (request, fds) = next_message(control, supervisor)?;
    if let Request::Exec(exec) = request {
        channel::receive_body(control, buffer.get_mut(..exec.body_length).ok_or(Errno::TOOBIG)?)?;
    }
    Ok((request, fds))
}

pub struct Received {
    pub config: InitConfig<'static>,
    pub ruleset: Option<Ruleset>,
    pub supervisor_stat: Option<OwnedFd>,
}

pub fn receive_config(control: BorrowedFd, supervisor: BorrowedFd) -> Result<Received> {
    let (length, [ruleset, supervisor_stat, ..]) = next_message(control, supervisor)?;
    let body = clone::pages(length)?;
    channel::receive_body(control, body)?;
    let config: InitConfig = postcard::from_bytes(body).map_err(|_| Errno::PROTO)?;
    let ruleset = match config.landlock {
        Some(handled) => Some(Ruleset { fd: ruleset.ok_or(Errno::PROTO)?, handled }),
        None => None,
    };
    Ok(Received { config, ruleset, supervisor_stat })
}
