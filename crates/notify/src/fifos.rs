//! Opening a FIFO for the command. That waits for the other end, so it is done on a thread which
//! gives up when the caller has gone.

use super::caller::Caller;
use super::{Notifier, in_background};
use crate::sys::Response;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::pipe::{SpliceFlags, tee};
use std::os::fd::OwnedFd;
use std::time::Duration;
use stockade_jail::sys::{errno, path_of};

const INTERVAL: Duration = Duration::from_millis(2);

/// Opens the file that `found` names, without waiting. It is then as if opened with `flags`.
pub(super) fn reopen(found: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    let wanted = flags - (OFlags::NOFOLLOW | OFlags::CREATE | OFlags::EXCL);
    let at_once = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let fd = fs::open(path_of(found), wanted | at_once, Mode::empty())?;
    fs::fcntl_setfl(&fd, wanted).map(|()| fd)
}

impl Notifier {
    /// Gives nothing if the response will be sent later.
    pub(super) fn open_fifo(
        &self,
        caller: &Caller,
        found: OwnedFd,
        flags: OFlags,
    ) -> Result<Option<Response>> {
        let close_on_exec = flags.contains(OFlags::CLOEXEC);
        if flags.intersects(OFlags::NONBLOCK | OFlags::RDWR) {
            return Ok(Some(Response::Descriptor { fd: reopen(&found, flags)?, close_on_exec }));
        }
        let (call, listener) = (caller.call, self.listener.clone());
        let wait = move || {
            let is_waiting = || {
                std::thread::sleep(INTERVAL);
                listener.confirm(&call).is_ok()
            };
            let opened = if flags.contains(OFlags::WRONLY) {
                await_reader(&found, flags, is_waiting)
            } else {
                await_writer(&found, flags, is_waiting)
            };
            let response = opened.map(|fd| Response::Descriptor { fd, close_on_exec });
            listener.respond(&call, response.unwrap_or_else(|errno| Response::Return(Err(errno))));
        };
        in_background(&self.listener, wait).map(|()| None)
    }
}

fn await_reader(found: &OwnedFd, flags: OFlags, is_waiting: impl Fn() -> bool) -> Result<OwnedFd> {
    loop {
        match reopen(found, flags) {
            Err(Errno::NXIO) if is_waiting() => {}
            opened => return opened,
        }
    }
}

fn await_writer(found: &OwnedFd, flags: OFlags, is_waiting: impl Fn() -> bool) -> Result<OwnedFd> {
    let fifo = reopen(found, flags)?;
    let (_reader, sink) = std::io::pipe().map_err(errno)?;
    loop {
        // This takes nothing out, and gives 0 only while there is no writer. One may have come and gone.
        let has_writer = tee(&fifo, &sink, 1, SpliceFlags::NONBLOCK) != Ok(0);
        if has_writer
            || poll(&mut [PollFd::new(&fifo, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        {
            return Ok(fifo);
        }
        if !is_waiting() {
            return Err(Errno::INTR);
        }
    }
}
