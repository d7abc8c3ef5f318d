//! The supervisor's side of a run's inspector: starting it, giving it what it cannot open, and
//! passing on what it reports.

mod sources;
mod trust;

pub use trust::variables;

use crate::sys::fork;
use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;
use stockade_gateway::{Inspect, Inspected};
use stockade_inspector::protocol::{self, Event, Order, State};
use stockade_jail::sys::lock;
use stockade_policy::error::{Context, ErrorKind, Result};
use stockade_policy::journal::Journal;
use stockade_policy::plan::Setup;
use stockade_policy::secrets::Source;
use stockade_policy::{Denial, HttpRequest, Operation, Policy, Verdict};

const CANNOT_START: &str = "cannot start the inspector";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it ends the process.
pub struct Inspector {
    policy: Arc<Policy>,
    pid: i32,
    socket: UnixStream,
    /// Held while an order is sent.
    sending: Mutex<()>,
    /// Read before the run begins, so that no file that it makes can be among them.
    roots: trust::Roots,
    prepared: Once,
    next_id: AtomicU64,
    /// Who waits for what. It is absent once the process has gone.
    waiting: Mutex<Option<Waiting>>,
    was_capped: AtomicBool,
}

#[derive(Default)]
struct Waiting {
    connections: HashMap<u64, Sender<Event>>,
    reports: Vec<Sender<Vec<HttpRequest>>>,
}

#[expect(unsafe_code)]
fn spawn(policy: &Arc<Policy>) -> io::Result<(i32, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    let main = || {
        // Out of reach of a signal to the supervisor's whole group.
        let _ = rustix::process::setsid();
        let _ = rustix::thread::set_name(c"stockade-inspect");
        crate::sys::raise_descriptor_limit();
        // SAFETY: this process only ever exits, and uses no other descriptor again.
        if unsafe { fork::blank_all_but(theirs.as_raw_fd()) }.is_ok() {
            stockade_inspector::main(policy.clone(), theirs);
        }
    };
    // From a new thread, since the caller's may be inside a tokio runtime of its own.
    let pid = std::thread::scope(|scope| {
        // SAFETY: besides malloc's, it takes only locks that it has made itself.
        let forking =
            std::thread::Builder::new().spawn_scoped(scope, || unsafe { fork::fork(main) })?;
        io::Result::Ok(forking.join().map_err(|_| io::ErrorKind::Other)??)
    })?;
    Ok((pid, ours))
}

impl Inspector {
    /// Starts one if `policy` needs it, and adds to `setup` what makes the run trust it.
    pub fn start(policy: &Arc<Policy>, setup: &mut Setup) -> Result<Option<Self>> {
        if !policy.inspects(setup.can_approve) {
            return Ok(None);
        }
        let values = sources::open_all(policy)?;
        let (pid, socket) = spawn(policy).or_refuse(ErrorKind::Setup, CANNOT_START)?;
        let inspector = Self {
            policy: policy.clone(),
            pid,
            socket,
            sending: Mutex::default(),
            roots: trust::Roots::of(policy),
            prepared: Once::new(),
            next_id: AtomicU64::new(0),
            waiting: Some(Waiting::default()).into(),
            was_capped: false.into(),
        };
        let certificate = inspector.await_start().or_refuse(ErrorKind::Setup, CANNOT_START)?;
        for (secret, file) in values {
            let problem = inspector.load(secret, file).or_refuse(ErrorKind::Setup, CANNOT_START)?;
            if let Some(problem) = problem {
                return Err(ErrorKind::Policy.because(sources::describe(policy, secret, &problem)));
            }
        }
        inspector.roots.furnish(&certificate, policy, setup);
        Ok(Some(inspector))
    }

