//! UDP among the run's own sockets, in the host's network.
//!
//! A datagram's destination is in memory, so no send of the run's can be judged and let through. Its
//! sockets are therefore shut for writing, which cannot be undone, and the supervisor sends for them.
//! They are given high numbers, so that the filter can pick out the sends that need this.

use super::{Address, Caller, Notifier};
use crate::sys::{Response, Slot, tie_to_loopback};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

/// The last numbers that `select` takes.
pub(crate) const FIRST_NUMBER: i32 = 896;
pub(crate) const NUMBERS: i32 = 128;
const MAX_BYTES: u64 = 65_535;
const MAX_PIECES: u64 = 1024;
const MAX_SOCKETS: usize = 1 << 16;
const MESSAGE_HEADER: u64 = size_of::<libc::mmsghdr>() as u64;

/// How a call that sends gives its data and its destination.
#[derive(Clone, Copy)]
pub enum Send {
    Write,
    Vector,
    To,
    Message,
    Messages,
}

/// Those that the run has been given, by inode, with their families.
#[derive(Default)]
pub(crate) struct Datagrams(HashMap<u64, AddressFamily>);

/// A row of the kernel's table of UDP sockets.
struct Bound {
    inode: u64,
    local: SocketAddr,
    peer: SocketAddr,
}

/// The address is in words of the host's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for word in address.as_bytes().chunks(8) {
        bytes.extend(u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    let long = <[u8; 16]>::try_from(&*bytes).map(IpAddr::from);
    let address = long.or(<[u8; 4]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some((address, u16::from_str_radix(port, 16).ok()?).into())
}

fn bound_sockets() -> Result<Vec<Bound>> {
    let mut table = std::fs::read_to_string("/proc/net/udp").map_err(super::errno)?;
    table += &std::fs::read_to_string("/proc/net/udp6").unwrap_or_default();
    let parse = |row: &str| {
        let fields = Vec::from_iter(row.split_whitespace());
        let [_, local, peer, _, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        let (local, peer) = (parse_address(local)?, parse_address(peer)?);
        Some(Bound { inode: inode.parse().ok()?, local, peer })
    };
    Ok(table.lines().filter_map(parse).collect())
}

/// It can share its port, with the socket that sends for it.
fn new_socket(family: AddressFamily, flags: SocketFlags) -> Result<OwnedFd> {
    let socket = net::socket_with(family, SocketType::DGRAM, flags | SocketFlags::CLOEXEC, None)?;
    tie_to_loopback(socket.as_fd())?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(socket)
}

fn in_family(family: AddressFamily, address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) if family == AddressFamily::INET6 => {
            (ip.to_ipv6_mapped(), address.port()).into()
        }
        _ => address,
    }
}

/// Binds `socket` if nothing has that port. The kernel would let it take over a host's service.
fn bind(socket: &OwnedFd, address: SocketAddr, own: &Datagrams) -> Result<()> {
    let is_hosts = |it: &Bound| it.local.port() == address.port() && !own.0.contains_key(&it.inode);
    if bound_sockets()?.iter().any(is_hosts) {
        return Err(Errno::ADDRINUSE);
    }
    sockopt::set_socket_reuseaddr(socket, false)?;
    let bound = net::bind(socket, &address);
    sockopt::set_socket_reuseaddr(socket, true).and(bound)
}

fn words<const N: usize>(caller: &Caller, address: u64) -> Result<[u64; N]> {
    let bytes = caller.bytes(address, 8 * N)?;
    Ok(std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at])))
}

fn gather(caller: &Caller, vector: u64, count: u64) -> Result<Vec<u8>> {
    let mut data = Vec::new();
    for index in 0..count {
        let [base, length] = words(caller, vector.wrapping_add(16 * index))?;
        if index == MAX_PIECES || length > MAX_BYTES - data.len() as u64 {
            return Err(Errno::MSGSIZE);
        }
        data.extend(caller.bytes(base, length as usize)?);
    }
    Ok(data)
}

fn address_at(caller: &Caller, address: u64, length: u64) -> Result<Option<SocketAddr>> {
    let length = (length as u32 as usize).min(size_of::<libc::sockaddr_storage>());
    if address == 0 || length == 0 {
        return Ok(None);
    }
    match Address::parse(&caller.bytes(address, length)?) {
        Address::Internet(address) => Ok(Some(address)),
        _ => Err(Errno::AFNOSUPPORT),
    }
}

impl Notifier {
    /// For `socket`.
    pub(crate) fn make_datagram_socket(&mut self, caller: &Caller) -> Result<Response> {
        let [family, kind, ..] = caller.call.arguments;
        let family = AddressFamily::from_raw(family as u16);
        let flags = SocketFlags::from_bits_truncate(kind as u32);
        let is_free =
            |number: &i32| rustix::fs::lstat(caller.proc(format_args!("fd/{number}"))).is_err();
        let number = (FIRST_NUMBER..FIRST_NUMBER + NUMBERS).find(is_free).ok_or(Errno::MFILE)?;
        let socket = new_socket(family, flags)?;
        // The kernel does it, and then complains that there is no connection.
        let _ = net::shutdown(&socket, Shutdown::Write);
        if self.sockets.datagrams.0.len() == MAX_SOCKETS {
            let bound = bound_sockets()?;
            self.sockets.datagrams.0.retain(|inode, _| bound.iter().any(|it| it.inode == *inode));
        }
        self.sockets.datagrams.0.insert(rustix::fs::fstat(&socket)?.st_ino, family);
        self.sockets.unused.keep(&socket)?;
        let close_on_exec = flags.contains(SocketFlags::CLOEXEC);
        self.listener
            .add_fd(&caller.call, socket.as_fd(), Slot::Replacing(number), close_on_exec)
            .map_err(|_| Errno::MFILE)?;
        Ok(Response::Number(number))
    }

