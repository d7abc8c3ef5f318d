//! Copying a command's output, and cutting it at the limit.

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

const CHUNK: usize = 64 << 10;
/// More than a pipe or terminal holds. In a session, a background process may never stop writing.
const MOST_LEFT_OVER: usize = 2 << 20;

/// How much more all of a command's output streams may carry.
#[derive(Debug, Default)]
pub struct Budget {
    limit: Option<u64>,
    used: AtomicU64,
    /// Streams that have been cut, kept open so that the command is killed and does not see EPIPE.
    cut: Mutex<Vec<OwnedFd>>,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Arc<Self> {
        Arc::new(Self { limit, ..Self::default() })
    }

    pub fn is_passed(&self) -> bool {
        self.limit.is_some_and(|limit| self.used.load(Relaxed) > limit)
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
        let room = self.limit.map_or(u64::MAX, |limit| {
            limit.saturating_sub(self.used.fetch_add(length as u64, Relaxed))
        });
        bytes.truncate(start + room.min(length as u64) as usize);
        if self.is_passed() {
            crate::sync::lock(&self.cut).extend(source.try_clone());
            return None;
        }
        Some(length)
    }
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
        self.source.take_if(|_| length.is_none());
        length.unwrap_or(0)
    }

    pub fn finish(mut self, budget: &Budget) -> Vec<u8> {
        let enough = self.bytes.len() + MOST_LEFT_OVER;
        while self.read_some(budget) > 0 && self.bytes.len() < enough {}
        self.bytes
    }
}

pub enum Sink {
    Descriptor(OwnedFd),
    Writer(Box<dyn Write + Send>),
    /// `adds_returns` if the terminal turns a newline into two characters, as ours already has.
    Terminal {
        fd: OwnedFd,
        adds_returns: bool,
    },
}

impl Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Descriptor(fd) => write_waiting(fd, bytes),
            Self::Writer(writer) => writer.write_all(bytes),
            Self::Terminal { fd, adds_returns } => {
                let is_added = |at: &usize| *adds_returns && bytes[*at..].starts_with(b"\r\n");
                let kept: Vec<u8> =
                    (0..bytes.len()).filter(|at| !is_added(at)).map(|at| bytes[at]).collect();
                // Once the terminal has hung up the output is dropped, or the command would block.
                write_waiting(fd, &kept).or(Ok(()))
            }
        }
    }
}

/// The caller's descriptor may have been made non-blocking by another process that shares it.
fn write_waiting(fd: &OwnedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(fd, bytes)) {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(fd, PollFlags::OUT)], None),
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// A thread that copies one stream, so that a reader who stops cannot stop the supervisor.
pub struct Relay {
    /// Reads as closed once the thread has finished.
    pub done: PipeReader,
    /// Closing this tells the thread to copy what is left and finish.
    pub stop: Option<PipeWriter>,
    thread: std::thread::JoinHandle<io::Result<()>>,
}

impl Relay {
    pub fn start(source: OwnedFd, mut sink: Sink, budget: Arc<Budget>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        let ((done, finished), (stopped, stop)) = (io::pipe()?, io::pipe()?);
        let mut copy = move || {
            let (mut bytes, mut left_over) = (Vec::with_capacity(CHUNK), 0);
            while left_over < MOST_LEFT_OVER {
                let mut fds =
                    [PollFd::new(&source, PollFlags::IN), PollFd::new(&stopped, PollFlags::IN)];
                retry_on_intr(|| poll(&mut fds, None))?;
                let is_stopping = !fds[1].revents().is_empty();
                bytes.clear();
                let length = budget.read(&source, &mut bytes);
                sink.write(&bytes)?;
                match length {
                    Some(0) if is_stopping => break,
                    Some(length) => left_over += if is_stopping { length } else { 0 },
                    None => break,
                }
            }
            if let Sink::Writer(writer) = &mut sink { writer.flush() } else { Ok(()) }
        };
        let thread = std::thread::Builder::new().spawn(move || (copy(), drop(finished)).0)?;
        Ok(Self { done, stop: Some(stop), thread })
    }

    /// Why output was lost, unless it was only that the reader had had enough.
    pub fn failure(self) -> Option<io::Error> {
        self.thread.join().ok()?.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
    }
}
