//! The only way out of a sandbox. Every connection, however it was asked for, is judged here, made
//! by the supervisor, and relayed.

mod broken;
mod dial;
mod dns;
mod forward;
mod inspect;
mod links;
mod message;
pub mod proxy;
mod relay;
mod socks;
#[cfg(target_os = "linux")]
mod splice;
mod sys;
mod tcp;
mod threads;
pub mod tls;
mod upstream;

pub use inspect::{Inspect, Inspected};
pub use links::Connection;

use dial::{Dialled, Pending};
use forward::{Forwarder, Protocol};
use links::{Links, MAX_OPEN};
use relay::Link;
use rustix::io::Errno;
use std::collections::HashMap;
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use stockade_jail::sys::lock;
use stockade_policy::journal::Journal;
use stockade_policy::profile::{Host, HostRule, Limit};
use stockade_policy::{Denial, HttpRequest, Operation, Policy, Verdict};
use threads::Threads;

const MAX_LISTED: usize = 1000;
/// What a run that is out of time is still given to deliver its last data.
const LAST_WAIT: Duration = Duration::from_secs(1);

/// Asked about a host and port that the ceiling allows and the policy does not.
pub type Approver = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// What a new connection is for.
#[derive(Debug, Clone)]
pub enum Route {
    To(Host, u16),
    /// It will say so itself, in HTTP.
    Proxy,
    /// It asks for names.
    Resolver,
    /// It came from the host to this published port, and this is the host's end.
    Published(u16, Arc<TcpStream>),
}

/// Why a connection was not made.
enum Refusal {
    Denied(Verdict),
    Failed(io::Error),
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

impl Refusal {
    /// What the command's `connect` fails with.
    fn errno(&self) -> Errno {
        match self {
            Self::Denied(_) => Errno::NETUNREACH,
            Self::Failed(error) if error.kind() == io::ErrorKind::TimedOut => Errno::TIMEDOUT,
            Self::Failed(error) => Errno::from_io_error(error).unwrap_or(Errno::HOSTUNREACH),
        }
    }
}

pub struct Gateway {
    policy: Arc<Policy>,
    journal: Arc<Journal>,
    approver: Option<Approver>,
    inspector: Option<Arc<dyn Inspect>>,
    /// Held while asking, so that one question is open at a time and none is asked twice.
    answers: Mutex<HashMap<String, bool>>,
    pub names: dns::Names,
    links: Links,
    threads: Threads,
    began: Instant,
    made: AtomicU64,
    was_capped: AtomicBool,
}

impl Gateway {
    pub fn new(
        policy: Arc<Policy>,
        journal: Arc<Journal>,
        approver: Option<Approver>,
        inspector: Option<Arc<dyn Inspect>>,
    ) -> Arc<Self> {
        if !policy.network.allow.is_empty() || approver.is_some() {
            sys::prepare_resolver();
        }
        Arc::new(Self {
            policy,
            journal,
            approver,
            inspector,
            answers: Mutex::default(),
            names: dns::Names::default(),
            links: Links::default(),
            threads: Threads::default(),
            began: Instant::now(),
            made: AtomicU64::new(0),
            was_capped: AtomicBool::new(false),
        })
    }

    fn deny(&self, verdict: Verdict) {
        self.journal.deny(Denial::new(Operation::Connect, verdict));
    }

    fn approvable(&self) -> &[HostRule] {
        if self.approver.is_some() { &self.policy.network.approvable } else { &[] }
    }

    fn is_approvable(&self, host: &Host, port: u16) -> bool {
        self.approvable().iter().any(|rule| rule.allows(host, port))
            && self.policy.network.denial_of(host, Some(port)).is_none()
    }

    /// Whether a connection to `host` stands a chance. If not, that is noted.
    pub fn may_try(&self, host: &Host, port: u16) -> bool {
        let verdict = self.policy.judge_connection(host, port);
        let refusal = if verdict.allowed || self.is_approvable(host, port) {
            self.over_the_cap(self.made.load(Relaxed), verdict.target)
        } else {
            Some(verdict)
        };
        let Some(refusal) = refusal else { return true };
        self.deny(refusal);
        false
    }

