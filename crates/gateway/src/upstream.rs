//! The caller's own proxy. Its address and credentials stay in the supervisor.

use super::message::MAX_HEADERS;
use super::proxy::MAX_HEAD;
use super::socks::{self, Login};
use super::tcp::{TIMEOUT, connect};
use base64::Engine;
use percent_encoding::percent_decode;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use stockade_policy::profile::{Host, Range};

/// curl's, for every scheme that is spoken here.
const DEFAULT_PORT: u16 = 1080;
/// In curl's order. curl ignores HTTP_PROXY and most other clients do not, so it comes last.
const FOR_HTTP: [&str; 4] = ["http_proxy", "all_proxy", "ALL_PROXY", "HTTP_PROXY"];
const FOR_OTHERS: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scheme {
    Http,
    /// It is given an address.
    Socks5,
    /// It is given the name.
    Socks5h,
}

pub(crate) struct Upstream {
    pub scheme: Scheme,
    address: String,
    login: Option<Login>,
}

/// The first of `names` that is set and not empty, and its value.
fn setting<'a>(
    env: &'a BTreeMap<OsString, OsString>,
    names: &[&'a str],
) -> Option<(&'a str, &'a OsStr)> {
    names.iter().find_map(|&name| {
        let value = env.get(OsStr::new(name)).filter(|value| !value.is_empty())?;
        Some((name, &**value))
    })
}

impl Upstream {
    /// The proxy that `env` names for plain HTTP to this destination, or for anything else.
    pub(crate) fn for_host(
        env: &BTreeMap<OsString, OsString>,
        host: &Host,
        port: u16,
        is_http: bool,
    ) -> io::Result<Option<Self>> {
        // Under CGI, HTTP_PROXY is the `Proxy` header of a stranger's request.
        let is_cgi = env.contains_key(OsStr::new("REQUEST_METHOD"));
        let for_http = if is_cgi { &FOR_HTTP[..3] } else { &FOR_HTTP };
        let names = if is_http { for_http } else { &FOR_OTHERS };
        let Some((name, url)) = setting(env, names) else { return Ok(None) };
        let exemptions = setting(env, &["no_proxy", "NO_PROXY"]);
        let exemptions = exemptions.map(|(_, list)| list.to_string_lossy()).unwrap_or_default();
        let mut exemptions = exemptions.split([',', ' ', '\t', '\n']);
        if host.is_loopback() || exemptions.any(|entry| exempts(entry, host, port)) {
            return Ok(None);
        }
        // The URL stays out of the message: it may hold a password.
        let proxy = url.to_str().ok_or("it is not UTF-8").and_then(|url| Self::parse(url.trim()));
        proxy.map(Some).map_err(|cause| io::Error::other(format!("{name} cannot be used: {cause}")))
    }

