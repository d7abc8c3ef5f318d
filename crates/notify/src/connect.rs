//! `connect`. A connection to an allowed destination is diverted to the gateway, so every TCP
//! client works unchanged and none ever holds a socket that reaches past loopback.

pub(crate) mod datagrams;
mod divert;
mod socket;

use super::caller::Caller;
use super::own_sockets::{OwnSockets, PortOwner};
use super::restate::Argument;
use super::{Notifier, in_background};
use crate::sys::{Response, Slot, connect_raw};
use rustix::io::{Errno, Result};
use rustix::net::{SocketType, sockopt};
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use stockade_gateway::Route;
use stockade_jail::GATEWAY;
use stockade_jail::sys::{errno, path_of};
use stockade_policy::plan::PROXY_PORT;
use stockade_policy::plan::linux::Intercept;
use stockade_policy::profile::{Guarantee, Host};
use stockade_policy::{Denial, Operation, Verdict};

const DNS_PORT: u16 = 53;

#[derive(Default)]
pub(crate) struct Sockets {
    own: OwnSockets,
    unused: socket::Unused,
    diversion: divert::Diversion,
    datagrams: datagrams::Datagrams,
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
            (libc::AF_INET6, _) => match rest.get(6..).and_then(<[u8]>::first_chunk) {
                Some(&octets) => internet(Ipv6Addr::from(octets).into()),
                None => Self::Other,
            },
            (libc::AF_UNIX, [0, ..]) => Self::Abstract(rest),
            (libc::AF_UNIX, [_, ..]) => Self::File(
                OsStr::from_bytes(rest.split(|&byte| byte == 0).next().unwrap_or(rest)).as_ref(),
            ),
            _ => Self::Other,
        }
    }
}

impl Notifier {
    pub(super) fn connect(&mut self, caller: &Caller) -> Result<Option<Response>> {
        if self.datagram_socket(caller).is_some() {
            return self.connect_datagrams(caller).map(Some);
        }
        let is_ours_to_make = self.intercepts(Intercept::UNIX | Intercept::IP);
        let [_, address, length, ..] = caller.call.arguments;
        let length = length as u32 as usize;
        if length > size_of::<libc::sockaddr_storage>() {
            return Err(Errno::INVAL);
        }
        let mut bytes = match caller.bytes(address, length) {
            Err(_) if !is_ours_to_make => return Ok(Some(Response::Continue)),
            bytes => bytes?,
        };
        if let Some(moved) = self.address_in_own_tmp(&bytes) {
            bytes = moved;
        }
        if let Address::File(path) = Address::parse(&bytes)
            && let Some(agent) = self.signing_agent(path)
        {
            let number = caller.call.arguments[0] as i32;
            self.listener.add_fd(&caller.call, agent?.as_fd(), Slot::Replacing(number), true)?;
            return Ok(Some(Response::Return(Ok(()))));
        }
        let mut file = None;
        let mut socket = self.sockets.unused.take(caller);
        match Address::parse(&bytes) {
            Address::Internet(address) if !self.policy.waives(Guarantee::Network) => {
                if let Some(route) = self.route(caller, address, &mut socket)? {
                    let socket = self.socket_of(caller, socket)?;
                    return self.divert(caller, socket, address, route).map(|()| None);
                }
            }
            Address::File(path) if is_ours_to_make || self.intercepts(Intercept::EXPLAIN) => {
                let judged = self.judge_socket_file(caller, path);
                if is_ours_to_make {
                    file = Some(judged?);
                }
            }
            Address::Abstract(name)
                if self.intercepts(Intercept::UNIX) && !self.plan.spec.has_own_network() =>
            {
                let is_own = self.sockets.own.owns_name(&self.jail, name);
                if !is_own {
                    return Err(Errno::PERM);
                }
            }
            _ => {}
        }
        if !is_ours_to_make {
            return Ok(Some(Response::Continue));
        }
        if let Some(file) = &file {
            bytes.splice(2.., path_of(file).into_bytes());
        }
        self.connect_for(caller, self.socket_of(caller, socket)?, bytes, file).map(|()| None)
    }

    /// The real address of a socket that is named in `/tmp`.
    fn address_in_own_tmp(&self, address: &[u8]) -> Option<Vec<u8>> {
        let Address::File(path) = Address::parse(address) else { return None };
        Some([&address[..2], self.in_own_tmp(path)?.as_os_str().as_bytes()].concat())
    }