    fn await_start(&self) -> io::Result<Vec<u8>> {
        self.socket.set_read_timeout(Some(TIMEOUT))?;
        match protocol::receive(&self.socket)?.0 {
            Event::Started(started) => started.map_err(io::Error::other),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn load(&self, secret: usize, file: OwnedFd) -> io::Result<Option<String>> {
        self.order(&Order::Value { secret }, &[file.as_fd()])?;
        match protocol::receive(&self.socket)?.0 {
            Event::Loaded { problem, .. } => Ok(problem),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn order(&self, order: &Order, fds: &[BorrowedFd]) -> io::Result<()> {
        let _turn = lock(&self.sending);
        protocol::send(&self.socket, order, fds)
    }

    /// Has what it reports go to `journal`.
    pub fn attach(self, journal: Arc<Journal>) -> io::Result<Arc<dyn Inspect>> {
        self.socket.set_read_timeout(None)?;
        let socket = self.socket.try_clone()?;
        let inspector = Arc::new(self);
        let weak = Arc::downgrade(&inspector);
        std::thread::Builder::new().spawn(move || listen(&weak, &socket, &journal))?;
        Ok(inspector)
    }

    fn take_event(self: &Arc<Self>, event: Event, journal: &Arc<Journal>) {
        match event {
            Event::Denied { target, rule, hints, is_over_limit } => {
                self.was_capped.fetch_or(is_over_limit, Relaxed);
                let hints = hints.into_iter().map(|(flag, value)| flag.with(value));
                journal.deny(Denial::new(Operation::Request, Verdict::denied(target, rule, hints)));
            }
            Event::Note(note) => journal.note(note),
            Event::Progress { id, .. } | Event::Another { id } => {
                if let Some(tell) =
                    lock(&self.waiting).as_ref().and_then(|it| it.connections.get(&id))
                {
                    let _ = tell.send(event);
                }
            }
            Event::Requests(requests) => {
                if let Some(waiting) =
                    lock(&self.waiting).as_mut().filter(|it| !it.reports.is_empty())
                {
                    let _ = waiting.reports.remove(0).send(requests);
                }
            }
            Event::Stale { secret } => self.refresh(secret, journal),
            Event::Loaded { secret, problem: Some(problem) } => {
                journal.warn(kept(sources::describe(&self.policy, secret, &problem)));
            }
            Event::Loaded { .. } | Event::Started(_) => {}
        }
    }

    fn refresh(self: &Arc<Self>, secret: usize, journal: &Arc<Journal>) {
        let (weak, policy, journal) = (Arc::downgrade(self), self.policy.clone(), journal.clone());
        let fetch = move || {
            let file = sources::open(&policy, secret).unwrap_or_else(|error| {
                journal.warn(kept(error));
                None
            });
            if let Some(inspector) = weak.upgrade() {
                let _ = inspector
                    .order(&Order::Value { secret }, file.as_ref().map(AsFd::as_fd).as_slice());
            }
        };
        if std::thread::Builder::new().spawn(fetch).is_err() {
            let _ = self.order(&Order::Value { secret }, &[]);
        }
    }

    /// A run that never connects does not pay for this.
    fn prepare(&self) -> io::Result<()> {
        self.order(&Order::Roots(self.roots.in_der()), &[])?;
        for (name, file, shown) in sources::masked_files(&self.policy) {
            self.order(&Order::Masked { name, shown }, &[file.as_fd()])?;
        }
        Ok(())
    }
}

fn kept(problem: impl std::fmt::Display) -> String {
    format!("{problem}; its last value was kept")
}

fn listen(inspector: &Weak<Inspector>, socket: &UnixStream, journal: &Arc<Journal>) {
    while let Ok((event, _)) = protocol::receive(socket) {
        let Some(inspector) = inspector.upgrade() else { return };
        inspector.take_event(event, journal);
    }
    if let Some(inspector) = inspector.upgrade() {
        journal.fail(
            "the inspector ended before the run did, so its hosts could not be reached".into(),
        );
        *lock(&inspector.waiting) = None;
    }
}

impl Inspect for Inspector {
    fn carry(&self, connection: Inspected) -> Option<()> {
        // If this fails, so does the next order.
        self.prepared.call_once(|| drop(self.prepare()));
        let Inspected { host, port, first, inside, outside, counted, connect_again } = connection;
        let (id, (tell, told)) = (self.next_id.fetch_add(1, Relaxed), mpsc::channel());
        lock(&self.waiting).as_mut()?.connections.insert(id, tell);
        let order = Order::Connection { id, host: host.to_string(), port, first };
        let mut state = State::Broken;
        if self.order(&order, &[inside.as_fd(), outside.as_fd()]).is_ok() {
            for event in told {
                let Event::Progress { sent, received, state: now, .. } = event else {
                    let _ = self.order(
                        &Order::Another { id },
                        connect_again().as_ref().map(AsFd::as_fd).as_slice(),
                    );
                    continue;
                };
                counted(sent, received);
                state = now;
                if state != State::Open {
                    break;
                }
            }
        }
        lock(&self.waiting).as_mut()?.connections.remove(&id);
        (state == State::Closed).then_some(())
    }

    fn finish(&self) {
        let _ = self.order(&Order::Finish, &[]);
    }

    fn take_requests(&self) -> Vec<HttpRequest> {
        let (tell, told) = mpsc::channel();
        match lock(&self.waiting).as_mut().filter(|_| self.prepared.is_completed()) {
            Some(waiting) => waiting.reports.push(tell),
            None => return Vec::new(),
        }
        let _ = self.order(&Order::Report, &[]);
        told.recv_timeout(TIMEOUT).unwrap_or_default()
    }

    fn was_capped(&self) -> bool {
        self.was_capped.load(Relaxed)
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        let _ = stockade_jail::sys::kill(self.pid, libc::SIGKILL);
        let _ = stockade_jail::sys::wait(self.pid, 0);
    }
}

/// The places in this process's memory that hold a secret's variable. Init begins as a copy of it.
pub fn secret_memory(policy: &Policy) -> Vec<&[u8]> {
    let mut places = Vec::new();
    for secret in policy.inspection.secrets.iter().filter(|it| it.source == Source::Variable) {
        let Some(value) = secret.variable(&policy.caller) else { continue };
        for other in policy.caller.env.values() {
            if memchr::memmem::find(other.as_encoded_bytes(), value.trim_ascii()).is_some() {
                places.push(other.as_encoded_bytes());
            }
        }
    }
    if !places.is_empty() {
        places.extend(crate::sys::variables_in_memory());
    }
    places
}

/// The caller's shell has expanded the variable, where the run's was meant to.
pub fn refuse_values_in(argv: &[OsString], policy: &Policy) -> Result<()> {
    for secret in policy.inspection.secrets.iter().filter(|it| !it.origin.is_built_in()) {
        if let Some(value) = secret.distinctive_value(&policy.caller)
            && argv.iter().any(|it| memchr::memmem::find(it.as_encoded_bytes(), value).is_some())
        {
            let name = &secret.name;
            return Err(ErrorKind::Usage
                .because(format!(
                    "an argument has the real value of {name}, which the run is not to hold."
                ))
                .with_fix(format!(
                    "let a shell inside expand it, as in sh -c 'COMMAND \"${name}\"'"
                )));
        }
    }
    Ok(())
}
