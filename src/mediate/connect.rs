//! `connect`. A connection to an allowed destination is diverted to the gateway, so every TCP
//! client works unchanged and none ever holds a socket of the host's network.

use super::Mediator;
use super::caller::{Caller, path_of};
use super::own_sockets::OwnSockets;
use crate::net::Route;
use crate::plan::{GATEWAY, PROXY_PORT};
use crate::policy::{Access, Operation, Verdict};
use crate::profile::{Guarantee, Host};
use crate::report::Denial;
use crate::sys::notify::Answer;
use crate::sys::sockets::{connect_raw, tie_to_loopback};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// Connections that may be waiting, each on a thread of the supervisor's.
const MAX_WAITING: usize = 512;

#[derive(Default)]
pub struct Sockets {
    own: OwnSockets,
    /// Where diverted connections arrive.
    entrance: Option<TcpListener>,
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

impl Mediator {
    /// `socket`, `bind` and `listen`.
    pub(super) fn prepare_socket(&mut self, name: &str, caller: &Caller) -> Result<Answer> {
        let [first, kind, ..] = caller.call.arguments;
        if name != "socket" {
            self.sockets.own.remember(caller, first as i32);
            return Ok(Answer::Proceed);
        }
        let flags = SocketFlags::from_bits_truncate(kind as u32);
        let fd =
            self.new_socket(AddressFamily::from_raw(first as u16), SocketType::STREAM, flags)?;
        Ok(Answer::Descriptor { fd, close_on_exec: flags.contains(SocketFlags::CLOEXEC) })
    }

    /// In the host's network, a server of the command's must not be reachable from other machines.
    fn new_socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        flags: SocketFlags,
    ) -> Result<OwnedFd> {
        let socket = self.enclosure.socket(family, kind, 0).map_err(errno)?;
        rustix::io::ioctl_fionbio(&socket, flags.contains(SocketFlags::NONBLOCK))?;
        if self.traps.ip && family != AddressFamily::UNIX {
            tie_to_loopback(socket.as_fd())?;
        }
        Ok(socket)
    }

