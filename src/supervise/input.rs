//! Giving a command its input without ever blocking the supervisor.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, Shutdown};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

/// How far ahead of the command its input is looked at. It holds the largest datagram.
const WINDOW: usize = 256 << 10;
/// The kernel does not say when a pipe has been emptied, so that is checked this often.
const SOONEST: Duration = Duration::from_micros(20);
const LATEST: Duration = Duration::from_millis(20);

/// Bytes that are waiting for room in a descriptor that does not block.
pub struct Feed {
    pub to: OwnedFd,
    pub pending: io::Cursor<Vec<u8>>,
}

impl Feed {
    pub fn new(to: OwnedFd, bytes: Vec<u8>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&to, true)?;
        Ok(Self { to, pending: io::Cursor::new(bytes) })
    }

    pub fn is_empty(&self) -> bool {
        self.pending.position() as usize >= self.pending.get_ref().len()
    }

    pub fn write_some(&mut self) {
        let rest = &self.pending.get_ref()[self.pending.position() as usize..];
        let written = match rustix::io::write(&self.to, rest) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            // Nobody is reading any more.
            result => result.unwrap_or(rest.len()),
        };
        self.pending.set_position(self.pending.position() + written as u64);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputKind {
    File,
    Pipe,
    Stream,
    Datagrams,
}

/// Copies the caller's input to the command, and takes from the caller only as much as the command
/// has read. So the rest is still there for whoever reads next, as in a `while read` loop.
pub struct InputRelay {
    source: OwnedFd,
    kind: InputKind,
    /// Absent once the input has ended.
    to: Option<OwnedFd>,
    /// A copy of the command's end, which shows what it has yet to read.
    unread: OwnedFd,
    /// How many of the bytes at the head of `source` the command has been sent.
    sent: usize,
    last_progress: Instant,
    buffer: Vec<u8>,
    /// A pipe can be looked into only by copying it to another.
    staging: Option<(io::PipeReader, io::PipeWriter)>,
}

