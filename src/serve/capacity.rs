//! How much the server takes on. A run that found no descriptor free would fail half-way, so a
//! request is admitted only if all that it may need is there.

use super::messages::{BUSY, Failure};
use rustix::process::{Resource, getrlimit};
use std::sync::{Arc, Mutex};
use stockade_jail::sys::lock;

const MAX_REQUESTS: u64 = 256;
/// The most descriptors that one run holds, with its output streamed, and that a session holds.
const PER_REQUEST: u64 = 24;
const PER_SANDBOX: u64 = 12;
/// For the server itself and its clients.
const RESERVED: u64 = 32;

#[derive(Default)]
struct InUse {
    requests: u64,
    descriptors: u64,
}

pub struct Capacity {
    descriptors: u64,
    in_use: Arc<Mutex<InUse>>,
}

/// A share of the capacity, which is given back when this is dropped.
pub struct Slot {
    share: InUse,
    in_use: Arc<Mutex<InUse>>,
}

impl Capacity {
    /// For a server that keeps `warm` sandboxes waiting.
    pub fn new(warm: u64) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let free = limit.saturating_sub(RESERVED + warm * PER_SANDBOX);
        Self { descriptors: free.max(PER_REQUEST + PER_SANDBOX), in_use: Arc::default() }
    }

    pub fn take_request(&self) -> Result<Slot, Failure> {
        self.take(InUse { requests: 1, descriptors: PER_REQUEST })
    }

    pub fn take_session(&self) -> Result<Slot, Failure> {
        self.take(InUse { requests: 0, descriptors: PER_SANDBOX })
    }

    fn take(&self, share: InUse) -> Result<Slot, Failure> {
        let mut in_use = lock(&self.in_use);
        let cause = if in_use.requests + share.requests > MAX_REQUESTS {
            format!("{MAX_REQUESTS} requests are running")
        } else if in_use.descriptors + share.descriptors > self.descriptors {
            "the server's limit on open files (ulimit -n) allows no more at once".into()
        } else {
            in_use.requests += share.requests;
            in_use.descriptors += share.descriptors;
            return Ok(Slot { share, in_use: self.in_use.clone() });
        };
        Err(Failure::new(BUSY, format!("{cause}; try again when one has ended")))
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.in_use).requests == 0
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut in_use = lock(&self.in_use);
        in_use.requests -= self.share.requests;
        in_use.descriptors -= self.share.descriptors;
    }
}