    /// The socket that the caller is connecting. Docker forbids borrowing it, so there a new one
    /// takes its place, without the options that had been set on it.
    fn socket_of(&self, caller: &Caller) -> Result<OwnedFd> {
        let fd = caller.call.arguments[0] as i32;
        match caller.borrow(fd) {
            Err(Errno::PERM | Errno::NOSYS) => {}
            result => return result,
        }
        let mut protocol = [0; 32];
        let length = rustix::fs::getxattr(
            caller.proc(format_args!("fd/{fd}")),
            "system.sockprotoname",
            &mut protocol,
        )?;
        let (family, kind) = match &protocol[..length] {
            b"TCP\0" => (AddressFamily::INET, SocketType::STREAM),
            b"TCPv6\0" => (AddressFamily::INET6, SocketType::STREAM),
            b"UDP\0" => (AddressFamily::INET, SocketType::DGRAM),
            b"UDPv6\0" => (AddressFamily::INET6, SocketType::DGRAM),
            b"UNIX-STREAM\0" => (AddressFamily::UNIX, SocketType::STREAM),
            b"UNIX\0" => (AddressFamily::UNIX, SocketType::SEQPACKET),
            _ => return Err(Errno::ACCESS),
        };
        let flags =
            SocketFlags::from_bits_truncate(caller.field(&format!("fdinfo/{fd}"), "flags:", 8)?);
        let socket = self.new_socket(family, kind, flags)?;
        self.listener.give(
            &caller.call,
            socket.as_fd(),
            Some(fd),
            flags.contains(SocketFlags::CLOEXEC),
        )?;
        Ok(socket)
    }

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
        let mut file = None;
        match Address::parse(&bytes) {
            Address::Internet(address) if !self.policy.waives(Guarantee::Network) => {
                if let Some(route) = self.route(caller, address)? {
                    return self.divert(caller, route).map(|()| Some(Answer::Return(Ok(()))));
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
        self.connect_for(caller, bytes, file)
    }

    /// Where a connection leaves the sandbox for, or nothing if it stays inside.
    fn route(&self, caller: &Caller, address: SocketAddr) -> Result<Option<Route>> {
        let (ip, port) = (address.ip(), address.port());
        let named = match ip {
            IpAddr::V4(ip) => self.gateway.names.host_at(ip),
            IpAddr::V6(_) => None,
        };
        let is_proxy = address == (GATEWAY, PROXY_PORT).into();
        let is_local = ip.is_loopback() || ip.is_unspecified();
        let host = named.clone().unwrap_or(Host::Address(if is_local {
            Ipv4Addr::LOCALHOST.into()
        } else {
            ip
        }));
        if is_local && named.is_none() && !is_proxy && !self.policy.network.is_host_port(port) {
            return match self.traps.ip.then(|| self.sockets.own.owns_port(port)) {
                None | Some(Some(true)) => Ok(None),
                Some(Some(false)) if self.gateway.may_try(&host, port) => {
                    Ok(Some(Route::To(host, port)))
                }
                Some(_) => Err(Errno::CONNREFUSED),
            };
        }
        // Without a network namespace, the filter lets no other kind be made.
        if !self.traps.ip && sockopt::socket_type(self.socket_of(caller)?)? != SocketType::STREAM {
            // Resolvers connect datagram sockets just to see which addresses have a route.
            let verdict = Verdict::denied(format!("{host}:{port}/udp"), "only TCP can leave", None);
            (!is_local).then(|| {
                self.journal
                    .deny(Denial { probe: true, ..Denial::new(Operation::Connect, verdict) })
            });
            return if is_local { Ok(None) } else { Err(Errno::NETUNREACH) };
        }
        match is_proxy || self.gateway.may_try(&host, port) {
            true if is_proxy => Ok(Some(Route::Proxy)),
            true => Ok(Some(Route::To(host, port))),
            false => Err(if is_local { Errno::CONNREFUSED } else { Errno::NETUNREACH }),
        }
    }

    /// Connects the caller's socket to the gateway instead.
    fn divert(&mut self, caller: &Caller, route: Route) -> Result<()> {
        let socket = self.socket_of(caller)?;
        if self.sockets.entrance.is_none() {
            let entrance =
                self.new_socket(AddressFamily::INET, SocketType::STREAM, SocketFlags::NONBLOCK)?;
            net::bind(&entrance, &SocketAddr::from((GATEWAY, 0)))?;
            net::listen(&entrance, 128)?;
            self.sockets.entrance = Some(entrance.into());
        }
        let entrance = self.sockets.entrance.as_ref().ok_or(Errno::IO)?;
        let mut address = entrance.local_addr().map_err(errno)?;
        if sockopt::socket_domain(&socket)? == AddressFamily::INET6 {
            let _ = sockopt::set_ipv6_v6only(&socket, false);
            address.set_ip(GATEWAY.to_ipv6_mapped().into());
        }
        let flags = fcntl_getfl(&socket)?;
        fcntl_setfl(&socket, flags | OFlags::NONBLOCK)?;
        let accept = || {
            net::connect(&socket, &address)
                .or_else(|errno| if errno == Errno::INPROGRESS { Ok(()) } else { Err(errno) })?;
            let source = SocketAddr::try_from(net::getsockname(&socket)?)?;
            for _ in 0..256 {
                match entrance.accept() {
                    // Whoever else has found the entrance is turned away.
                    Ok((inside, peer))
                        if (peer.ip(), peer.port())
                            == (source.ip().to_canonical(), source.port()) =>
                    {
                        // A second call is how a socket learns that its first has finished.
                        let _ = net::connect(&socket, &address);
                        return Ok(inside);
                    }
                    Ok(_) => {}
                    Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                        return Err(errno(error));
                    }
                    Err(_) => {
                        _ = poll(
                            &mut [PollFd::new(entrance, PollFlags::IN)],
                            Some(&Timespec { tv_sec: 0, tv_nsec: 4_000_000 }),
                        )
                    }
                }
            }
            Err(Errno::TIMEDOUT)
        };
        let inside = accept();
        fcntl_setfl(&socket, flags)?;
        self.gateway.carry(inside?, route);
        Ok(())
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
        address: Vec<u8>,
        file: Option<OwnedFd>,
    ) -> Result<Option<Answer>> {
        let socket = self.socket_of(caller)?;
        if Arc::strong_count(&self.listener) > MAX_WAITING {
            return Err(Errno::AGAIN);
        }
        // On a thread even if it does not block now: the caller shares that flag and can clear it.
        let (listener, call) = (self.listener.clone(), caller.call);
        let connect = move || {
            let result = connect_raw(socket.as_fd(), &address);
            drop((socket, file));
            listener.answer(&call, Answer::Return(result));
        };
        std::thread::Builder::new().stack_size(64 << 10).spawn(connect).map(|_| None).map_err(errno)
    }
}
