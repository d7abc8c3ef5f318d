//! One connection of the run's, with the one that the supervisor has made for it. Both speak the
//! same protocol, and when one closes so does the other, so a client sees what it would without us.

use crate::Error;
use crate::exchange;
use crate::process::Inspector;
use crate::protocol::{Event, State};
use crate::socket::{Meter, Peer, Socket, Stream};
use crate::upstream::{self, MAX_HEAD, MAX_HEADERS, Sender};
use crate::websocket::Tunnel;
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stockade_jail::sys::lock;
use stockade_policy::profile::Host;
use stockade_policy::{Endpoint, Verdict};
use tokio::io::{AsyncBufReadExt, Interest};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_rustls::LazyConfigAcceptor;

const TLS_HANDSHAKE: u8 = 22;
const H2: &[u8] = b"h2";
const HTTP_1: &[u8] = b"http/1.1";
const MAX_STREAMS: u32 = 100;
/// What a client may send ahead of its server's reading.
const WINDOW: u32 = 1 << 20;

pub struct Handed {
    pub id: u64,
    pub host: Host,
    pub port: u16,
    pub first: Vec<u8>,
    pub inside: OwnedFd,
    pub outside: OwnedFd,
}

/// What the requests of one connection share.
pub struct Session {
    pub inspector: Arc<Inspector>,
    pub to: Endpoint,
    pub id: u64,
    pub sender: Sender,
    /// Each request that has not been passed on whole holds a copy.
    pub sending: Arc<()>,
    /// In HTTP/2, so does each reply, and each piece of one that has not been written.
    pub replying: Arc<()>,
    /// The server takes no more requests on this connection.
    pub is_spent: Notify,
    pub tunnel: Mutex<Option<Tunnel>>,
    /// The client has asked for a WebSocket, so the end of HTTP may not be the end.
    pub may_upgrade: AtomicBool,
}

impl Session {
    pub fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    pub fn has_server(&self) -> bool {
        !matches!(self.sender, Sender::Failed(_))
    }
}

/// Tells the supervisor how a connection has ended when it is dropped, so that it always does.
struct Progress {
    inspector: Arc<Inspector>,
    id: u64,
    inside: Arc<Meter>,
    outside: Arc<Meter>,
    sending: Arc<()>,
    state: State,
}

impl Progress {
    fn tell(&self, state: State) {
        let (sent, received) = (self.inside.read.load(Relaxed), self.inside.written.load(Relaxed));
        self.inspector.tell(Event::Progress { id: self.id, sent, received, state });
    }

