//! Connecting to an allowed host: its name is resolved once, and only an address that has been
//! judged is connected to.

use super::Refusal;
use super::upstream::Upstream;
use crate::policy::Policy;
use crate::profile::Host;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

pub const PATIENCE: Duration = Duration::from_secs(30);
/// For the first try at one of several addresses, so that a dead IPv6 route costs little.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn dial(policy: &Policy, host: &Host, port: u16) -> Result<TcpStream, Refusal> {
    if host.is_loopback() && policy.network.is_host_port(port) {
        let loopbacks = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        return connect(&loopbacks.map(|address| (address, port).into())).map_err(Refusal::Failed);
    }
    let found = match host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, port)]),
        Host::Name(name) => (name.as_str(), port).to_socket_addrs().map(Vec::from_iter),
    };
    let target = format!("{host}:{port}");
    let mut denied = None;
    let allowed = found.map(|mut addresses| {
        addresses.retain(|address| {
            let verdict = policy.network.judge_address(&target, address.ip(), is_own(address.ip()));
            verdict.allowed || denied.get_or_insert(verdict).allowed
        });
        addresses
    });
    match (
        Upstream::for_host(&policy.caller.env, host, port).map_err(Refusal::Failed)?,
        allowed,
        denied,
    ) {
        // The proxy resolves the name again and may pick any address, or know a name that we do not.
        (Some(proxy), _, None) => proxy.tunnel(&target).map_err(Refusal::Failed),
        (None, Ok(addresses), _) if !addresses.is_empty() => {
            connect(&addresses).map_err(Refusal::Failed)
        }
        (_, _, Some(verdict)) => Err(Refusal::Denied(verdict)),
        (None, found, None) => {
            Err(Refusal::Failed(found.err().unwrap_or(io::ErrorKind::NotFound.into())))
        }
    }
}

/// Only an address of this machine can be bound, unless the machine allows any to be.
fn is_own(address: IpAddr) -> bool {
    let can_bind = |address: IpAddr| match UdpSocket::bind((address, 0)) {
        Ok(_) => true,
        Err(error) => {
            ![Some(libc::EADDRNOTAVAIL), Some(libc::EAFNOSUPPORT)].contains(&error.raw_os_error())
        }
    };
    let address = address.to_canonical();
    let nobodys = match address {
        IpAddr::V4(_) => Ipv4Addr::new(192, 0, 2, 199).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x199).into(),
    };
    let is_listed =
        || if_addrs::get_if_addrs().map_or(true, |all| all.iter().any(|it| it.ip() == address));
    can_bind(address) && (!can_bind(nobodys) || is_listed())
}

pub fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let (mut failure, mut slow) = (None, None);
    for (index, address) in addresses.iter().enumerate() {
        let is_only_hope = index + 1 == addresses.len() && slow.is_none();
        let patience = if is_only_hope { PATIENCE } else { BRIEF_PATIENCE };
        match TcpStream::connect_timeout(address, patience) {
            Ok(stream) => return Ok(stream),
            Err(error) if error.kind() == io::ErrorKind::TimedOut && !is_only_hope => {
                slow.get_or_insert(address);
            }
            Err(error) => _ = failure.get_or_insert(error),
        }
    }
    match slow {
        Some(address) => TcpStream::connect_timeout(address, PATIENCE),
        None => Err(failure.unwrap_or(io::ErrorKind::NotFound.into())),
    }
}
