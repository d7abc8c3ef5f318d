//! Taking the supervisor's messages, in a process that must not allocate or outlive it.

use super::landlock::Ruleset;
use super::protocol::{Order, Spawn, Walls};
use crate::sys::clone;
use crate::sys::wire::{self, Descriptors};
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
    if fds[0].revents().is_empty() { wire::receive(socket) } else { Err(Errno::PIPE) }
}

/// The body of an order to spawn is put at the start of `room`.
pub fn next_order(
    control: BorrowedFd,
    supervisor: BorrowedFd,
    room: &mut [u8],
) -> Result<(Order, Descriptors)> {
    let (order, fds) = next_message(control, supervisor)?;
    if let Order::Spawn(Spawn { body_length, .. }) = order {
        wire::receive_body(control, room.get_mut(..body_length).ok_or(Errno::TOOBIG)?)?;
    }
    Ok((order, fds))
}

pub struct Received {
    pub walls: Walls<'static>,
    pub ruleset: Option<Ruleset>,
    pub supervisor_stat: Option<OwnedFd>,
}

pub fn receive_walls(control: BorrowedFd, supervisor: BorrowedFd) -> Result<Received> {
    let (length, [ruleset, supervisor_stat, ..]) = next_message(control, supervisor)?;
    let body = clone::pages(length)?;
    wire::receive_body(control, body)?;
    let walls: Walls = postcard::from_bytes(body).map_err(|_| Errno::PROTO)?;
    let ruleset = match walls.landlock {
        Some(handled) => Some(Ruleset { fd: ruleset.ok_or(Errno::PROTO)?, handled }),
        None => None,
    };
    Ok(Received { walls, ruleset, supervisor_stat })
}
