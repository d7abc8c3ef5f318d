//! Handing a connection to the inspector, for a host that has a secret or a request rule.

use super::Gateway;
use super::dial::Pending;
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
    pub(super) fn inspect(
        self: &Arc<Self>,
        link: &Arc<Link>,
        (host, port): (Host, u16),
        first: Vec<u8>,
        mut outside: Arc<TcpStream>,
        pending: Option<Pending>,
    ) -> Option<()> {
        let inspector = self.inspector.as_ref()?;
        // The inspector's requests go on to the caller's proxy as a client's own would.
        if let Some(pending) = pending {
            let (near, far) = connected_pair().ok()?;
            let proxy = std::mem::replace(&mut outside, link.connect(near));
            let (onward, host) = (Arc::new(Link::new(far)), host.clone());
            let proxy = onward.connect(Arc::into_inner(proxy)?);
            self.serve_on_thread(onward, move |gateway, onward| {
                gateway.pass_to_proxy(onward, (host, port), Vec::new(), proxy, pending)
            });
        }
        for end in [&link.inside, &*outside] {
            end.set_nodelay(true).and_then(|()| end.set_nonblocking(true)).ok()?;
        }
        sockopt::set_socket_keepalive(&link.inside, true).ok()?;
        sockopt::set_tcp_keepidle(&link.inside, KEEP_ALIVE).ok()?;
        let counted = |sent, received| {
            link.sent.store(sent, Relaxed);
            link.received.store(received, Relaxed);
        };
        let (inside, outside) = (&link.inside, &*outside);
        let carried = inspector.carry(Inspected {
            host: &host,
            port,
            first,
            inside,
            outside,
            counted: &counted,
        });
        link.stop_sending();
        carried
    }
}