    /// Gives nothing if the response will be sent later.
    pub(super) fn bind(&mut self, caller: &Caller) -> Result<Option<Response>> {
        if let Some((_, family)) = self.datagram_socket(caller) {
            return Ok(Some(Response::Return(self.bind_datagrams(caller, family))));
        }
        let [_, address, length, ..] = caller.call.arguments;
        let length = (length as u32 as usize).min(size_of::<libc::sockaddr_storage>());
        let given = caller.bytes(address, length).unwrap_or_default();
        let Some(moved) = self.address_in_own_tmp(&given) else {
            return match Address::parse(&given) {
                Address::File(path) if !self.jail.has_namespaces() => self.bind_file(caller, path),
                _ => Ok(self.remember_socket(caller)),
            }
            .map(Some);
        };
        let changes = vec![(2, Argument::Number(moved.len() as u64)), (1, Argument::Bytes(moved))];
        self.restate(caller, changes, false).map(|()| None)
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
        if address == (GATEWAY, DNS_PORT).into() && self.intercepts(Intercept::IP) {
            return Ok(Some(Route::Resolver));
        }
        let is_local = ip.is_loopback() || ip.is_unspecified();
        let named = match ip {
            IpAddr::V4(ip) => self.gateway.names.host_at(ip),
            IpAddr::V6(_) => None,
        };
        let literal = if is_local { Ipv4Addr::LOCALHOST.into() } else { ip };
        let host = named.unwrap_or(Host::Address(literal));
        if host.is_loopback() && !is_proxy && !self.policy.network.is_host_port(port) {
            // The host may forward its other loopback addresses, as Docker does to its resolver.
            let is_other_loopback =
                matches!(ip, IpAddr::V4(ip) if ip.is_loopback() && ip != Ipv4Addr::LOCALHOST);
            if !self.intercepts(Intercept::IP) {
                self.note_hosts_port(caller, &host, port);
                return Ok(None);
            }
            return match self.sockets.own.port_owner(port) {
                _ if is_other_loopback => Err(Errno::CONNREFUSED),
                PortOwner::Sandbox => Ok(None),
                PortOwner::Host if self.gateway.may_try(&host, port) => {
                    Ok(Some(Route::To(host, port)))
                }
                PortOwner::Host | PortOwner::Nobody => Err(Errno::CONNREFUSED),
            };
        }
        // Without a network namespace, the filter lets no other kind be made.
        if !self.intercepts(Intercept::IP)
            && sockopt::socket_type(socket.insert(self.socket_of(caller, None)?))?
                != SocketType::STREAM
        {
            if is_local {
                return Ok(None);
            }
            return Err(self.refuse_datagram(format_args!("{host}:{port}")));
        }
        if is_proxy {
            Ok(Some(Route::Proxy))
        } else if self.gateway.may_try(&host, port) {
            Ok(Some(Route::To(host, port)))
        } else if host.is_loopback() {
            Err(Errno::CONNREFUSED)
        } else {
            Err(Errno::NETUNREACH)
        }
    }

    /// Resolvers connect datagram sockets just to see which addresses have a route.
    fn refuse_datagram(&self, to: impl std::fmt::Display) -> Errno {
        let verdict = Verdict::denied(format!("{to}/udp"), "only TCP can leave", None);
        self.journal.deny(Denial::new(Operation::Connect, verdict).as_probe(true));
        Errno::NETUNREACH
    }

    /// Opens the socket file at `path` if it is the sandbox's own or has been granted.
    fn judge_socket_file(&self, caller: &Caller, path: &Path) -> Result<OwnedFd> {
        let may_reach = |file: &OwnedFd| {
            rustix::fs::fstat(file).is_ok_and(|it| self.policy.allows_socket(it.st_dev, it.st_ino))
                || self.sockets.own.owns_file(&self.jail, caller, file)
        };
        let opened = caller.open_path(libc::AT_FDCWD, path, true);
        let judged =
            opened.and_then(|file| if may_reach(&file) { Ok(file) } else { Err(Errno::ACCESS) });
        if judged.is_err()
            && self.intercepts(Intercept::EXPLAIN)
            && let Ok(path) = caller.join(libc::AT_FDCWD, path)
        {
            self.note_refused_socket(&path);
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
        // On a thread even if it does not block now: the caller shares that flag and can clear it.
        let listener = self.listener.clone();
        let call = caller.call;
        let cannot_copy = socket::cannot_copy_from(caller);
        in_background(&self.listener, move || {
            let connect = || connect_raw(socket.as_fd(), &address);
            // On loopback it has nearly always finished. A caller that had to ask again would, where
            // its socket cannot be copied, be starting over.
            let result = match connect() {
                Err(Errno::INPROGRESS) if cannot_copy => match connect() {
                    Err(Errno::ALREADY) => Err(Errno::INPROGRESS),
                    result => result,
                },
                result => result,
            };
            drop((socket, file));
            listener.respond(&call, Response::Return(result));
        })
    }
}