impl InputRelay {
    /// `to` and `unread` are the two ends of the command's pipe or socket pair.
    pub fn new(source: OwnedFd, kind: InputKind, to: OwnedFd, unread: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&to, true)?;
        let is_readable = !rustix::fs::fcntl_getfl(&source)?.contains(OFlags::WRONLY);
        Ok(Self {
            source,
            kind,
            to: is_readable.then_some(to),
            unread,
            sent: 0,
            last_progress: Instant::now(),
            buffer: Vec::new(),
            staging: None,
        })
    }

    /// What to wait for before the next [`Self::step`].
    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let to = self.to.as_ref()?;
        if self.sent == 0 {
            Some((self.source.as_fd(), PollFlags::IN))
        } else if self.kind == InputKind::File || !is_ready(to, PollFlags::OUT) {
            Some((to.as_fd(), PollFlags::OUT))
        } else {
            None
        }
    }

    /// When the next step is due, if there is nothing to wait for. The source stays readable
    /// until the command has read what it was sent, so more data does not show in it.
    pub fn due(&self) -> Option<Instant> {
        let pause = (self.last_progress.elapsed() / 4).clamp(SOONEST, LATEST);
        (self.to.is_some() && self.interest().is_none()).then(|| Instant::now() + pause)
    }

    /// Fails if the source cannot be read, and then ends the command's input.
    pub fn step(&mut self) -> Result<()> {
        match self.take_what_was_read().and_then(|()| self.send_more()) {
            Ok(()) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            // These only report on an earlier datagram.
            Err(Errno::CONNREFUSED) if self.kind == InputKind::Datagrams => Ok(()),
            Err(errno) => {
                self.end();
                // The command has shut its end down.
                if errno == Errno::PIPE { Ok(()) } else { Err(errno) }
            }
        }
    }

    fn send_more(&mut self) -> Result<()> {
        if self.to.is_none() || self.kind == InputKind::Datagrams && self.sent > 0 {
            return Ok(());
        }
        // Asked first, so that nothing can arrive after the look that follows.
        let has_hung_up = self.kind != InputKind::File && is_ready(&self.source, HANG_UP);
        let seen = self.peek()?;
        if seen > self.sent
            && let Some(to) = &self.to
        {
            let skipped = if self.kind == InputKind::File { self.sent } else { 0 };
            self.sent += rustix::io::write(to, &self.buffer[self.sent - skipped..])?;
            self.last_progress = Instant::now();
        } else if self.kind == InputKind::File {
            self.end();
        } else if self.kind == InputKind::Datagrams && !has_hung_up {
            // An empty one, which would read as the end.
            self.receive(RecvFlags::empty())?;
        }
        if has_hung_up && self.sent >= seen && !self.has_more_than(seen) {
            self.end();
        }
        Ok(())
    }

    fn has_more_than(&self, seen: usize) -> bool {
        rustix::io::ioctl_fionread(&self.source).is_ok_and(|waiting| waiting > seen as u64)
    }

    /// Fills the buffer from the head of the source, or for a file from the first byte not yet
    /// sent. Returns how far past the head that reaches.
    fn peek(&mut self) -> Result<usize> {
        self.buffer.clear();
        self.buffer.reserve_exact(WINDOW);
        match self.kind {
            InputKind::File => {
                let offset = rustix::fs::tell(&self.source)? + self.sent as u64;
                let buffer = rustix::buffer::spare_capacity(&mut self.buffer);
                Ok(self.sent + rustix::io::pread(&self.source, buffer, offset)?)
            }
            InputKind::Pipe => self.through_staging(WINDOW, false),
            InputKind::Stream | InputKind::Datagrams => self.receive(RecvFlags::PEEK),
        }
    }

    fn take_what_was_read(&mut self) -> Result<()> {
        if self.sent == 0 {
            return Ok(());
        }
        let read = self.sent.saturating_sub(rustix::io::ioctl_fionread(&self.unread)? as usize);
        if read == 0 {
            return Ok(());
        }
        self.sent -= read;
        self.last_progress = Instant::now();
        match self.kind {
            InputKind::File => rustix::fs::seek(&self.source, SeekFrom::Current(read as i64))?,
            InputKind::Pipe => self.through_staging(read, true)? as u64,
            InputKind::Stream | InputKind::Datagrams => {
                self.buffer.resize(read, 0);
                rustix::net::recv(&self.source, &mut self.buffer[..], RecvFlags::DONTWAIT)?.0 as u64
            }
        };
        Ok(())
    }

    fn receive(&mut self, flags: RecvFlags) -> Result<usize> {
        let buffer = rustix::buffer::spare_capacity(&mut self.buffer);
        Ok(rustix::net::recv(&self.source, buffer, flags | RecvFlags::DONTWAIT)?.0)
    }

    /// Reads up to `length` bytes of the source pipe into the buffer, and leaves them in the pipe
    /// too unless it `consumes` them. Unlike read(2), this need not wait on a blocking descriptor.
    #[cfg(target_os = "linux")]
    fn through_staging(&mut self, length: usize, consumes: bool) -> Result<usize> {
        use rustix::pipe::{SpliceFlags, splice, tee};
        let (reader, writer) = match &mut self.staging {
            Some(pipe) => pipe,
            absent => absent.insert(io::pipe().map_err(|_| Errno::MFILE)?),
        };
        let staged = if consumes {
            splice(&self.source, None, writer, None, length, SpliceFlags::NONBLOCK)?
        } else {
            tee(&self.source, writer, length, SpliceFlags::NONBLOCK)?
        };
        self.buffer.clear();
        if staged > 0 {
            rustix::io::read(reader, rustix::buffer::spare_capacity(&mut self.buffer))?;
        }
        Ok(staged)
    }

    #[cfg(not(target_os = "linux"))]
    fn through_staging(&mut self, _: usize, _: bool) -> Result<usize> {
        Err(Errno::NOSYS)
    }

    fn end(&mut self) {
        if let Some(to) = self.to.take() {
            // A socket's other direction has a copy of it, so closing it is not enough.
            let _ = rustix::net::shutdown(to, Shutdown::Write);
        }
    }
}

impl Drop for InputRelay {
    fn drop(&mut self) {
        let _ = self.take_what_was_read();
    }
}

#[cfg(target_os = "linux")]
const HANG_UP: PollFlags = PollFlags::HUP.union(PollFlags::RDHUP);
#[cfg(not(target_os = "linux"))]
const HANG_UP: PollFlags = PollFlags::HUP;

fn is_ready(fd: &OwnedFd, flags: PollFlags) -> bool {
    let mut fds = [PollFd::new(fd, flags)];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().intersects(flags)
}