    /// The inode and family of the call's first argument, if that is one of these sockets.
    pub(super) fn datagram_socket(&self, caller: &Caller) -> Option<(u64, AddressFamily)> {
        let known = Some(&self.sockets.datagrams.0).filter(|it| !it.is_empty())?;
        let link = caller.proc(format_args!("fd/{}", caller.call.arguments[0] as i32));
        let stat = rustix::fs::stat(link).ok()?;
        let is_socket = rustix::fs::FileType::from_raw_mode(stat.st_mode).is_socket();
        known.get(&stat.st_ino).filter(|_| is_socket).map(|family| (stat.st_ino, *family))
    }

    pub(super) fn bind_datagrams(&mut self, caller: &Caller, family: AddressFamily) -> Result<()> {
        let [_, address, length, ..] = caller.call.arguments;
        let address = address_at(caller, address, length)?.ok_or(Errno::INVAL)?;
        let socket = self.sockets.unused.take(caller).ok_or(Errno::INVAL)?;
        let bound = bind(&socket, in_family(family, address), &self.sockets.datagrams);
        if bound.is_err() {
            self.sockets.unused.keep(&socket)?;
        }
        bound
    }

    /// Where a datagram could go is judged when it is sent.
    pub(super) fn connect_datagrams(&mut self, caller: &Caller) -> Result<Response> {
        let [_, address, length, ..] = caller.call.arguments;
        if let Ok(Some(to)) = address_at(caller, address, length)
            && !is_local(to)
        {
            return Err(self.refuse_datagram(to));
        }
        self.bind_if_unused(caller)?;
        Ok(Response::Continue)
    }

    fn bind_if_unused(&mut self, caller: &Caller) -> Result<()> {
        let Some(socket) = self.sockets.unused.take(caller) else { return Ok(()) };
        let any = match sockopt::socket_domain(&socket)? {
            AddressFamily::INET6 => IpAddr::from(Ipv6Addr::UNSPECIFIED),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        bind(&socket, (any, 0).into(), &self.sockets.datagrams)
    }

    /// For any call that sends, on a descriptor with a high number.
    pub(crate) fn send(&mut self, caller: &Caller, form: Send) -> Result<Response> {
        let Some(from) = self.datagram_socket(caller) else { return Ok(Response::Continue) };
        self.bind_if_unused(caller)?;
        let [_, data, length, _, address, address_length] = caller.call.arguments;
        let sent = match form {
            Send::Write | Send::To if length > MAX_BYTES => return Err(Errno::MSGSIZE),
            Send::Write => self.send_one(from, None, &caller.bytes(data, length as usize)?)?,
            Send::Vector => self.send_one(from, None, &gather(caller, data, length)?)?,
            Send::To => {
                let to = address_at(caller, address, address_length)?;
                self.send_one(from, to, &caller.bytes(data, length as usize)?)?
            }
            Send::Message => self.send_message(caller, from, data)?,
            // It may send fewer than it is given.
            Send::Messages if length as u32 == 0 => 0,
            Send::Messages => {
                let sent = self.send_message(caller, from, data)?;
                let length_field = data.wrapping_add(MESSAGE_HEADER - 8);
                crate::sys::write_memory(caller.call.thread, length_field, &sent.to_ne_bytes())?;
                1
            }
        };
        Ok(Response::Number(sent))
    }

    fn send_message(
        &self,
        caller: &Caller,
        from: (u64, AddressFamily),
        header: u64,
    ) -> Result<i32> {
        let [address, length, vector, count] = words(caller, header)?;
        self.send_one(from, address_at(caller, address, length)?, &gather(caller, vector, count)?)
    }

    fn send_one(
        &self,
        (inode, family): (u64, AddressFamily),
        to: Option<SocketAddr>,
        data: &[u8],
    ) -> Result<i32> {
        let bound = bound_sockets()?;
        let from = bound.iter().find(|it| it.inode == inode).ok_or(Errno::DESTADDRREQ)?;
        let to = to.or(Some(from.peer).filter(|it| it.port() != 0)).ok_or(Errno::DESTADDRREQ)?;
        if !is_local(to) {
            return Err(self.refuse_datagram(to));
        }
        let mut receivers = bound.iter().filter(|it| it.local.port() == to.port()).peekable();
        // As on a loopback of its own, where nobody would be there.
        if receivers.peek().is_none()
            || !receivers.all(|it| self.sockets.datagrams.0.contains_key(&it.inode))
        {
            return if from.peer.port() == 0 {
                Ok(data.len() as i32)
            } else {
                Err(Errno::CONNREFUSED)
            };
        }
        let sender = new_socket(family, SocketFlags::NONBLOCK)?;
        net::bind(&sender, &from.local)?;
        // With a peer, it is not given what is meant for the socket whose port it shares.
        let to = in_family(family, to);
        net::connect(&sender, &SocketAddr::new(to.ip(), 1))?;
        Ok(net::sendto(&sender, data, net::SendFlags::empty(), &to)? as i32)
    }
}

fn is_local(address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}
