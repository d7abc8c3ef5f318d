//! The caller's own proxy. Its address and credentials stay in the supervisor.

use super::dial::{PATIENCE, connect};
use super::proxy::MAX_HEAD;
use crate::profile::{Host, Range};
use base64::Engine;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};

#[derive(Debug, PartialEq, Eq)]
pub struct Upstream {
    address: String,
    /// Header lines.
    credentials: String,
}

impl Upstream {
    /// The proxy that `env` names for this destination.
    pub fn for_host(
        env: &BTreeMap<OsString, OsString>,
        host: &Host,
        port: u16,
    ) -> io::Result<Option<Self>> {
        let setting = |name: &str| {
            let spellings = [name.to_owned(), name.to_uppercase()];
            spellings.iter().find_map(|name| {
                env.get(OsStr::new(name))?.to_str().map(str::trim).filter(|it| !it.is_empty())
            })
        };
        let url = setting("http_proxy").filter(|_| port == 80).or(setting("https_proxy"));
        let mut exemptions = setting("no_proxy").unwrap_or_default().split([',', ' ']);
        let Some(url) =
            url.filter(|_| !host.is_loopback() && !exemptions.any(|it| exempts(it, host, port)))
        else {
            return Ok(None);
        };
        // The URL stays out of the message: it may hold a password.
        let unusable = || io::Error::other("HTTPS_PROXY or HTTP_PROXY is not an http:// URL");
        let url: http::Uri = url.parse().map_err(|_| unusable())?;
        let authority = url
            .authority()
            .filter(|_| matches!(url.scheme_str(), None | Some("http")))
            .ok_or_else(unusable)?;
        let credentials = authority.as_str().rsplit_once('@').map(|(login, _)| {
            let login: Vec<u8> = percent_encoding::percent_decode_str(login).collect();
            format!(
                "Proxy-Authorization: Basic {}\r\n",
                base64::prelude::BASE64_STANDARD.encode(login)
            )
        });
        let address = format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(80));
        Ok(Some(Self { address, credentials: credentials.unwrap_or_default() }))
    }

    /// A connection to `target` through this proxy.
    pub fn tunnel(&self, target: &str) -> io::Result<TcpStream> {
        let mut stream = connect(&Vec::from_iter(self.address.to_socket_addrs()?))?;
        stream.write_all(
            format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", self.credentials)
                .as_bytes(),
        )?;
        stream.set_read_timeout(Some(PATIENCE))?;
        // A byte at a time, so that nothing of the server's is taken with the proxy's answer.
        let (mut head, mut byte) = (Vec::new(), [0]);
        while !head.ends_with(b"\n\r\n") && head.len() < MAX_HEAD {
            stream.read_exact(&mut byte)?;
            head.extend(byte);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        let is_whole = response.parse(&head).map_err(io::Error::other)?.is_complete();
        match response.code {
            Some(200..300) if is_whole => stream.set_read_timeout(None).map(|()| stream),
            code => {
                Err(io::Error::other(format!("the upstream proxy answered {}", code.unwrap_or(0))))
            }
        }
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
