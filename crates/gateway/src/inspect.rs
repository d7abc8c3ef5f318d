//! Handing a connection to the inspector, for a host that has a secret or a request rule.

use super::Gateway;
use super::dial::Dialled;
use super::relay::Link;
use rustix::net::sockopt;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use stockade_policy::HttpRequest;
use stockade_policy::profile::Host;

/// How soon a client that has gone is noticed, if its server says nothing.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// A connection that has been judged and made. Neither socket blocks.
pub struct Inspected<'a> {
    pub host: &'a Host,
    pub port: u16,
    /// What has already been read from the client.
    pub first: Vec<u8>,
    pub inside: &'a TcpStream,
    pub outside: &'a TcpStream,
    /// To be told the bytes so far from the client, and to it.
    pub counted: &'a dyn Fn(u64, u64),
    /// Makes a second connection to the server, which is judged and counted as any is.
    pub connect_again: &'a dyn Fn() -> Option<TcpStream>,
}

pub trait Inspect: Send + Sync {
    /// Returns when the connection has ended. It gives nothing if that must be a reset.
    fn carry(&self, connection: Inspected) -> Option<()>;
    /// Says that the run has ended.
    fn finish(&self);
    /// The requests since this was last asked. Every denial before them has been noted by then.
    fn take_requests(&self) -> Vec<HttpRequest>;
    /// Whether `limits.requests` has refused one.
    fn was_capped(&self) -> bool;
}

/// Both ends of a connection on the host's loopback.
fn connected_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    loop {
        let (far, peer) = listener.accept()?;
        if peer == near.local_addr()? {
            return Ok((near, far));
        }
    }
}

impl Gateway {
    /// A socket on which the inspector reaches `host`, by way of the caller's proxy if need be.
    fn lead_to_server(
        self: &Arc<Self>,
        dialled: Dialled,
        host: &Host,
        port: u16,
    ) -> Option<TcpStream> {
        let Dialled { mut stream, pending } = dialled;
        // Its requests then go on to the proxy as a client's own would.
        if let Some(pending) = pending {
            let (near, far) = connected_pair().ok()?;
            let (onward, to) = (Arc::new(Link::new(far)), (host.clone(), port));
            let proxy = onward.connect(std::mem::replace(&mut stream, near));
            self.serve_on_thread(onward, move |gateway, onward| {
                gateway.pass_to_proxy(onward, to, Vec::new(), proxy, pending)
            });
        }
        stream.set_nodelay(true).and_then(|()| stream.set_nonblocking(true)).ok()?;
        Some(stream)
    }

    pub(super) fn inspect(
        self: &Arc<Self>,
        link: &Link,
        (host, port): (&Host, u16),
        first: Vec<u8>,
        dialled: Dialled,
    ) -> Option<()> {
        let inside = &link.inside;
        let outside = &*link.connect(self.lead_to_server(dialled, host, port)?);
        inside.set_nodelay(true).and_then(|()| inside.set_nonblocking(true)).ok()?;
        sockopt::set_socket_keepalive(inside, true).ok()?;
        sockopt::set_tcp_keepidle(inside, KEEP_ALIVE).ok()?;
        let counted = &|sent, received| {
            link.sent.store(sent, Relaxed);
            link.received.store(received, Relaxed);
        };
        let connect_again = &|| self.lead_to_server(self.open(host, port, false).ok()?, host, port);
        let connection = Inspected { host, port, first, inside, outside, counted, connect_again };
        let carried = self.inspector.as_ref()?.carry(connection);
        link.stop_sending();
        carried
    }
}