    /// Returns once the run has ended, and all that it sent has been passed on.
    async fn until_delivered(&self) {
        let _ = self.inspector.has_finished.subscribe().wait_for(|it| *it).await;
        let mut read = None;
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let now = Some(self.inside.read.load(Relaxed));
            // This and the session have a copy each.
            let is_sending =
                Arc::strong_count(&self.sending) > 2 || self.outside.is_blocked.load(Relaxed);
            if std::mem::replace(&mut read, now) != now {
                self.tell(State::Open);
            } else if !is_sending {
                return;
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.tell(self.state);
    }
}

pub async fn serve(inspector: Arc<Inspector>, handed: Handed) {
    let mut progress = Progress {
        inspector: inspector.clone(),
        id: handed.id,
        inside: Arc::default(),
        outside: Arc::default(),
        sending: Arc::default(),
        state: State::Broken,
    };
    let Ok(_permit) = inspector.connections.try_acquire() else {
        return inspector
            .tell(Event::Note("too many inspected connections were open at once".into()));
    };
    // Nothing reads from a client that awaits its reply, since it may have closed only its own half.
    let Ok(watched) = crate::sys::watch(&handed.inside, Interest::ERROR) else { return };
    let has_gone = async {
        let _ = watched.ready(Interest::ERROR).await;
        // What it sent before it went is still to be passed on.
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let is_whole = tokio::select! {
        served = converse(&progress, handed) => served.is_ok(),
        () = progress.until_delivered() => true,
        () = has_gone => false,
    };
    if is_whole {
        progress.state = State::Closed;
    }
}

/// The two ends once TLS is set up, and whether they speak HTTP/2.
type Ends = (Box<dyn Stream>, Result<Box<dyn Stream>, String>, bool);

async fn converse(progress: &Progress, handed: Handed) -> Result<(), Error> {
    let inspector = &progress.inspector;
    let mut inside = Socket::buffered(handed.inside, handed.first, progress.inside.clone())?;
    let outside = Socket::buffered(handed.outside, Vec::new(), progress.outside.clone())?;
    let Some(&first) = inside.fill_buf().await?.first() else { return Ok(()) };
    let mut to = Endpoint { host: handed.host, port: handed.port, is_tls: first == TLS_HANDSHAKE };
    let (inside, outside, is_http2): Ends = match to.is_tls {
        true => shake_hands(inspector, &mut to, inside, outside).await?,
        false => (Box::new(inside), Ok(Box::new(outside)), false),
    };
    let was_cut = Arc::<AtomicBool>::default();
    let peer = |stream| Peer { stream, was_cut: was_cut.clone() };
    let mut upstream = JoinSet::new();
    let sender = match outside {
        Ok(outside) => Sender::start(peer(outside), is_http2, &mut upstream).await?,
        Err(cause) => Sender::Failed(cause),
    };
    let session = Arc::new(Session {
        inspector: inspector.clone(),
        to,
        id: progress.id,
        sender,
        sending: progress.sending.clone(),
        replying: Arc::default(),
        is_spent: Notify::new(),
        tunnel: Mutex::default(),
        may_upgrade: false.into(),
    });
    serve_client(&session, TokioIo::new(peer(inside)), &progress.inside, &mut upstream).await?;
    let tunnel = lock(&session.tunnel).take();
    match tunnel {
        Some(tunnel) => tunnel.relay(&session).await,
        None => Ok(()),
    }
}

/// The server is asked first, so that the client can be given the protocol that it chooses.
async fn shake_hands(
    inspector: &Inspector,
    to: &mut Endpoint,
    inside: impl Stream + 'static,
    outside: impl Stream + 'static,
) -> Result<Ends, Error> {
    let begun = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), inside).await?;
    let hello = begun.client_hello();
    if let Some(name) = hello.server_name() {
        match name.parse::<Host>() {
            Ok(named) if named == to.host || named.is_loopback() && to.host.is_loopback() => {
                to.host = named
            }
            _ => {
                let rule = format!("the TLS server name is {name:?}");
                inspector.deny(&Verdict::denied(to.to_string(), &rule, None), false);
                return Err(rule.into());
            }
        }
    }
    let name = upstream::server_name(to);
    let offered = Vec::from_iter(hello.alpn().into_iter().flatten());
    let protocols = [H2, HTTP_1].into_iter().filter(|it| offered.contains(it)).map(Vec::from);
    let outside = inspector.connect_tls(to, outside, protocols.collect()).await;
    let protocol = match &outside {
        Ok(outside) => outside.get_ref().1.alpn_protocol().map(Vec::from),
        Err(_) => offered.contains(&HTTP_1).then(|| HTTP_1.into()),
    };
    let is_http2 = protocol.as_deref() == Some(H2);
    let mut config = inspector.authority.server_config(&name)?;
    config.alpn_protocols = Vec::from_iter(protocol);
    let inside = begun.into_stream(config.into()).await.inspect_err(|error| {
        inspector.tell(Event::Note(format!(
            "a client gave up on TLS with {name} ({error}); if it has certificates of its own, have it trust $SSL_CERT_FILE"
        )));
    })?;
    Ok((Box::new(inside), outside.map(|it| Box::new(it) as _), is_http2))
}

/// Answers requests until the client closes, or the server has and the last reply is delivered.
async fn serve_client(
    session: &Arc<Session>,
    io: TokioIo<Peer>,
    meter: &Meter,
    upstream: &mut JoinSet<()>,
) -> Result<(), Error> {
    let service = service_fn(|request| exchange::answer(session.clone(), request));
    if session.is_http2() {
        let mut connection = pin!(
            server::http2::Builder::new(TokioExecutor::new())
                .initial_connection_window_size(WINDOW)
                .max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(MAX_HEAD as u32)
                .max_send_buf_size(128 << 10)
                .auto_date_header(false)
                .serve_connection(io, service)
        );
        tokio::select! {
            biased;
            served = &mut connection => return Ok(served?),
            () = session.is_spent.notified() => {}
            _ = upstream.join_next() => {
                // A graceful end has a PING after its GOAWAY, which Python's h2 takes for an error.
                if Arc::strong_count(&session.replying) == 1 && !meter.is_blocked.load(Relaxed) {
                    return Ok(());
                }
            }
        }
        connection.as_mut().graceful_shutdown();
        return Ok(connection.await?);
    }
    let mut connection = pin!(
        server::http1::Builder::new()
            .half_close(true)
            .preserve_header_case(true)
            .header_read_timeout(None)
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_HEAD)
            .auto_date_header(false)
            .serve_connection(io, service)
            .with_upgrades()
    );
    tokio::select! {
        served = &mut connection => return Ok(served?),
        Some(_) = upstream.join_next() => {}
    }
    if !session.may_upgrade.load(Relaxed) {
        connection.as_mut().graceful_shutdown();
    }
    Ok(connection.await?)
}
