//! Moving the bytes of one connection in both directions.

use super::broken::Broken;
use super::threads::Threads;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;
use stockade_jail::sys::lock;

pub(crate) const BUFFER: usize = 32 << 10;

pub(crate) struct Link {
    pub inside: TcpStream,
    /// Its destination, and whether data for that came with the request.
    target: OnceLock<(String, bool)>,
    outside: Mutex<Option<Arc<TcpStream>>>,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    is_done_sending: AtomicBool,
}

impl Link {
    pub(crate) fn new(inside: TcpStream) -> Self {
        Self {
            inside,
            target: OnceLock::new(),
            outside: Mutex::new(None),
            sent: AtomicU64::new(0),
            received: AtomicU64::new(0),
            is_done_sending: AtomicBool::new(false),
        }
    }

    /// Says where the connection is to go, and what has already been read for it.
    pub(crate) fn begin(&self, target: String, held: &[u8]) {
        let _ = self.target.set((target, !held.is_empty()));
    }

    /// Makes `outside` the other end, in place of any earlier one.
    pub(crate) fn connect(&self, outside: TcpStream) -> Arc<TcpStream> {
        lock(&self.outside).insert(Arc::new(outside)).clone()
    }

    fn outside(&self) -> Option<Arc<TcpStream>> {
        lock(&self.outside).clone()
    }

    pub(crate) fn target(&self) -> Option<&str> {
        self.target.get().map(|(target, _)| &**target)
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.outside().is_some()
    }

    /// Relays until both sides are done. `opening` gives the first bytes to send, or refuses; the
    /// other direction does not wait for it, so a server can speak first.
    pub(crate) fn relay(
        self: &Arc<Self>,
        threads: &Threads,
        opening: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<()> {
        let shared = self.outside()?;
        let mut outside = &*shared;
        self.inside.set_nodelay(true).ok()?;
        outside.set_nodelay(true).ok()?;
        let link = self.clone();
        let server = shared.clone();
        let (done, is_done) = mpsc::sync_channel(1);
        threads.run(move || {
            link.pump(&server, &link.inside, &link.received);
            let _ = done.send(());
        })?;
        if let Some(first) = opening()
            && outside.write_all(&first).is_ok()
        {
            self.sent.fetch_add(first.len() as u64, Relaxed);
            self.pump(&self.inside, outside, &self.sent);
        } else {
            self.abort();
        }
        self.stop_sending();
        is_done.recv().ok()
    }

    fn pump(&self, from: &TcpStream, to: &TcpStream, count: &AtomicU64) {
        match copy(from, to, count) {
            Ok(()) => {
                let _ = to.shutdown(Shutdown::Write);
            }
            // `to` takes no more, but what it has already sent is still on its way to `from`.
            Err(Broken::Writing) => {
                let _ = from.shutdown(Shutdown::Read);
            }
            Err(Broken::Reading) => self.abort(),
        }
    }

    pub(crate) fn stop_sending(&self) {
        self.is_done_sending.store(true, Relaxed);
    }

    /// Asked once the command has ended. A destination that is still being dialled is waited for
    /// only if there is something to tell it.
    pub(crate) fn has_undelivered_data(&self) -> bool {
        let is_queued = rustix::io::ioctl_fionread(&self.inside).is_ok_and(|bytes| bytes > 0);
        let may_be_held = self.target.get().is_none_or(|&(_, is_held)| is_held);
        (is_queued || may_be_held || self.is_connected()) && !self.is_done_sending.load(Relaxed)
    }

    /// Changes whenever the destination takes more data.
    pub(crate) fn progress(&self) -> [u64; 2] {
        // One write to a slow server can take minutes, while the kernel's queue shows each step.
        #[cfg(target_os = "linux")]
        let queued = self.outside().and_then(|it| crate::sys::unsent(&it).ok()).unwrap_or(0);
        #[cfg(not(target_os = "linux"))]
        let queued = 0;
        [self.sent.load(Relaxed), queued]
    }

    pub(crate) fn shut_down(&self) {
        for end in [&self.inside].into_iter().chain(self.outside().as_deref()) {
            let _ = end.shutdown(Shutdown::Both);
        }
    }

    /// Resets the connection, so that neither side takes the failure for a clean end.
    pub(crate) fn abort(&self) {
        self.stop_sending();
        for end in [&self.inside].into_iter().chain(self.outside().as_deref()) {
            #[cfg(target_os = "linux")]
            let _ = rustix::net::connect_unspec(end);
            let _ = rustix::net::sockopt::set_socket_linger(end, Some(Duration::ZERO));
            let _ = end.shutdown(Shutdown::Read);
        }
    }
}

fn copy(from: &TcpStream, mut to: &TcpStream, count: &AtomicU64) -> Result<(), Broken> {
    let mut buffer = Vec::with_capacity(BUFFER);
    loop {
        buffer.clear();
        let read = || rustix::io::read(from, rustix::buffer::spare_capacity(&mut buffer));
        let length = rustix::io::retry_on_intr(read).map_err(|_| Broken::Reading)?;
        if length == 0 {
            return Ok(());
        }
        count.fetch_add(length as u64, Relaxed);
        to.write_all(&buffer).map_err(|_| Broken::Writing)?;
        // A full buffer marks a bulk transfer.
        #[cfg(target_os = "linux")]
        if length == BUFFER
            && let Some(pipe) = super::splice::Pipe::take()
        {
            pipe.move_bulk(from, to, count)?;
        }
    }
}

/// Adds to `buffer` what `stream` has next. False at its end, on failure, or past `most` bytes.
pub(crate) fn read_more(mut stream: &TcpStream, buffer: &mut Vec<u8>, most: usize) -> bool {
    let mut chunk = [0; 4096];
    match stream.read(&mut chunk) {
        Ok(length) => {
            buffer.extend(&chunk[..length]);
            length > 0 && buffer.len() <= most
        }
        Err(error) => error.kind() == io::ErrorKind::Interrupted,
    }
}
