//! Connecting to an allowed host: its name is resolved once, and only an address that has been
//! judged is connected to.

use super::Refusal;
use super::tcp::connect;
use super::upstream::{Scheme, Upstream};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use stockade_policy::profile::Host;
use stockade_policy::{Policy, Verdict};

/// A connection that has been made.
pub(crate) struct Dialled {
    pub stream: TcpStream,
    /// Present if it leads only as far as an HTTP proxy, and nothing has been said on it.
    pub pending: Option<Pending>,
}

/// What to ask of the proxy depends on whether the client speaks plain HTTP.
pub(crate) struct Pending {
    pub proxy: Upstream,
    /// Why there can be no tunnel, if one has been asked for.
    pub no_tunnel: Option<io::Error>,
}

impl From<TcpStream> for Dialled {
    fn from(stream: TcpStream) -> Self {
        Self { stream, pending: None }
    }
}

/// `is_http` says that the client is known to speak plain HTTP.
pub(super) fn dial(
    policy: &Policy,
    host: &Host,
    port: u16,
    is_http: bool,
) -> Result<Dialled, Refusal> {
    if host.is_loopback() && policy.network.is_host_port(port) {
        let loopbacks = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        return Ok(connect(&loopbacks.map(|address| (address, port).into()))?.into());
    }
    let mut allowed = match host {
        Host::Address(address) => Ok(vec![SocketAddr::new(*address, port)]),
        Host::Name(name) => (name.as_str(), port).to_socket_addrs().map(Vec::from_iter),
    };
    let target = format!("{host}:{port}");
    let mut denied = None;
    if let Ok(addresses) = &mut allowed {
        addresses.retain(|address| {
            let (network, ip) = (&policy.network, address.ip().to_canonical());
            let verdict = match network.denial_of(&Host::Address(ip), Some(port)) {
                Some(rule) => Verdict::denied(target.clone(), rule, None),
                None => network.judge_address(&target, ip, is_own(ip)),
            };
            if verdict.allowed {
                return true;
            }
            denied.get_or_insert(verdict);
            false
        });
    }
    let is_http = is_http || port == 80;
    let proxy = Upstream::for_host(&policy.caller.env, host, port, is_http)?;
    let resolves_names = proxy.as_ref().is_some_and(|proxy| proxy.scheme != Scheme::Socks5);
    // Such a proxy resolves the name again and may pick any address, or know a name that we do not.
    if let Some(verdict) = denied
        && (resolves_names || allowed.as_ref().is_ok_and(Vec::is_empty))
    {
        return Err(Refusal::Denied(verdict));
    }
    let Some(proxy) = proxy else { return Ok(connect(&allowed?)?.into()) };
    Ok(match proxy.scheme {
        Scheme::Socks5 => proxy.open_tunnel_to_any(&allowed?)?.into(),
        Scheme::Http if is_http => leave_pending(proxy, None)?,
        _ => tunnel_or_leave_pending(policy, &proxy, host, port)?,
    })
}

fn leave_pending(proxy: Upstream, no_tunnel: Option<io::Error>) -> io::Result<Dialled> {
    Ok(Dialled { stream: proxy.connect()?, pending: Some(Pending { proxy, no_tunnel }) })
}

/// A proxy that takes `CONNECT` only to port 443 still takes plain HTTP for a port such as 8080.
fn tunnel_or_leave_pending(
    policy: &Policy,
    proxy: &Upstream,
    host: &Host,
    port: u16,
) -> io::Result<Dialled> {
    match proxy.open_tunnel(host, port) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && port != 443 => {
            match Upstream::for_host(&policy.caller.env, host, port, true)? {
                Some(proxy) if proxy.scheme == Scheme::Http => leave_pending(proxy, Some(error)),
                _ => Err(error),
            }
        }
        opened => opened.map(Dialled::from),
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