    fn over_the_cap(&self, made: u64, target: String) -> Option<Verdict> {
        let (_, origin) =
            self.policy.limits.get(&Limit::Connections).filter(|(most, _)| made >= *most)?;
        self.was_capped.store(true, Relaxed);
        Some(Verdict::denied(target, origin, None))
    }

    /// The limit that has refused a connection or a request, if one has.
    pub fn cap_reached(&self) -> Option<Limit> {
        let requests =
            self.inspector.as_ref().filter(|it| it.was_capped()).map(|_| Limit::Requests);
        self.was_capped.load(Relaxed).then_some(Limit::Connections).or(requests)
    }

    fn is_approved(&self, host: &Host, port: u16, target: &str) -> bool {
        let Some(ask) = &self.approver else { return false };
        if !self.is_approvable(host, port) {
            return false;
        }
        let mut answers = lock(&self.answers);
        if let Some(&answer) = answers.get(target) {
            return answer;
        }
        if answers.len() >= MAX_LISTED {
            return false;
        }
        let answer = ask(target);
        answers.insert(target.into(), answer);
        answer
    }

    /// Judges `host`, and connects to it.
    fn open(&self, host: &Host, port: u16, is_http: bool) -> Result<Dialled, Refusal> {
        let verdict = self.policy.judge_connection(host, port);
        if !verdict.allowed && !self.is_approved(host, port, &verdict.target) {
            self.deny(verdict.clone());
            return Err(Refusal::Denied(verdict));
        }
        // Counted first, so that connections made at the same time cannot exceed the limit.
        let made = self.made.fetch_add(1, Relaxed);
        let opened = match self.over_the_cap(made, verdict.target) {
            Some(capped) => Err(Refusal::Denied(capped)),
            None => dial::dial(&self.policy, host, port, is_http),
        };
        if let Err(refusal) = &opened {
            self.made.fetch_sub(1, Relaxed);
            match refusal {
                Refusal::Denied(verdict) => self.deny(verdict.clone()),
                Refusal::Failed(error) => self.note_failure(host, port, error),
            }
        }
        opened
    }

    fn note_failure(&self, host: &Host, port: u16, error: &io::Error) {
        self.journal.note(format!("could not connect to {host}:{port}: {error}"));
    }

    /// Takes over `inside`, the supervisor's end of a connection with the command.
    pub fn carry(self: &Arc<Self>, inside: TcpStream, route: Route) {
        self.carry_and_tell(inside, route, drop);
    }

    /// Also calls `tell` once the destination has been reached, or cannot be. If there is no room
    /// for the connection, `tell` is only dropped.
    pub fn carry_and_tell(
        self: &Arc<Self>,
        inside: TcpStream,
        route: Route,
        tell: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        self.serve_on_thread(Link::new(inside).into(), |gateway, link| {
            gateway.serve(link, route, tell)
        });
    }

    /// `serve` gives nothing if the connection is to be reset.
    fn serve_on_thread(
        self: &Arc<Self>,
        link: Arc<Link>,
        serve: impl FnOnce(&Arc<Self>, &Arc<Link>) -> Option<()> + Send + 'static,
    ) {
        let Some(id) = self.links.admit(&link) else {
            self.journal.note(format!("connections past {MAX_OPEN} at once were refused"));
            return link.abort();
        };
        let gateway = self.clone();
        let served = link.clone();
        let serve = move || {
            if serve(&gateway, &served).is_none() {
                served.abort();
            }
            gateway.links.retire(id);
        };
        if self.threads.run(serve).is_none() {
            link.abort();
            self.links.retire(id);
        }
    }

