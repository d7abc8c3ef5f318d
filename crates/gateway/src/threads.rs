//! Threads that are used again: starting and ending two is much of what a short connection costs.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use stockade_jail::sys::lock;

const MAX_IDLE: usize = 32;

type Job = Box<dyn FnOnce() + Send>;
type Idle = Mutex<Vec<SyncSender<Job>>>;

/// The idle ones end when this is dropped.
#[derive(Default)]
pub(crate) struct Threads(Arc<Idle>);

impl Threads {
    /// Starts `job` at once, or drops it if no thread can be had.
    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) -> Option<()> {
        let waiting = lock(&self.0).pop();
        if let Some(thread) = waiting {
            return thread.send(Box::new(job)).ok();
        }
        let idle = Arc::downgrade(&self.0);
        let work = move || {
            job();
            while let Some(job) = next_job(&idle) {
                job();
            }
        };
        std::thread::Builder::new().stack_size(256 << 10).spawn(work).ok().map(drop)
    }
}

fn next_job(idle: &Weak<Idle>) -> Option<Job> {
    let (give, given) = mpsc::sync_channel(1);
    {
        let idle = idle.upgrade()?;
        let mut idle = lock(&idle);
        if idle.len() >= MAX_IDLE {
            return None;
        }
        idle.push(give);
    }
    given.recv().ok()
}
