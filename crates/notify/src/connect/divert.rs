//! Connecting the caller's socket to the gateway, and telling it how the real connection went.
//!
//! The call is held until that is known. A non-blocking call cannot be held for long, nor each
//! time, or an event loop would make its connections one by one. So it succeeds at once where the
//! last one did, and after `TIMEOUT` in any case; a failure then shows as a reset.

use super::{Caller, Notifier, errno, in_background};
use crate::sys::{Call, Listener, Response};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use stockade_gateway::Route;
use stockade_jail::GATEWAY;
use stockade_jail::sys::lock;

const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 4096;

#[derive(Default)]
pub(crate) struct Diversion {
    /// Where diverted connections arrive.
    entrance: Option<TcpListener>,
    succeeded: Succeeded,
}

/// The addresses to which the last `connect` succeeded.
#[derive(Default, Clone)]
struct Succeeded(Arc<Mutex<HashSet<SocketAddr>>>);

impl Succeeded {
    fn record(&self, address: SocketAddr, outcome: Result<()>) {
        let mut addresses = lock(&self.0);
        if outcome.is_err() {
            addresses.remove(&address);
        } else if addresses.len() < MAX_REMEMBERED {
            addresses.insert(address);
        }
    }
}

/// A call that is answered when this is dropped, so that it always is.
struct Held {
    listener: Arc<Listener>,
    call: Call,
    socket: Option<OwnedFd>,
    outcome: Result<()>,
}

impl Held {
    fn answer(mut self, outcome: Result<()>) {
        self.outcome = outcome;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(socket) = self.socket.take()
            && self.outcome.is_err()
        {
            // A failed `connect` leaves a socket that can be used again.
            let _ = net::connect_unspec(&socket);
            let _ = sockopt::socket_error(&socket);
        }
        self.listener.respond(&self.call, Response::Return(self.outcome));
    }
}

impl Notifier {
    /// Answers the call, now or later, unless this fails.
    pub(super) fn divert(
        &mut self,
        caller: &Caller,
        socket: OwnedFd,
        address: SocketAddr,
        route: Route,
    ) -> Result<()> {
        let flags = fcntl_getfl(&socket)?;
        fcntl_setfl(&socket, flags | OFlags::NONBLOCK)?;
        let inside = self.entrance().and_then(|entrance| join(&socket, entrance));
        fcntl_setfl(&socket, flags)?;
        let inside = inside?;
        let held = Held {
            listener: self.listener.clone(),
            call: caller.call,
            socket: Some(socket),
            outcome: Err(Errno::NOBUFS),
        };
        let succeeded = self.sockets.diversion.succeeded.clone();
        if matches!(route, Route::Proxy | Route::Resolver) {
            held.answer(Ok(()));
            self.gateway.carry(inside, route);
        } else if !flags.contains(OFlags::NONBLOCK) {
            self.gateway.carry_and_tell(inside, route, |outcome| held.answer(outcome));
        } else if lock(&succeeded.0).contains(&address) {
            held.answer(Ok(()));
            self.gateway.carry_and_tell(inside, route, move |it| succeeded.record(address, it));
        } else {
            let (tell, told) = mpsc::channel();
            self.gateway.carry_and_tell(inside, route, move |outcome| {
                let _ = tell.send(outcome);
            });
            let _ = in_background(&self.listener, move || {
                let outcome = told.recv_timeout(TIMEOUT).unwrap_or_else(|error| match error {
                    RecvTimeoutError::Timeout => Ok(()),
                    RecvTimeoutError::Disconnected => held.outcome,
                });
                succeeded.record(address, outcome);
                held.answer(outcome);
                for late in told {
                    succeeded.record(address, late);
                }
            });
        }
        Ok(())
    }

    fn entrance(&mut self) -> Result<&TcpListener> {
        if self.sockets.diversion.entrance.is_none() {
            let entrance =
                self.new_socket(AddressFamily::INET, SocketType::STREAM, SocketFlags::NONBLOCK)?;
            net::bind(&entrance, &SocketAddr::from((GATEWAY, 0)))?;
            net::listen(&entrance, 128)?;
            self.sockets.diversion.entrance = Some(entrance.into());
        }
        self.sockets.diversion.entrance.as_ref().ok_or(Errno::IO)
    }
}

/// Connects the non-blocking `socket` to `entrance`, and returns the other end.
fn join(socket: &OwnedFd, entrance: &TcpListener) -> Result<TcpStream> {
    let mut address = entrance.local_addr().map_err(errno)?;
    if sockopt::socket_domain(socket)? == AddressFamily::INET6 {
        let _ = sockopt::set_ipv6_v6only(socket, false);
        address.set_ip(GATEWAY.to_ipv6_mapped().into());
    }
    match net::connect(socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(errno) => return Err(errno),
    }
    let source = SocketAddr::try_from(net::getsockname(socket)?)?;
    let source = SocketAddr::new(source.ip().to_canonical(), source.port());
    for _ in 0..256 {
        match entrance.accept() {
            Ok((inside, peer)) if peer == source => {
                // A second call is how a socket learns that its first has finished.
                let _ = net::connect(socket, &address);
                return Ok(inside);
            }
            // Whoever else has found the entrance is turned away.
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let moment = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
                let _ = poll(&mut [PollFd::new(entrance, PollFlags::IN)], Some(&moment));
            }
            Err(error) => return Err(errno(error)),
        }
    }
    Err(Errno::TIMEDOUT)
}
