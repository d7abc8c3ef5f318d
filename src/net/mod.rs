//! The only way out of a sandbox. Every connection, however it was asked for, is judged here, made
//! by the supervisor, and relayed.

mod dial;
pub mod dns;
mod proxy;
mod relay;
mod tls;
mod upstream;

use crate::journal::{Journal, lock};
use crate::policy::{Operation, Policy, Verdict};
use crate::profile::{Host, Limit};
use crate::report::{Connection, Denial};
use relay::Link;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Each takes two threads and two descriptors.
const MAX_OPEN: usize = 2048;
const MAX_LISTED: usize = 1000;
/// How long data that a command sent just before it ended may sit still before it is dropped.
const LINGER: Duration = Duration::from_secs(2);

/// Asked about a host and port that the ceiling allows and the policy does not.
pub type Approver = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// What a new connection is for.
#[derive(Debug, Clone)]
pub enum Route {
    To(Host, u16),
    /// It will say so itself, in HTTP.
    Proxy,
    /// It came from the host to this published port, and this is the host's end.
    Published(u16, Arc<TcpStream>),
}

/// Why a connection was not made.
enum Refusal {
    Denied(Verdict),
    Failed(io::Error),
}

#[derive(Default)]
struct Links {
    open: HashMap<u64, Arc<Link>>,
    next: u64,
    totals: BTreeMap<String, Connection>,
    is_closed: bool,
}

pub struct Gateway {
    policy: Arc<Policy>,
    journal: Arc<Journal>,
    approver: Option<Approver>,
    /// Held while asking, so that one question is open at a time and none is asked twice.
    answers: Mutex<HashMap<String, bool>>,
    pub names: dns::Names,
    links: Mutex<Links>,
    made: AtomicU64,
    was_capped: AtomicBool,
}

impl Gateway {
    pub fn new(
        policy: Arc<Policy>,
        journal: Arc<Journal>,
        approver: Option<Approver>,
    ) -> Arc<Self> {
        let (answers, names, links, made, was_capped) = Default::default();
        Arc::new(Self { policy, journal, approver, answers, names, links, made, was_capped })
    }

    fn deny(&self, verdict: Verdict) {
        self.journal.deny(Denial::new(Operation::Connect, verdict));
    }

    fn approvable(&self) -> &[crate::profile::HostRule] {
        if self.approver.is_some() { &self.policy.network.approvable } else { &[] }
    }

    /// Whether a connection to `host` stands a chance. If not, that is noted.
    pub fn may_try(&self, host: &Host, port: u16) -> bool {
        let verdict = self.policy.judge_connection(host, port);
        let verdict =
            match verdict.allowed || self.approvable().iter().any(|it| it.allows(host, port)) {
                true => self.over_the_cap(self.made.load(Relaxed), verdict.target),
                false => Some(verdict),
            };
        verdict.map(|refused| self.deny(refused)).is_none()
    }

    fn over_the_cap(&self, made: u64, target: String) -> Option<Verdict> {
        let (_, origin) =
            self.policy.limits.get(&Limit::Connections).filter(|(most, _)| made >= *most)?;
        self.was_capped.store(true, Relaxed);
        Some(Verdict::denied(target, origin, None))
    }

    /// Whether `limits.connections` has refused a connection.
    pub fn was_capped(&self) -> bool {
        self.was_capped.load(Relaxed)
    }

    fn is_approved(&self, host: &Host, port: u16, target: &str) -> bool {
        let approver = self
            .approver
            .as_ref()
            .filter(|_| self.approvable().iter().any(|it| it.allows(host, port)));
        let Some(ask) = approver else { return false };
        let mut answers = lock(&self.answers);
        let has_room = answers.len() < MAX_LISTED;
        answers
            .get(target)
            .copied()
            .unwrap_or_else(|| has_room && *answers.entry(target.into()).or_insert(ask(target)))
    }

