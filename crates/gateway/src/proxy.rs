//! The HTTP proxy: `CONNECT`, and plain requests by absolute URL.

use super::Refusal;
use super::message::MAX_HEADERS;
use super::relay::read_more;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};
use stockade_policy::profile::Host;

pub const MAX_HEAD: usize = 32 << 10;
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    pub host: Host,
    pub port: u16,
    pub is_tunnel: bool,
    /// What to send to the server first.
    pub payload: Vec<u8>,
}

pub(super) fn response(status: &str, text: &str) -> String {
    let head = "Content-Type: text/plain\r\nConnection: close";
    format!("HTTP/1.1 {status}\r\n{head}\r\nContent-Length: {}\r\n\r\n{text}\n", text.len() + 1)
}

impl Request {
    /// Reads one request's head. A bad, large or slow one is answered here.
    pub fn read(mut client: &TcpStream) -> Option<Self> {
        let deadline = Instant::now() + TIMEOUT;
        let mut received = Vec::new();
        let problem = loop {
            match Self::parse(&received) {
                Ok(Some(request)) => {
                    client.set_read_timeout(None).ok()?;
                    return Some(request);
                }
                Err(problem) => break problem,
                Ok(None) => {}
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if client.set_read_timeout(Some(left)).is_err()
                || !read_more(client, &mut received, MAX_HEAD)
            {
                break "the request's head is cut short, over 32 KiB, or over 10 seconds late"
                    .into();
            }
        };
        let _ = client.write_all(response("400 Bad Request", &problem).as_bytes());
        None
    }

    pub fn parse(received: &[u8]) -> Result<Option<Self>, String> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let httparse::Status::Complete(length) =
            head.parse(received).map_err(|it| it.to_string())?
        else {
            return Ok(None);
        };
        let method = head.method.unwrap_or_default();
        let target = head.path.unwrap_or_default();
        let mut payload = Vec::new();
        let (host, port) = if method == "CONNECT" {
            Host::with_port(target, 443)?
        } else {
            let url: http::Uri = target.parse().map_err(|_| "the URL is malformed")?;
            let authority = url.authority().filter(|_| url.scheme_str() == Some("http"));
            let authority = authority.ok_or("use CONNECT, or an absolute http:// URL")?.as_str();
            let path = url.path();
            let version = head.version.unwrap_or(1);
            let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
            // The server is told the host that was judged. The connection then closes, so that
            // the client's next request is judged too.
            payload.extend(format!("{method} {path}{query} HTTP/1.{version}\r\n").bytes());
            payload.extend(format!("Host: {authority}\r\nConnection: close\r\n").bytes());
            let is_ours =
                |name: String| name == "host" || name == "connection" || name.starts_with("proxy-");
            for header in head.headers.iter().filter(|it| !is_ours(it.name.to_ascii_lowercase())) {
                payload.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
            payload.extend(b"\r\n");
            Host::with_port(authority, 80)?
        };
        payload.extend(&received[length..]);
        Ok(Some(Self { host, port, is_tunnel: method == "CONNECT", payload }))
    }

    /// What the proxy itself says, once the connection is made or refused.
    pub(super) fn response(&self, refusal: Option<&Refusal>) -> String {
        match refusal {
            None if self.is_tunnel => "HTTP/1.1 200 Connection established\r\n\r\n".into(),
            None => String::new(),
            Some(Refusal::Denied(verdict)) => {
                response("403 Forbidden", &format!("stockade denied {}", verdict.target))
            }
            Some(Refusal::Failed(error)) => response("502 Bad Gateway", &error.kind().to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_request_names_the_host_that_was_judged() {
        let sent = "GET http://A.example.com:81/x?y HTTP/1.1\r\nhost: other.example.com\r\nProxy-Authorization: x\r\nA: b\r\n\r\nbody";
        let request = Request::parse(sent.as_bytes()).unwrap().unwrap();
        assert_eq!((request.host.to_string(), request.port), ("a.example.com".into(), 81));
        let expected =
            "GET /x?y HTTP/1.1\r\nHost: A.example.com:81\r\nConnection: close\r\nA: b\r\n\r\nbody";
        assert_eq!(String::from_utf8(request.payload).unwrap(), expected);
    }

    #[test]
    fn ambiguous_targets_are_refused() {
        for line in [
            "GET /",
            "GET http://a.example.com@b.example.com/",
            "GET ftp://example.com/",
            "CONNECT 0x7f.1:80",
            "CONNECT a\0b:1",
        ] {
            assert!(
                Request::parse(format!("{line} HTTP/1.1\r\n\r\n").as_bytes()).is_err(),
                "{line}"
            );
        }
        assert_eq!(Request::parse(b"CONNECT example.com:443 HTTP/1.1\r\n"), Ok(None));
    }
}
