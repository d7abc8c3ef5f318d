//! The client's side of a connection to a server.

use crate::Error;
use crate::body::Body;
use crate::process::Inspector;
use crate::protocol::Event;
use crate::socket::{Peer, Socket, Stream};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use std::sync::Arc;
use std::time::Duration;
use stockade_jail::sys::lock;
use stockade_policy::Endpoint;
use tokio::sync::{Mutex, oneshot};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub const MAX_HEAD: usize = 128 << 10;
pub const MAX_HEADERS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// What a server may send ahead of its client's reading.
const WINDOW: u32 = 4 << 20;

pub enum Sender {
    Http1(Mutex<http1::SendRequest<Body>>),
    Http2(http2::SendRequest<Body>),
    /// Why there is no server to send to.
    Failed(String),
}

impl Sender {
    /// The connection is served by a task in `tasks`, which ends when it does.
    pub async fn start(peer: Peer, is_http2: bool, tasks: &mut JoinSet<()>) -> Result<Self, Error> {
        if is_http2 {
            let (sender, connection) = http2::Builder::new(TokioExecutor::new())
                .initial_connection_window_size(WINDOW)
                .initial_stream_window_size(WINDOW / 2)
                .max_header_list_size(MAX_HEAD as u32)
                .max_send_buf_size(64 << 10)
                .handshake(TokioIo::new(peer))
                .await?;
            tasks.spawn(async { drop(connection.await) });
            return Ok(Self::Http2(sender));
        }
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_HEAD)
            .handshake(TokioIo::new(peer))
            .await?;
        tasks.spawn(async { drop(connection.with_upgrades().await) });
        Ok(Self::Http1(sender.into()))
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Error> {
        Ok(match self {
            Self::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Self::Http2(sender) => sender.clone().send_request(request).await?,
            Self::Failed(cause) => return Err(cause.as_str().into()),
        })
    }
}

/// The host as TLS spells it.
pub fn server_name(to: &Endpoint) -> String {
    to.host.to_string().replace(['[', ']'], "")
}

impl Inspector {
    /// Fails with what to tell the client.
    pub async fn connect_tls<S: Stream>(
        &self,
        to: &Endpoint,
        stream: S,
        protocols: Vec<Vec<u8>>,
    ) -> Result<TlsStream<S>, String> {
        let mut config = self.tls.get().ok_or("there are no certificates to trust")?.clone();
        config.alpn_protocols = protocols;
        let name = ServerName::try_from(server_name(to)).map_err(|error| error.to_string())?;
        let connecting = TlsConnector::from(Arc::new(config)).connect(name, stream);
        match tokio::time::timeout(HANDSHAKE_TIMEOUT, connecting).await {
            Ok(connected) => {
                connected.map_err(|error| format!("its TLS could not be verified: {error}"))
            }
            Err(_) => Err("its TLS handshake timed out".into()),
        }
    }

    /// A second connection to the server of the connection `id`, in HTTP/1.
    pub async fn connect_again(
        &self,
        id: u64,
        to: &Endpoint,
        tasks: &mut JoinSet<()>,
    ) -> Result<Sender, Error> {
        let (give, given) = oneshot::channel();
        lock(&self.awaited).insert(id, give);
        self.tell(Event::Another { id });
        let fd = given.await?.ok_or("a second connection could not be made")?;
        let socket = Socket::buffered(fd, Vec::new(), Arc::default())?;
        let stream: Box<dyn Stream> = match to.is_tls {
            true => Box::new(self.connect_tls(to, socket, Vec::new()).await?),
            false => Box::new(socket),
        };
        Sender::start(Peer { stream, was_cut: Arc::default() }, false, tasks).await
    }
}
