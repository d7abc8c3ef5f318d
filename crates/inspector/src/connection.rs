//! One connection of the run's, with the one that the supervisor has made for it. Both speak the
//! same protocol, and when one closes so does the other, so a client sees what it would without us.

use crate::Error;
use crate::body::Body;
use crate::exchange;
use crate::process::Inspector;
use crate::protocol::{Event, State};
use crate::socket::{Meter, Peer, Socket, Stream};
use crate::websocket::Tunnel;
use hyper::body::Incoming;
use hyper::client::conn as client;
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stockade_jail::sys::lock;
use stockade_policy::profile::Host;
use stockade_policy::{Endpoint, Verdict};
use tokio::io::{AsyncBufReadExt, Interest};
use tokio::task::JoinSet;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

const TLS_HANDSHAKE: u8 = 22;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const H2: &[u8] = b"h2";
const HTTP_1: &[u8] = b"http/1.1";
const MAX_HEAD: usize = 128 << 10;
const MAX_HEADERS: usize = 256;
const MAX_STREAMS: u32 = 100;
/// What a server may send ahead of one client's reading, and a client of one server's.
const WINDOWS: [u32; 2] = [4 << 20, 1 << 20];

pub struct Handed {
    pub id: u64,
    pub host: Host,
    pub port: u16,
    pub first: Vec<u8>,
    pub inside: OwnedFd,
    pub outside: OwnedFd,
}

enum Sender {
    Http1(tokio::sync::Mutex<client::http1::SendRequest<Body>>),
    Http2(client::http2::SendRequest<Body>),
    /// Why there is no server to send to.
    Failed(String),
}

/// What the requests of one connection share.
pub struct Session {
    pub inspector: Arc<Inspector>,
    pub to: Endpoint,
    sender: Sender,
    /// Each request that has not been passed on whole holds a copy.
    pub sending: Arc<()>,
    pub tunnel: Mutex<Option<Tunnel>>,
    /// The client has asked for a WebSocket, so the end of HTTP may not be the end.
    pub may_upgrade: AtomicBool,
}

impl Session {
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Error> {
        Ok(match &self.sender {
            Sender::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Http2(sender) => sender.clone().send_request(request).await?,
            Sender::Failed(cause) => return Err(cause.as_str().into()),
        })
    }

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
    let is_whole = tokio::select! {
        served = converse(&progress, handed) => served.is_ok(),
        () = progress.until_delivered() => true,
        // What it sent before it went is still to be passed on.
        _ = async { (watched.ready(Interest::ERROR).await, tokio::time::sleep(Duration::from_secs(1)).await) } => false,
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
    let peer = |stream| TokioIo::new(Peer { stream, was_cut: was_cut.clone() });
    let mut upstream = JoinSet::new();
    let sender = match outside {
        Ok(outside) => start_client(peer(outside), is_http2, &mut upstream).await?,
        Err(cause) => Sender::Failed(cause),
    };
    let session = Arc::new(Session {
        inspector: inspector.clone(),
        to,
        sender,
        sending: progress.sending.clone(),
        tunnel: Mutex::default(),
        may_upgrade: false.into(),
    });
    serve_client(&session, peer(inside), &mut upstream).await?;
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
    let name = to.host.to_string().replace(['[', ']'], "");
    let offered = Vec::from_iter(hello.alpn().into_iter().flatten());
    let mut config = inspector.tls.get().ok_or("there are no roots")?.clone();
    config.alpn_protocols =
        [H2, HTTP_1].into_iter().filter(|it| offered.contains(it)).map(Vec::from).collect();
    let fallback = config.alpn_protocols.last().cloned();
    let connecting =
        TlsConnector::from(Arc::new(config)).connect(ServerName::try_from(name.clone())?, outside);
    let outside = match tokio::time::timeout(HANDSHAKE_TIMEOUT, connecting).await {
        Ok(connected) => {
            connected.map_err(|error| format!("its TLS could not be verified: {error}"))
        }
        Err(_) => Err("its TLS handshake timed out".into()),
    };
    let protocol = match &outside {
        Ok(outside) => outside.get_ref().1.alpn_protocol().map(Vec::from),
        Err(_) => fallback.filter(|it| it != H2),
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

async fn start_client(
    io: TokioIo<Peer>,
    is_http2: bool,
    tasks: &mut JoinSet<()>,
) -> Result<Sender, Error> {
    if is_http2 {
        let (sender, connection) = client::http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(WINDOWS[0])
            .initial_stream_window_size(WINDOWS[0] / 2)
            .max_header_list_size(MAX_HEAD as u32)
            .max_send_buf_size(64 << 10)
            .handshake(io)
            .await?;
        tasks.spawn(async { drop(connection.await) });
        return Ok(Sender::Http2(sender));
    }
    let (sender, connection) = client::http1::Builder::new()
        .preserve_header_case(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .max_headers(MAX_HEADERS)
        .max_buf_size(MAX_HEAD)
        .handshake(io)
        .await?;
    tasks.spawn(async { drop(connection.with_upgrades().await) });
    Ok(Sender::Http1(sender.into()))
}

/// Answers requests until the client closes, or the server has and the last reply is delivered.
async fn serve_client(
    session: &Arc<Session>,
    io: TokioIo<Peer>,
    upstream: &mut JoinSet<()>,
) -> Result<(), Error> {
    let service = service_fn(|request| exchange::answer(session.clone(), request));
    let has_closed =
        async { upstream.join_next().await.filter(|_| !session.may_upgrade.load(Relaxed)) };
    macro_rules! drive {
        ($connection:expr) => {{
            let mut connection = std::pin::pin!($connection);
            tokio::select! {
                served = &mut connection => return Ok(served?),
                Some(_) = has_closed => connection.as_mut().graceful_shutdown(),
            }
            Ok(connection.await?)
        }};
    }
    if session.is_http2() {
        drive!(
            server::http2::Builder::new(TokioExecutor::new())
                .initial_connection_window_size(WINDOWS[1])
                .max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(MAX_HEAD as u32)
                .max_send_buf_size(128 << 10)
                .auto_date_header(false)
                .serve_connection(io, service)
        )
    } else {
        drive!(
            server::http1::Builder::new()
                .half_close(true)
                .preserve_header_case(true)
                .header_read_timeout(None)
                .max_headers(MAX_HEADERS)
                .max_buf_size(MAX_HEAD)
                .auto_date_header(false)
                .serve_connection(io, service)
                .with_upgrades()
        )
    }
}
