//! The inspector's start, and the loop that takes the supervisor's orders.

use crate::Error;
use crate::authority::Authority;
use crate::leaks::Leaks;
use crate::log::Log;
use crate::protocol::{self, Event, Order};
use crate::values::Values;
use crate::{confine, connection, masked, verifier};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::ClientConfig;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use stockade_jail::channel::Descriptors;
use stockade_jail::sys::lock;
use stockade_policy::{Policy, Verdict};
use tokio::io::Interest;
use tokio::sync::{Semaphore, oneshot, watch};

/// Together with the sizes of the buffers, these bound the inspector's memory.
const MAX_CONNECTIONS: usize = 512;
const MAX_REQUESTS: usize = 512;
const MAX_PUSHES: usize = 8;

#[expect(
    deprecated,
    reason = "it has no post-quantum exchange, but aws-lc takes 60 ms to seed itself"
)]
pub static CRYPTO: LazyLock<Arc<rustls::crypto::CryptoProvider>> =
    LazyLock::new(|| rustls::crypto::ring::default_provider().into());

/// What all connections share.
pub struct Inspector {
    pub policy: Arc<Policy>,
    control: UnixStream,
    pub authority: Authority,
    pub values: Values,
    /// For servers. It is set before the first connection.
    pub tls: OnceLock<ClientConfig>,
    masked: Mutex<Vec<masked::Value>>,
    leaks: OnceLock<Arc<Leaks>>,
    pub log: Log,
    pub connections: Arc<Semaphore>,
    pub requests: Arc<Semaphore>,
    pub pushes: Semaphore,
    /// Who waits for a second connection, by the id of the first.
    pub awaited: Mutex<HashMap<u64, oneshot::Sender<Option<OwnedFd>>>>,
    pub has_finished: watch::Sender<bool>,
}

/// Serves one run until `control` is closed. It confines the calling process, which must have one thread.
pub fn main(policy: Arc<Policy>, control: UnixStream) {
    let start = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        confine::confine()?;
        Ok::<_, Error>((runtime, Authority::new(&policy)?))
    };
    let (runtime, authority) = match start() {
        Ok(started) => started,
        Err(error) => {
            let _ = protocol::send(&control, &Event::Started(Err(error.to_string())), &[]);
            return;
        }
    };
    let inspector = Arc::new(Inspector {
        values: Values::new(&policy),
        policy,
        control,
        authority,
        tls: OnceLock::new(),
        masked: Mutex::default(),
        leaks: OnceLock::new(),
        log: Log::default(),
        connections: Semaphore::new(MAX_CONNECTIONS).into(),
        requests: Semaphore::new(MAX_REQUESTS).into(),
        pushes: Semaphore::new(MAX_PUSHES),
        awaited: Mutex::default(),
        has_finished: watch::Sender::new(false),
    });
    inspector.tell(Event::Started(Ok(inspector.authority.certificate.clone())));
    let _ = runtime.block_on(inspector.take_orders());
    // The process is about to exit.
    std::mem::forget(runtime);
}

impl Inspector {
    async fn take_orders(self: &Arc<Self>) -> Result<(), Error> {
        // The socket blocks, but the supervisor sends each message whole.
        let control = crate::sys::watch(&self.control, Interest::READABLE)?;
        loop {
            control.readable().await?.clear_ready();
            while poll(&mut [PollFd::new(&control, PollFlags::IN)], Some(&Timespec::default()))? > 0
            {
                let (order, fds) = protocol::receive(&self.control)?;
                self.obey(order, fds)?;
            }
        }
    }

    fn obey(
        self: &Arc<Self>,
        order: Order,
        [first_fd, second_fd, ..]: Descriptors,
    ) -> Result<(), Error> {
        match order {
            Order::Value { secret } => {
                if let Some(loaded) = self.values.load(secret, first_fd.map(File::from)) {
                    self.tell(Event::Loaded { secret, problem: loaded.err() });
                }
            }
            Order::Roots(roots) => drop(self.tls.set(verifier::client_config(roots)?)),
            Order::Masked { name, shown } => {
                let file = first_fd.ok_or("no descriptor")?.into();
                masked::add_values(&mut lock(&self.masked), &name, file, &shown);
            }
            Order::Connection { id, host, port, first } => {
                let (inside, outside) = first_fd.zip(second_fd).ok_or("no descriptors")?;
                let handed =
                    connection::Handed { id, host: host.parse()?, port, first, inside, outside };
                tokio::spawn(connection::serve(self.clone(), handed));
            }
            Order::Another { id } => {
                drop(lock(&self.awaited).remove(&id).map(|it| it.send(first_fd)))
            }
            Order::Report => self.tell(Event::Requests(self.log.take())),
            Order::Finish => drop(self.has_finished.send_replace(true)),
        }
        Ok(())
    }

    pub fn leaks(&self) -> &Arc<Leaks> {
        let masked = || std::mem::take(&mut *lock(&self.masked));
        self.leaks.get_or_init(|| Leaks::new(masked(), &self.policy.env).into())
    }

    pub fn tell(&self, event: Event) {
        // If the supervisor has gone, the next read says so.
        let _ = protocol::send(&self.control, &event, &[]);
    }

    pub fn deny(&self, verdict: &Verdict, is_over_limit: bool) {
        let hints = verdict.suggestions.iter();
        self.tell(Event::Denied {
            target: crate::log::shortened(&verdict.target),
            rule: verdict.rule.clone(),
            hints: hints
                .map(|it| (it.flag, crate::log::shortened(&it.value.to_string_lossy())))
                .collect(),
            is_over_limit,
        });
    }
}
