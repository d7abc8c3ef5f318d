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
    /// Those bytes, unless the source is a file.
    in_flight: Vec<u8>,
    /// As of the last step, so that `interest` and `due` cannot disagree and leave nothing to wait for.
    is_full: bool,
    /// Another process has read some of those bytes.
    is_contended: bool,
    /// An edge-triggered epoll of `source`, which shows that more has come while it is readable.
    arrivals: Option<OwnedFd>,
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
            in_flight: Vec::new(),
            is_full: false,
            is_contended: false,
            arrivals: None,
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
        } else if self.is_full {
            Some((to.as_fd(), PollFlags::OUT))
        } else {
            self.arrivals.as_ref().map(|epoll| (epoll.as_fd(), PollFlags::IN))
        }
    }

    /// When to see what the command has read. Until that is taken, the source may have no room.
    pub fn due(&self) -> Option<Instant> {
        let pause = (self.last_progress.elapsed() / 4).clamp(SOONEST, LATEST);
        (self.to.is_some() && self.sent > 0 && !self.is_full).then(|| Instant::now() + pause)
    }

    /// Fails if the source cannot be read, and then ends the command's input.
    pub fn step(&mut self) -> io::Result<()> {
        if self.kind != InputKind::File {
            self.forget_arrivals();
        }
        let result = self.take_what_was_read().and_then(|()| self.send_more());
        let has_no_space = |to: &OwnedFd| !is_ready(to, PollFlags::OUT);
        self.is_full = self.kind == InputKind::File || self.to.as_ref().is_some_and(has_no_space);
        match result {
            Ok(()) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            // These only report on an earlier datagram.
            Err(Errno::CONNREFUSED) if self.kind == InputKind::Datagrams => Ok(()),
            Err(errno) => {
                self.end();
                // The command has shut its end down.
                if errno == Errno::PIPE { Ok(()) } else { Err(errno.into()) }
            }
        }
    }

    /// Fails if the command got bytes that another process got too.
    pub fn finish(mut self) -> io::Result<()> {
        let _ = self.take_what_was_read();
        if self.is_contended {
            return Err(io::Error::other(
                "another process read it at the same time; give each reader a pipe of its own",
            ));
        }
        Ok(())
    }

    #[cfg(target_os = "linux")]
    fn forget_arrivals(&mut self) {
        use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
        if self.arrivals.is_none()
            && let Ok(new) = epoll::create(CreateFlags::CLOEXEC)
            && epoll::add(
                &new,
                &self.source,
                EventData::new_u64(0),
                EventFlags::IN | EventFlags::ET,
            )
            .is_ok()
        {
            self.arrivals = Some(new);
        }
        if let Some(arrivals) = &self.arrivals {
            let _ = epoll::wait(
                arrivals,
                &mut [std::mem::MaybeUninit::uninit()],
                Some(&Timespec::default()),
            );
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn forget_arrivals(&mut self) {}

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
            let unsent = &self.buffer[self.sent - skipped..];
            let written = rustix::io::write(to, unsent)?;
            self.sent += written;
            if self.kind != InputKind::File {
                self.in_flight.extend(&unsent[..written]);
            }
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
        let taken = match self.kind {
            InputKind::File => {
                return rustix::fs::seek(&self.source, SeekFrom::Current(read as i64)).map(drop);
            }
            InputKind::Pipe => self.through_staging(read, true),
            InputKind::Stream | InputKind::Datagrams => {
                self.buffer.resize(read, 0);
                let received =
                    rustix::net::recv(&self.source, &mut self.buffer[..], RecvFlags::DONTWAIT);
                received.map(|(length, _)| length)
            }
        };
        let is_same = match taken {
            Ok(length) => self.buffer[..length] == self.in_flight[..read],
            Err(errno) => errno != Errno::AGAIN,
        };
        self.is_contended |= !is_same;
        self.in_flight.drain(..read);
        taken.map(drop)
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

pub(super) fn is_ready(fd: &OwnedFd, flags: PollFlags) -> bool {
    let mut fds = [PollFd::new(fd, flags)];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().intersects(flags)
}
