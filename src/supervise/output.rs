//! Copying a command's output, and cutting it at the limit.

use super::escapes::{EscapeFilter, Modes};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::termios::{self, OutputModes};
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use stockade_jail::sys::lock;
use stockade_policy::Policy;
use stockade_policy::profile::Guarantee;

const CHUNK: usize = 64 << 10;
/// More than a pipe or terminal holds. In a session, a background process may never stop writing.
const MOST_LEFT_OVER: usize = 2 << 20;

/// How much more all of a command's output streams may carry.
#[derive(Debug, Default)]
pub struct Budget {
    limit: Option<u64>,
    used: AtomicU64,
    /// Streams that have been cut. They stay open, so that the command can end in good order.
    cut: Mutex<Vec<OwnedFd>>,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Arc<Self> {
        Arc::new(Self { limit, ..Self::default() })
    }

    pub fn is_exceeded(&self) -> bool {
        self.limit.is_some_and(|limit| self.used.load(Relaxed) > limit)
    }

    /// The streams that have been cut since this was last asked.
    pub fn take_cut(&self) -> Vec<OwnedFd> {
        std::mem::take(&mut lock(&self.cut))
    }

    /// Appends to `bytes` what `source` has now and the budget allows. Returns how much there was,
    /// or nothing if there will be no more.
    fn read(&self, source: &OwnedFd, bytes: &mut Vec<u8>) -> Option<usize> {
        let start = bytes.len();
        bytes.reserve(if start == 0 { 4096 } else { CHUNK });
        let length = match rustix::io::read(source, rustix::buffer::spare_capacity(bytes)) {
            Ok(length @ 1..) => length,
            Err(Errno::AGAIN | Errno::INTR) => return Some(0),
            _ => return None,
        };
        let allowed = self.limit.map_or(u64::MAX, |limit| {
            limit.saturating_sub(self.used.fetch_add(length as u64, Relaxed))
        });
        bytes.truncate(start + allowed.min(length as u64) as usize);
        if self.is_exceeded() {
            lock(&self.cut).extend(source.try_clone());
            return None;
        }
        Some(length)
    }
}

/// Throws away what a stream that was cut has now. Returns whether it may have more.
pub fn discard(source: &OwnedFd) -> bool {
    Budget::default().read(source, &mut Vec::with_capacity(CHUNK)).is_some()
}

/// Output that is kept in memory. Keeping it cannot block, so it needs no thread.
pub struct Capture {
    pub source: Option<OwnedFd>,
    pub bytes: Vec<u8>,
}

impl Capture {
    pub fn new(source: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        Ok(Self { source: Some(source), bytes: Vec::new() })
    }

    pub fn read_some(&mut self, budget: &Budget) -> usize {
        let length = self.source.as_ref().and_then(|source| budget.read(source, &mut self.bytes));
        if length.is_none() {
            self.source = None;
        }
        length.unwrap_or(0)
    }

    /// Takes what has been written so far, and closes the stream.
    pub fn drain(&mut self, budget: &Budget) {
        let enough = self.bytes.len() + MOST_LEFT_OVER;
        while self.read_some(budget) > 0 && self.bytes.len() < enough {}
        self.source = None;
    }
}

pub enum Sink {
    Descriptor(OwnedFd),
    /// Others may write to it too, so what the command wrote in one piece must stay in one.
    Pipe(OwnedFd),
    /// A socket that is the command's input too, whose peer is told when the output ends.
    Peer(OwnedFd),
    Writer(Box<dyn Write + Send>),
    Terminal {
        fd: OwnedFd,
        /// It comes from a private terminal, which has put a return before each newline.
        has_returns: bool,
        escapes: Option<EscapeFilter>,
    },
}

impl Sink {
    pub fn terminal(fd: OwnedFd, has_returns: bool, policy: &Policy, modes: Arc<Modes>) -> Self {
        let escapes = (!policy.waives(Guarantee::Processes)).then(|| EscapeFilter::noting(modes));
        Self::Terminal { fd, has_returns, escapes }
    }

    /// The descriptor that shows when its reader has gone. The command's next write must then fail.
    pub fn hang_up(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Descriptor(fd) | Self::Pipe(fd) => Some(fd.as_fd()),
            _ => None,
        }
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Descriptor(fd) | Self::Peer(fd) => write_waiting(fd, bytes)?,
            Self::Pipe(fd) => {
                let piece = whole_lines(bytes);
                return write_waiting(fd, piece).map(|()| piece.len());
            }
            Self::Writer(writer) => writer.write_all(bytes)?,
            Self::Terminal { fd, has_returns, escapes } => {
                let mut kept = escapes.as_mut().map_or(bytes.to_vec(), |it| it.filter(bytes));
                if *has_returns && adds_returns(fd) {
                    let is_added = |at: &usize| kept[*at..].starts_with(b"\r\n");
                    kept = (0..kept.len()).filter(|at| !is_added(at)).map(|at| kept[at]).collect();
                }
                // Once the terminal has hung up the output is dropped, or the command would block.
                let _ = write_waiting(fd, &kept);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if let Self::Writer(writer) = self { writer.flush() } else { Ok(()) }
    }
}

