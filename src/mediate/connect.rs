//! `connect`. A connection to an allowed destination is diverted to the gateway, so every TCP
//! client works unchanged and none ever holds a socket of the host's network.

mod divert;
mod socket;

use super::Mediator;
use super::caller::{Caller, path_of};
use super::own_sockets::OwnSockets;
use crate::net::Route;
use crate::plan::{GATEWAY, PROXY_PORT};
use crate::policy::{Access, Operation, Verdict};
use crate::profile::{Guarantee, Host};
use crate::report::Denial;
use crate::sys::notify::Answer;
use crate::sys::sockets::connect_raw;
use rustix::io::{Errno, Result};
use rustix::net::{SocketType, sockopt};
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// Connections that may be waiting, each on a thread of the supervisor's.
const MAX_WAITING: usize = 512;

#[derive(Default)]
pub struct Sockets {
    own: OwnSockets,
    unused: socket::Unused,
    diversion: divert::Diversion,
}

enum Address<'a> {
    Internet(SocketAddr),
    File(&'a Path),
    Abstract(&'a [u8]),
    Other,
}

impl<'a> Address<'a> {
    fn parse(bytes: &'a [u8]) -> Self {
        let Some((&family, rest)) = bytes.split_first_chunk() else { return Self::Other };
        let internet = |address: IpAddr| {
            Self::Internet((address.to_canonical(), u16::from_be_bytes([rest[0], rest[1]])).into())
        };
        match (i32::from(u16::from_ne_bytes(family)), rest) {
            (libc::AF_INET, &[_, _, a, b, c, d, ..]) => internet(Ipv4Addr::new(a, b, c, d).into()),
            (libc::AF_INET6, _) => rest
                .get(6..)
                .and_then(<[u8]>::first_chunk)
                .map_or(Self::Other, |&it| internet(Ipv6Addr::from(it).into())),
            (libc::AF_UNIX, [0, ..]) => Self::Abstract(rest),
            (libc::AF_UNIX, [_, ..]) => Self::File(
                OsStr::from_bytes(rest.split(|&byte| byte == 0).next().unwrap_or(rest)).as_ref(),
            ),
            _ => Self::Other,
        }
    }
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Runs `wait` while other calls are answered.
fn in_background(wait: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().stack_size(64 << 10).spawn(wait).map(drop).map_err(errno)
}

impl Mediator {
    pub(super) fn connect(&mut self, caller: &Caller) -> Result<Option<Answer>> {
        let is_ours_to_make = self.traps.unix || self.traps.ip;
        let [_, address, length, ..] = caller.call.arguments;
        let length = Some(length as u32 as usize)
            .filter(|&it| it <= size_of::<libc::sockaddr_storage>())
            .ok_or(Errno::INVAL)?;
        let mut bytes = match caller.bytes(address, length) {
            Err(_) if !is_ours_to_make => return Ok(Some(Answer::Proceed)),
            bytes => bytes?,
        };
        let (mut file, mut socket) = (None, self.sockets.unused.take(caller));
        match Address::parse(&bytes) {
            Address::Internet(address) if !self.policy.waives(Guarantee::Network) => {
                if let Some(route) = self.route(caller, address, &mut socket)? {
                    let socket = self.socket_of(caller, socket)?;
                    return self.divert(caller, socket, address, route).map(|()| None);
                }
            }
            Address::File(path) if is_ours_to_make || self.traps.explain => {
                let judged = self.judge_socket_file(caller, path);
                file = if is_ours_to_make { Some(judged?) } else { None };
            }
            Address::Abstract(name)
                if self.traps.unix && !self.enclosure.plan().has_own_network =>
            {
                self.sockets
                    .own
                    .owns_name(&self.enclosure, name)
                    .then_some(())
                    .ok_or(Errno::PERM)?;
            }
            _ => {}
        }
        if !is_ours_to_make {
            return Ok(Some(Answer::Proceed));
        }
        if let Some(file) = &file {
            bytes.splice(2.., path_of(file).into_bytes());
        }
        self.connect_for(caller, self.socket_of(caller, socket)?, bytes, file).map(|()| None)
    }

    /// Where a connection leaves the sandbox for, or nothing if it stays inside.
    fn route(
        &self,
        caller: &Caller,
        address: SocketAddr,
        socket: &mut Option<OwnedFd>,
    ) -> Result<Option<Route>> {
        let (ip, port) = (address.ip(), address.port());
        let is_proxy = address == (GATEWAY, PROXY_PORT).into();
        let is_local = ip.is_loopback() || ip.is_unspecified();
        let named = match ip {
            IpAddr::V4(ip) => self.gateway.names.host_at(ip),
            IpAddr::V6(_) => None,
        };
        let literal = if is_local { Ipv4Addr::LOCALHOST.into() } else { ip };
        let host = named.unwrap_or(Host::Address(literal));
        if host.is_loopback() && !is_proxy && !self.policy.network.is_host_port(port) {
            return match self.traps.ip.then(|| self.sockets.own.owns_port(port)) {
                None | Some(Some(true)) => Ok(None),
                Some(Some(false)) if self.gateway.may_try(&host, port) => {
                    Ok(Some(Route::To(host, port)))
                }
                Some(_) => Err(Errno::CONNREFUSED),
            };
        }
        // Without a network namespace, the filter lets no other kind be made.
        if !self.traps.ip
            && sockopt::socket_type(socket.insert(self.socket_of(caller, None)?))?
                != SocketType::STREAM
        {
            if is_local {
                return Ok(None);
            }
            // Resolvers connect datagram sockets just to see which addresses have a route.
            let verdict = Verdict::denied(format!("{host}:{port}/udp"), "only TCP can leave", None);
            self.journal.deny(Denial { probe: true, ..Denial::new(Operation::Connect, verdict) });
            return Err(Errno::NETUNREACH);
        }
        match is_proxy || self.gateway.may_try(&host, port) {
            true if is_proxy => Ok(Some(Route::Proxy)),
            true => Ok(Some(Route::To(host, port))),
            false if host.is_loopback() => Err(Errno::CONNREFUSED),
            false => Err(Errno::NETUNREACH),
        }
    }

    /// Opens the socket file at `path` if it is the sandbox's own or has been granted.
    fn judge_socket_file(&self, caller: &Caller, path: &Path) -> Result<OwnedFd> {
        let is_granted = |file: &OwnedFd| {
            let Ok(stat) = rustix::fs::fstat(file) else { return false };
            let mut granted =
                self.policy.files.rules.values().filter(|rule| rule.access == Access::Socket);
            granted.any(|rule| {
                rule.node
                    .is_some_and(|node| (node.device, node.inode) == (stat.st_dev, stat.st_ino))
            })
        };
        let may_reach = |file: &OwnedFd| {
            self.policy.waives(Guarantee::Sockets)
                || is_granted(file)
                || self.sockets.own.owns_file(&self.enclosure, caller, file)
        };
        let opened = caller.open_path(libc::AT_FDCWD, path, true);
        let judged = opened.and_then(|file| may_reach(&file).then_some(file).ok_or(Errno::ACCESS));
        if judged.is_err() && self.traps.explain {
            caller
                .join(libc::AT_FDCWD, path)
                .iter()
                .for_each(|path| self.note_refused_socket(path));
        }
        judged
    }

    /// Connects the caller's socket to our copy of `address`, which may name the open `file`.
    fn connect_for(
        &self,
        caller: &Caller,
        socket: OwnedFd,
        address: Vec<u8>,
        file: Option<OwnedFd>,
    ) -> Result<()> {
        if Arc::strong_count(&self.listener) > MAX_WAITING {
            return Err(Errno::AGAIN);
        }
        // On a thread even if it does not block now: the caller shares that flag and can clear it.
        let (listener, call) = (self.listener.clone(), caller.call);
        in_background(move || {
            let connect = || connect_raw(socket.as_fd(), &address);
            // On loopback it has nearly always finished. A caller that had to ask again would, where
            // its socket cannot be borrowed, be starting over.
            let result = match connect() {
                Err(Errno::INPROGRESS) => connect()
                    .map_err(|it| if it == Errno::ALREADY { Errno::INPROGRESS } else { it }),
                result => result,
            };
            drop((socket, file));
            listener.answer(&call, Answer::Return(result));
        })
    }
}
