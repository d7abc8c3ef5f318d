//! Answering calls on several threads. One receives them all, and answers each itself unless another
//! is already waiting: a hand-over costs more than most calls do.

use crate::sys::Call;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::Scope;

const MOST_WORKERS: usize = 16;

pub(super) struct Workers<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    /// A send succeeds only while that worker is idle.
    queues: Vec<SyncSender<Call>>,
    /// Found out when one is first wanted.
    most: Option<usize>,
}

impl<'scope, 'env> Workers<'scope, 'env> {
    pub(super) fn new(scope: &'scope Scope<'scope, 'env>) -> Self {
        Self { scope, queues: Vec::new(), most: None }
    }

    /// Returns whether a worker has taken `call`. If all are busy, one more may be made of `work`.
    pub(super) fn offer<W>(&mut self, call: Call, work: impl FnOnce() -> W) -> bool
    where
        W: FnOnce(Receiver<Call>) + Send + 'scope,
    {
        if self.queues.iter().any(|queue| queue.try_send(call).is_ok()) {
            return true;
        }
        let others = || std::thread::available_parallelism().map_or(0, |cores| cores.get() - 1);
        if self.queues.len() < *self.most.get_or_insert_with(|| others().min(MOST_WORKERS)) {
            let ((queue, calls), work) = (sync_channel(0), work());
            match std::thread::Builder::new().spawn_scoped(self.scope, move || work(calls)) {
                Ok(_) => self.queues.push(queue),
                Err(_) => self.most = Some(self.queues.len()),
            }
        }
        false
    }
}