fn adds_returns(terminal: &OwnedFd) -> bool {
    let both = OutputModes::OPOST | OutputModes::ONLCR;
    termios::tcgetattr(terminal).is_ok_and(|modes| modes.output_modes.contains(both))
}

/// As much of the start of `bytes` as a pipe takes atomically, cut at the end of a line if need be.
fn whole_lines(bytes: &[u8]) -> &[u8] {
    if bytes.len() <= libc::PIPE_BUF {
        return bytes;
    }
    let most = &bytes[..libc::PIPE_BUF];
    memchr::memrchr(b'\n', most).map_or(most, |end| &most[..=end])
}

/// Moves what `source` has now to `sink`, as [`Budget::read`] counts it. The kernel moves whole
/// buffers, and never splits a write of up to `PIPE_BUF` bytes between two.
#[cfg(target_os = "linux")]
fn splice(source: &OwnedFd, sink: &OwnedFd) -> io::Result<Option<usize>> {
    use rustix::pipe::{SpliceFlags, splice};
    loop {
        match splice(source, None, sink, None, MOST_LEFT_OVER, SpliceFlags::NONBLOCK) {
            Ok(length) => return Ok((length > 0).then_some(length)),
            Err(Errno::AGAIN | Errno::INTR) if rustix::io::ioctl_fionread(source)? == 0 => {
                return Ok(Some(0));
            }
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll(&mut [PollFd::new(sink, PollFlags::OUT)], None);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// The caller's descriptor may have been made non-blocking by another process that shares it.
fn write_waiting(fd: &OwnedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(fd, bytes)) {
            Err(Errno::AGAIN) => {
                let _ = poll(&mut [PollFd::new(fd, PollFlags::OUT)], None);
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// One stream of output, and where it goes.
pub struct Route {
    pub source: OwnedFd,
    pub sink: Sink,
    /// In a session, the command's background processes go on writing to it after the command ends.
    pub outlives_command: bool,
}

impl Route {
    pub fn new(source: impl Into<OwnedFd>, sink: Sink) -> Self {
        Self { source: source.into(), sink, outlives_command: false }
    }

    /// Copies until the stream ends, or until `stop` is closed and what was written by then is through.
    fn copy(&mut self, budget: &Budget, stop: Option<&PipeReader>) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(CHUNK);
        let mut left_over = 0;
        while left_over < MOST_LEFT_OVER {
            let source = self.source.as_fd();
            let mut fds = [
                PollFd::from_borrowed_fd(source, PollFlags::IN),
                PollFd::from_borrowed_fd(stop.map_or(source, AsFd::as_fd), PollFlags::IN),
                PollFd::from_borrowed_fd(self.sink.hang_up().unwrap_or(source), PollFlags::empty()),
            ];
            retry_on_intr(|| poll(&mut fds, None))?;
            let [_, is_stopping, has_hung_up] = fds.map(|fd| !fd.revents().is_empty());
            if has_hung_up && self.sink.hang_up().is_some() {
                break;
            }
            let is_stopping = is_stopping && stop.is_some();
            let length = match &self.sink {
                #[cfg(target_os = "linux")]
                Sink::Pipe(pipe) if budget.limit.is_none() => splice(&self.source, pipe)?,
                _ => {
                    bytes.clear();
                    let length = budget.read(&self.source, &mut bytes);
                    self.sink.write_all(&bytes)?;
                    length
                }
            };
            match (length, &self.sink) {
                (Some(0), _) if is_stopping => break,
                (Some(length), _) if is_stopping => left_over += length,
                (Some(_), _) => {}
                (None, Sink::Peer(socket)) if !is_stopping => {
                    let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
                    break;
                }
                (None, _) => break,
            }
        }
        self.sink.flush()
    }
}

/// A thread that copies one stream, so that a reader who stops cannot stop the supervisor.
pub struct Relay {
    /// Reads as closed once the thread has finished.
    pub done: PipeReader,
    /// Closing this tells the thread to copy what is left and finish.
    pub stop: Option<PipeWriter>,
    outcome: mpsc::Receiver<io::Result<()>>,
}

impl Relay {
    pub fn start(mut route: Route, budget: Arc<Budget>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&route.source, true)?;
        let (done, finished) = io::pipe()?;
        let (stopped, stop) = io::pipe()?;
        let (report, outcome) = mpsc::sync_channel(1);
        std::thread::Builder::new().spawn(move || {
            let result = route.copy(&budget, Some(&stopped));
            if matches!(route.sink, Sink::Peer(_)) && result.is_err() {
                // The input relay has a copy of it, so closing it would not fail the command's writes.
                let _ = rustix::net::shutdown(&route.source, rustix::net::Shutdown::Read);
            }
            let route = Some(route).filter(|it| it.outlives_command && result.is_ok());
            let _ = report.send(result);
            drop(finished);
            if let Some(mut route) = route {
                let _ = route.copy(&budget, None);
            }
        })?;
        Ok(Self { done, stop: Some(stop), outcome })
    }

    /// Why output was lost, unless it was only that the reader had had enough.
    pub fn failure(self) -> Option<io::Error> {
        let error = self.outcome.recv().ok()?.err()?;
        (error.kind() != io::ErrorKind::BrokenPipe).then_some(error)
    }
}
