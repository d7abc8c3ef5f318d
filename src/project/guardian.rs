//! A process that sweeps up after runs whose supervisor was killed.
//!
//! The supervisor keeps each run's baseline in a ledger, which is a file with no name. The guardian
//! sleeps until the supervisor has gone, and only then reads it or allocates.

use super::sweep::sweep;
use crate::sys::fork;
use std::fs::File;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;
use stockade_jail::sys::{self, lock};
use stockade_policy::project::{Baseline, Tree};

/// The run is being killed meanwhile, and nothing says when its last process has gone.
const PAUSES: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_millis(10),
    Duration::from_millis(100),
    Duration::from_millis(500),
];
/// A record is its capacity and its length, as eight bytes each, and then a baseline.
const HEADER: u64 = 16;

#[derive(Debug)]
pub struct Guardian {
    pid: i32,
    lifeline: UnixStream,
    ledger: File,
    space: Mutex<Space>,
    reaped: Once,
}

#[derive(Debug, Default)]
struct Space {
    end: u64,
    /// The offset and capacity of each record that is not in use.
    free: Vec<(u64, u64)>,
}

/// A run in the ledger. Dropping this says that it has been swept.
#[derive(Debug)]
pub struct Entry {
    guardian: Arc<Guardian>,
    offset: u64,
    capacity: u64,
}

impl Guardian {
    #[expect(unsafe_code)]
    pub fn start() -> io::Result<Arc<Self>> {
        #[cfg(target_os = "linux")]
        let ledger =
            File::from(rustix::fs::memfd_create(c"ledger", rustix::fs::MemfdFlags::CLOEXEC)?);
        #[cfg(not(target_os = "linux"))]
        let ledger = tempfile::tempfile()?;
        let (lifeline, mut theirs) = UnixStream::pair()?;
        let main = || {
            // Out of reach of a signal to the supervisor's whole group.
            let _ = rustix::process::setsid();
            #[cfg(target_os = "linux")]
            let _ = rustix::thread::set_name(c"stockade-guard");
            // SAFETY: this process only ever exits, and uses no other descriptor again.
            if unsafe { fork::close_all_but(&mut [theirs.as_raw_fd(), ledger.as_raw_fd()]) }.is_ok()
            {
                let _ = theirs.read(&mut [0]);
                sweep_up(&ledger);
            }
        };
        // SAFETY: it takes no lock but malloc's.
        let pid = unsafe { fork::fork(main) }?;
        Ok(Arc::new(Self { pid, lifeline, ledger, space: Mutex::default(), reaped: Once::new() }))
    }

    pub fn enter(self: &Arc<Self>, baseline: &Baseline) -> io::Result<Entry> {
        let bytes = postcard::to_vec(baseline).map_err(io::Error::other)?;
        let length = bytes.len() as u64;
        let mut space = lock(&self.space);
        let (offset, capacity) = match space.free.iter().position(|(_, it)| *it >= length) {
            Some(at) => space.free.swap_remove(at),
            None => {
                let (offset, capacity) = (space.end, length.next_power_of_two());
                self.ledger.write_all_at(&capacity.to_ne_bytes(), offset)?;
                space.end += HEADER + capacity;
                (offset, capacity)
            }
        };
        drop(space);
        let entry = Entry { guardian: self.clone(), offset, capacity };
        // The length comes last, so that half a record is never read.
        self.ledger.write_all_at(&bytes, offset + HEADER)?;
        self.ledger.write_all_at(&length.to_ne_bytes(), offset + 8)?;
        Ok(entry)
    }

    /// Tells it to finish. It does so at once if the ledger is empty.
    pub fn dismiss(&self) {
        let _ = self.lifeline.shutdown(Shutdown::Both);
    }

    pub fn close(&self) {
        self.reaped.call_once(|| {
            self.dismiss();
            let _ = sys::wait(self.pid, 0);
        });
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        self.close();
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _ = self.guardian.ledger.write_all_at(&[0; 8], self.offset + 8);
        lock(&self.guardian.space).free.push((self.offset, self.capacity));
    }
}

fn sweep_up(ledger: &File) {
    let number_at = |offset| {
        let mut bytes = [0; 8];
        ledger.read_exact_at(&mut bytes, offset).map(|()| u64::from_ne_bytes(bytes))
    };
    let mut baselines = Vec::<Baseline>::new();
    let mut offset = 0;
    while let (Ok(capacity), Ok(length)) = (number_at(offset), number_at(offset + 8)) {
        let mut bytes = vec![0; length as usize];
        if length > 0 && ledger.read_exact_at(&mut bytes, offset + HEADER).is_ok() {
            baselines.extend(postcard::from_bytes(&bytes));
        }
        offset += HEADER + capacity;
    }
    for pause in PAUSES.into_iter().filter(|_| !baselines.is_empty()) {
        std::thread::sleep(pause);
        for baseline in &baselines {
            for home in &baseline.homes {
                stockade_git::private::remove_links(home);
            }
            // Another thread may have held the lock on the supervisor's own indexes.
            sweep(|| baseline.hazards(&mut |scope| Tree::new(scope.clone()).survey()));
        }
    }
}