    fn serve(
        self: &Arc<Self>,
        link: &Arc<Link>,
        route: Route,
        tell: impl FnOnce(Result<(), Errno>),
    ) -> Option<()> {
        let (host, port, request) = match route {
            Route::Published(port, outside) => {
                link.begin(format!("published:{port}"), &[]);
                link.connect(Arc::into_inner(outside)?);
                return link.relay(&self.threads, || Some(Vec::new()));
            }
            Route::Resolver => {
                while self.answer_on(&link.inside).is_some() {}
                return Some(());
            }
            Route::To(host, port) => (host, port, None),
            Route::Proxy => {
                let request = proxy::Request::read(&link.inside)?;
                (request.host.clone(), request.port, Some(request))
            }
        };
        let held = request.as_ref().map_or(&[][..], |request| &request.payload);
        link.begin(format!("{host}:{port}"), held);
        let is_http = request.as_ref().is_some_and(|request| !request.is_tunnel);
        let opened = self.open(&host, port, is_http);
        let opened = opened.map(|dialled| (link.connect(dialled.stream), dialled.pending));
        tell(opened.as_ref().map(drop).map_err(Refusal::errno));
        if let Some(request) = &request {
            // A client that has already gone still has its request delivered.
            let _ = (&link.inside).write_all(request.response(opened.as_ref().err()).as_bytes());
        }
        let Ok((outside, pending)) = opened else {
            // A client of the proxy has had its answer. Any other is told by a reset.
            request?;
            link.stop_sending();
            return Some(());
        };
        let first = request.map(|request| request.payload).unwrap_or_default();
        match pending {
            _ if self.policy.inspection.covers(&host, port) => {
                let stream = outside.try_clone().ok()?;
                self.inspect(link, (&host, port), first, Dialled { stream, pending })
            }
            Some(pending) => self.pass_to_proxy(link, (host, port), first, outside, pending),
            None => self.relay(link, &host, port, first),
        }
    }

    /// Serves a connection whose `outside` leads only as far as the caller's HTTP proxy.
    fn pass_to_proxy(
        &self,
        link: &Arc<Link>,
        (host, port): (Host, u16),
        mut first: Vec<u8>,
        outside: Arc<TcpStream>,
        Pending { proxy, no_tunnel }: Pending,
    ) -> Option<()> {
        let protocol = forward::sniff(&link.inside, &mut first).ok()?;
        let mut unused = Some(outside);
        if protocol != Protocol::Http {
            let tunnel = match no_tunnel {
                Some(error) => Err(error),
                None => proxy.tunnel(&*unused.take()?, &host, port),
            };
            match tunnel {
                Ok(()) => return self.relay(link, &host, port, first),
                // Some clients connect well before they have a request.
                Err(_) if protocol == Protocol::Unknown && port == 80 => {}
                Err(error) => {
                    self.note_failure(&host, port, &error);
                    return None;
                }
            }
        }
        Forwarder::new(self, link, proxy, host, port).serve(self, first, unused).ok()
    }

    /// Relays a connection that leads to `host`. `first` has already been read from the client.
    fn relay(&self, link: &Arc<Link>, host: &Host, port: u16, mut first: Vec<u8>) -> Option<()> {
        link.relay(&self.threads, || {
            let Policy { network, inspection, .. } = &*self.policy;
            let is_by_name = matches!(host, Host::Name(_));
            if !is_by_name && network.deny.is_empty() && inspection.hosts().next().is_none() {
                return Some(first);
            }
            // Its address must not be a way round the rules for a name.
            let is_allowed = |named: &Host| match is_by_name {
                true => named == host,
                false => {
                    network.denial_of(named, Some(port)).is_none()
                        && !inspection.covers(named, port)
                }
            };
            match tls::check_server_name(&link.inside, &mut first, is_allowed) {
                Ok(()) => Some(first),
                Err(rule) => {
                    self.deny(Verdict::denied(format!("{host}:{port}"), rule, None));
                    None
                }
            }
        })
    }

    /// The connections that have ended since this was last asked.
    pub fn take_totals(&self) -> Vec<Connection> {
        self.links.take_totals()
    }

    /// The requests to inspected hosts since this was last asked.
    pub fn take_requests(&self) -> Vec<HttpRequest> {
        self.inspector.as_ref().map(|it| it.take_requests()).unwrap_or_default()
    }

    /// Delivers what the command sent before it ended, and closes every connection.
    pub fn close(&self) {
        if let Some(inspector) = &self.inspector {
            inspector.finish();
        }
        let timeout = self.policy.timeout();
        let deadline = timeout.map(|it| (self.began + it).max(Instant::now() + LAST_WAIT));
        for target in self.links.close(deadline) {
            self.journal.warn(format!("some of the data sent to {target} was not delivered"));
        }
    }
}