    fn parse(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let scheme = match &*scheme.to_ascii_lowercase() {
            "http" => Scheme::Http,
            "socks5" => Scheme::Socks5,
            "socks5h" => Scheme::Socks5h,
            _ => return Err("it is not an http:// URL, nor socks5:// or socks5h://"),
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if path.contains('@') {
            return Err("a /, ? or # in its password must be percent-encoded");
        }
        if scheme != Scheme::Http && path.len() > 1 {
            return Err("a SOCKS proxy on a Unix socket is not supported");
        }
        let (login, address) = match authority.rsplit_once('@') {
            Some((login, address)) => (Some(login), address),
            None => (None, authority),
        };
        let login = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            let decode = |text: &str| percent_decode(text.as_bytes()).collect();
            Login { user: decode(user), password: decode(password) }
        });
        let (host, port) = Host::with_port(address.trim_end_matches(':'), DEFAULT_PORT)
            .map_err(|_| "its host or port is malformed")?;
        Ok(Self { scheme, address: format!("{host}:{port}"), login })
    }

    fn basic_token(&self) -> Option<String> {
        let Login { user, password } = self.login.as_ref()?;
        Some(base64::prelude::BASE64_STANDARD.encode([user, &b":"[..], password].concat()))
    }

    /// The header line that logs in, or nothing.
    pub(crate) fn authorization(&self) -> String {
        let line = |token| format!("Proxy-Authorization: Basic {token}\r\n");
        self.basic_token().map(line).unwrap_or_default()
    }

    /// Whether `text` holds the credentials as they were sent, or percent-encoded.
    pub(crate) fn is_quoted_in(&self, text: &[u8]) -> bool {
        let Some(token) = self.basic_token() else { return false };
        let text = Vec::from_iter(percent_decode(text));
        memchr::memmem::find(&text, token.as_bytes()).is_some()
    }

    /// A connection to the proxy itself.
    pub(crate) fn connect(&self) -> io::Result<TcpStream> {
        connect(&Vec::from_iter(self.address.to_socket_addrs()?))
    }

    /// Makes `stream`, a new connection to this proxy, lead to `host`. If an HTTP proxy's rules
    /// forbid that, the error is `PermissionDenied`.
    pub(crate) fn tunnel(&self, stream: &TcpStream, host: &Host, port: u16) -> io::Result<()> {
        stream.set_read_timeout(Some(TIMEOUT))?;
        let made = match self.scheme {
            Scheme::Http => self.send_connect(stream, &format!("{host}:{port}")),
            _ => socks::connect(stream, self.login.as_ref(), host, port),
        };
        made.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("the upstream proxy hung up"),
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })?;
        stream.set_read_timeout(None)
    }

    pub(crate) fn open_tunnel(&self, host: &Host, port: u16) -> io::Result<TcpStream> {
        let stream = self.connect()?;
        self.tunnel(&stream, host, port)?;
        Ok(stream)
    }

    /// A tunnel to the first of `addresses` that the proxy can reach.
    pub(crate) fn open_tunnel_to_any(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let mut opened = Err(io::ErrorKind::NotFound.into());
        for address in addresses {
            opened = self.open_tunnel(&Host::Address(address.ip()), address.port());
            if opened.is_ok() {
                break;
            }
        }
        opened
    }

    fn send_connect(&self, mut stream: &TcpStream, target: &str) -> io::Result<()> {
        let login = self.authorization();
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
        stream.write_all(request.as_bytes())?;
        // A byte at a time, so that nothing of the server's is taken with the proxy's answer.
        let mut head = Vec::new();
        let mut byte = [0];
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_HEAD {
            stream.read_exact(&mut byte)?;
            head.extend(byte);
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let is_whole = response.parse(&head).map_err(io::Error::other)?.is_complete();
        let status = response.code.unwrap_or(0);
        let kind = match status {
            200..300 if is_whole => return Ok(()),
            403 | 405 | 501 => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        Err(io::Error::new(kind, format!("the upstream proxy answered {status}")))
    }
}

/// Whether one entry of NO_PROXY covers this destination.
fn exempts(entry: &str, host: &Host, port: u16) -> bool {
    if let (Ok(Range(range)), Host::Address(address)) = (entry.parse(), host) {
        return range.contains(address);
    }
    match (Host::with_port(entry.trim_start_matches(['*', '.']), port), host) {
        (Ok((Host::Name(parent), only)), Host::Name(name)) => {
            only == port
                && name
                    .strip_suffix(&parent)
                    .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        }
        (Ok(exempt), _) => exempt == (host.clone(), port),
        (Err(_), _) => entry == "*",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_curl_reads_it() {
        for (url, address, token) in [
            ("proxy.example.com", "proxy.example.com:1080", None),
            ("HTTP://token@[::1]:80/", "[::1]:80", Some("dG9rZW46")),
            ("socks5h://:p%40{@192.0.2.1", "192.0.2.1:1080", Some("OnBAew==")),
        ] {
            let proxy = Upstream::parse(url).unwrap();
            assert_eq!((&*proxy.address, proxy.basic_token().as_deref()), (address, token));
        }
        for url in ["", "http://", "proxy:port", "proxy:99999", "http://a:1/b@proxy", "ftp://proxy"]
        {
            assert!(Upstream::parse(url).is_err(), "{url}");
        }
    }

    #[test]
    fn no_proxy_is_read_as_curl_reads_it() {
        let covers = |entry, host: &str| exempts(entry, &host.parse().unwrap(), 443);
        assert!(covers("*", "example.com") && covers("example.com", "a.example.com"));
        assert!(covers(".example.com", "example.com") && covers("10.0.0.0/8", "10.2.3.4"));
        assert!(
            !covers("example.com", "badexample.com") && !covers("example.com:80", "example.com")
        );
        assert!(!covers("", "example.com"));
    }
}
