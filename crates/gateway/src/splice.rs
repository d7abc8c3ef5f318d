//! Moving bulk data between sockets without copying it.

use super::broken::Broken;
use rustix::io::retry_on_intr;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use std::io::{PipeReader, PipeWriter};
use std::net::TcpStream;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

const SIZE: usize = 1 << 20;
/// Once a user has 64 MiB of pipes, the kernel gives all of that user's programs tiny ones.
const MAX_PIPES: usize = 16;
/// A piece smaller than this ends a bulk transfer.
const SMALL: usize = 1024;

static PIPES: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Pipe(PipeReader, PipeWriter);

impl Pipe {
    pub(crate) fn take() -> Option<Self> {
        PIPES.try_update(Relaxed, Relaxed, |it| (it < MAX_PIPES).then_some(it + 1)).ok()?;
        let Ok((output, input)) = std::io::pipe() else {
            PIPES.fetch_sub(1, Relaxed);
            return None;
        };
        let pipe = Self(output, input);
        // A pipe that could not be grown is slower than copying.
        fcntl_setpipe_size(&pipe.1, SIZE).ok()?;
        Some(pipe)
    }

    /// Returns when `from` has ended or slowed to a trickle.
    pub(crate) fn move_bulk(
        self,
        from: &TcpStream,
        to: &TcpStream,
        count: &AtomicU64,
    ) -> Result<(), Broken> {
        loop {
            let fill = || splice(from, None, &self.1, None, SIZE, SpliceFlags::MOVE);
            let length = retry_on_intr(fill).map_err(|_| Broken::Reading)?;
            count.fetch_add(length as u64, Relaxed);
            let mut left = length;
            while left > 0 {
                let drain = || splice(&self.0, None, to, None, left, SpliceFlags::MOVE);
                left -= retry_on_intr(drain).map_err(|_| Broken::Writing)?;
            }
            if length < SMALL {
                return Ok(());
            }
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.fetch_sub(1, Relaxed);
    }
}
