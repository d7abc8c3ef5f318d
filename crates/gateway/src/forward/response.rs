//! Passing the response of the caller's proxy to the client.

use super::Forwarder;
use super::request::Wants;
use crate::message::{self, Body, MAX_HEADERS, malformed};
use crate::relay::{BUFFER, Link};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;

/// How much of an error page is searched for the proxy's credentials.
const MAX_HELD: usize = 256 << 10;

/// What follows a response on the client's connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    Request,
    Close,
    OtherProtocol,
}

struct Response {
    status: u16,
    head: Vec<u8>,
    body: Body,
    next: Next,
}

impl Response {
    fn read(proxy: &mut impl BufRead, wants: Wants) -> io::Result<Self> {
        let received = message::read_head(proxy)?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        response.parse(&received).map_err(malformed)?;
        let status = response.code.ok_or_else(|| malformed("the response has no status"))?;
        // The login is ours to give, and not the client's.
        if status == 407 || status == 101 && !wants.upgrade {
            return Err(malformed(format!("the upstream proxy answered {status}")));
        }
        let declared = Body::of(response.headers)?;
        let body = match declared {
            _ if wants.head_only || matches!(status, ..200 | 204 | 304) => Body::Absent,
            Body::Absent => Body::UntilClose,
            declared => declared,
        };
        // A client that was not told to go ahead may send its body, or may not.
        let can_go_on = wants.keep_alive && !wants.go_ahead && body != Body::UntilClose;
        let next = match status {
            101 => Next::OtherProtocol,
            _ if status < 200 || can_go_on => Next::Request,
            _ => Next::Close,
        };

        let reason = response.reason.unwrap_or_default();
        let mut head = format!("HTTP/1.1 {status} {reason}\r\n").into_bytes();
        message::write_end_to_end(&mut head, response.headers);
        declared.write_header(&mut head);
        match next {
            Next::Request => {}
            Next::Close => head.extend(b"Connection: close\r\n"),
            Next::OtherProtocol => message::write_upgrade(&mut head, response.headers),
        }
        head.extend(b"\r\n");
        Ok(Self { status, head, body, next })
    }
}

/// Writes to the client, but holds back an error page until it is seen not to quote the proxy's
/// credentials. Squid's pages can quote the whole request.
struct ToClient<'a> {
    forwarder: &'a Forwarder,
    held: Option<Vec<u8>>,
    /// Whether any of the current response has been sent.
    has_begun: bool,
}

impl Write for ToClient<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if let Some(held) = &mut self.held {
            held.extend(data);
            if held.len() > MAX_HELD {
                self.flush()?;
            }
        } else {
            let link: &Link = &self.forwarder.link;
            self.has_begun = true;
            link.received.fetch_add(data.len() as u64, Relaxed);
            (&link.inside).write_all(data)?;
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let Some(held) = self.held.take() else { return Ok(()) };
        if self.forwarder.proxy.is_quoted_in(&held) {
            return Err(malformed("the upstream proxy's answer quotes its credentials"));
        }
        self.write_all(&held)
    }
}

impl ToClient<'_> {
    /// Passes on any interim responses, and the final one.
    fn pass_on(&mut self, proxy: &mut impl BufRead, mut wants: Wants) -> io::Result<Response> {
        loop {
            self.has_begun = false;
            self.held = Some(Vec::new());
            let response = Response::read(proxy, wants)?;
            self.write_all(&response.head)?;
            if response.status < 400 {
                self.flush()?;
            }
            response.body.copy(proxy, self)?;
            self.flush()?;
            match response.status {
                100 => wants.go_ahead = false,
                102..200 => {}
                _ => return Ok(response),
            }
        }
    }
}

impl Forwarder {
    /// Passes on one response, and says on `done` what follows it.
    pub(super) fn respond(&self, outside: &TcpStream, wants: Wants, done: &SyncSender<Next>) {
        let mut proxy = BufReader::with_capacity(BUFFER, outside);
        let mut client = ToClient { forwarder: self, held: None, has_begun: false };
        let (next, is_taking_body) = match client.pass_on(&mut proxy, wants) {
            Ok(response) => (response.next, response.status < 300),
            Err(error) => {
                if client.has_begun || self.fail("502 Bad Gateway", &error).is_err() {
                    self.link.abort();
                }
                (Next::Close, false)
            }
        };
        if !is_taking_body {
            let _ = outside.shutdown(Shutdown::Both);
        }
        let _ = done.send(next);
        if next == Next::OtherProtocol && io::copy(&mut proxy, &mut client).is_err() {
            self.link.abort();
        }
        if next != Next::Request {
            let _ = self.link.inside.shutdown(Shutdown::Write);
        }
    }
}