    /// Judges `host`, and connects to it.
    fn open(&self, host: &Host, port: u16) -> Result<TcpStream, Refusal> {
        let verdict = self.policy.judge_connection(host, port);
        let opened = if !verdict.allowed && !self.is_approved(host, port, &verdict.target) {
            Err(Refusal::Denied(verdict))
        } else if let Some(capped) =
            self.over_the_cap(self.made.fetch_add(1, Relaxed), verdict.target)
        {
            Err(Refusal::Denied(capped))
        } else {
            dial::dial(&self.policy, host, port)
                .inspect_err(|_| _ = self.made.fetch_sub(1, Relaxed))
        };
        opened.inspect_err(|refusal| match refusal {
            Refusal::Denied(verdict) => self.deny(verdict.clone()),
            Refusal::Failed(error) => {
                self.journal.note(format!("could not connect to {host}:{port}: {error}"))
            }
        })
    }

    /// Takes over `inside`, the supervisor's end of a connection with the command.
    pub fn carry(self: &Arc<Self>, inside: TcpStream, route: Route) {
        let link = Arc::new(Link::new(inside));
        let mut links = lock(&self.links);
        if links.is_closed || links.open.len() >= MAX_OPEN {
            self.journal.note(format!("connections past {MAX_OPEN} at once were refused"));
            return link.abort();
        }
        if links.next == 0 {
            relay::make_room_for_descriptors();
        }
        let id = links.next;
        links.next += 1;
        links.open.insert(id, link.clone());
        drop(links);
        let gateway = self.clone();
        let serve = move || {
            if gateway.serve(&link, route).is_none() {
                link.abort();
            }
            lock(&gateway.links).retire(id);
        };
        if relay::thread().spawn(serve).is_err() {
            lock(&self.links).retire(id);
        }
    }

    fn serve(&self, link: &Link, route: Route) -> Option<()> {
        let (host, port, request) = match route {
            Route::Published(port, outside) => {
                link.connect(format!("published:{port}"), Arc::into_inner(outside)?);
                return link.relay(|| Some(Vec::new()));
            }
            Route::To(host, port) => (host, port, None),
            Route::Proxy => {
                let request = proxy::Request::read(&link.inside)?;
                (request.host.clone(), request.port, Some(request))
            }
        };
        let opened = self.open(&host, port);
        if let Some(request) = &request {
            (&link.inside).write_all(request.response(opened.as_ref().err()).as_bytes()).ok()?;
            if opened.is_err() {
                return Some(());
            }
        }
        let target = format!("{host}:{port}");
        link.connect(target.clone(), opened.ok()?);
        link.relay(|| {
            let mut first = request.map(|request| request.payload).unwrap_or_default();
            let Host::Name(name) = &host else { return Some(first) };
            match tls::check_server_name(&link.inside, &mut first, name) {
                Ok(()) => Some(first),
                Err(rule) => {
                    self.deny(Verdict::denied(target, rule, None));
                    None
                }
            }
        })
    }

    /// The connections that have ended since this was last asked.
    pub fn take_totals(&self) -> Vec<Connection> {
        std::mem::take(&mut lock(&self.links).totals).into_values().collect()
    }

    /// Delivers what the command sent before it ended, and closes every connection.
    pub fn close(&self) {
        let open: Vec<_> = {
            let mut links = lock(&self.links);
            links.is_closed = true;
            links.open.iter().map(|(id, link)| (*id, link.clone())).collect()
        };
        let (mut sent, mut since) = (0, Instant::now());
        while open.iter().any(|(_, link)| link.has_undelivered_data()) && since.elapsed() < LINGER {
            std::thread::sleep(Duration::from_micros(200));
            let now: u64 = open.iter().map(|(_, link)| link.sent.load(Relaxed)).sum();
            if std::mem::replace(&mut sent, now) != now {
                since = Instant::now();
            }
        }
        for (id, link) in open {
            link.shut_down();
            lock(&self.links).retire(id);
        }
    }
}

impl Links {
    fn retire(&mut self, id: u64) {
        let Some(link) = self.open.remove(&id) else { return };
        let Some(target) = link.target() else { return };
        let is_listed = self.totals.len() < MAX_LISTED || self.totals.contains_key(target);
        let target = if is_listed { target } else { "others" };
        let total = self
            .totals
            .entry(target.into())
            .or_insert_with(|| Connection { target: target.into(), ..Connection::default() });
        total.count += 1;
        total.bytes_sent += link.sent.load(Relaxed);
        total.bytes_received += link.received.load(Relaxed);
    }
}
