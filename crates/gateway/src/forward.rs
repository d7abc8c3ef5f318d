//! Plain HTTP through the caller's proxy, as requests by absolute URL: many proxies take `CONNECT`
//! only to port 443.
//!
//! The proxy goes wherever a request says. So each request is rewritten to name the host that was
//! judged, and gets a connection of its own, on which nothing else of the client's is sent.

mod request;
mod response;

use super::message::{self, MAX_HEADERS};
use super::proxy::{MAX_HEAD, response as own_response};
use super::relay::{BUFFER, Link, read_more};
use super::upstream::Upstream;
use super::{Gateway, Journal};
use request::Request;
use response::Next;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use stockade_policy::profile::Host;

/// After this much silence from the client, the server may be one that speaks first.
const SILENCE: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    Other,
    /// The client has said too little so far.
    Unknown,
}

/// Reads from `client` into `first` until it shows whether it speaks HTTP/1, or falls silent.
pub(crate) fn sniff(client: &TcpStream, first: &mut Vec<u8>) -> io::Result<Protocol> {
    client.set_read_timeout(Some(SILENCE))?;
    let protocol = loop {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let is_malformed = request.parse(first).is_err();
        if request.version.is_some() {
            break Protocol::Http;
        } else if is_malformed {
            break Protocol::Other;
        } else if !read_more(client, first, MAX_HEAD) {
            break Protocol::Unknown;
        }
    };
    client.set_read_timeout(None)?;
    Ok(protocol)
}

/// One connection of the command's, to one host that has been judged.
pub(crate) struct Forwarder {
    link: Arc<Link>,
    journal: Arc<Journal>,
    proxy: Upstream,
    host: Host,
    port: u16,
}

/// Writes to the proxy until that fails, and then to nowhere: the proxy's answer says why, and the
/// client may not read it until it has sent everything.
struct ToProxy<'a> {
    stream: Option<&'a TcpStream>,
    link: &'a Link,
}

impl Write for ToProxy<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if let Some(mut stream) = self.stream {
            match stream.write_all(data) {
                Ok(()) => {
                    self.link.sent.fetch_add(data.len() as u64, Relaxed);
                }
                Err(_) => self.stream = None,
            }
        }
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether `client` has sent another request. Some put a blank line after a body.
fn has_more(client: &mut impl BufRead) -> io::Result<bool> {
    loop {
        match client.fill_buf()?.first() {
            Some(b'\r' | b'\n') => client.consume(1),
            other => return Ok(other.is_some()),
        }
    }
}

impl Forwarder {
    pub(crate) fn new(
        gateway: &Gateway,
        link: &Arc<Link>,
        proxy: Upstream,
        host: Host,
        port: u16,
    ) -> Self {
        Self { link: link.clone(), journal: gateway.journal.clone(), proxy, host, port }
    }

    /// Serves the client until it closes. `first` has already been read from it, and `unused` is a
    /// connection to the proxy on which nothing has been said.
    pub(crate) fn serve(
        self,
        gateway: &Gateway,
        first: Vec<u8>,
        mut unused: Option<Arc<TcpStream>>,
    ) -> io::Result<()> {
        let forwarder = Arc::new(self);
        let link = &forwarder.link;
        link.inside.set_nodelay(true)?;
        let mut client = BufReader::with_capacity(BUFFER, Cursor::new(first).chain(&link.inside));
        while has_more(&mut client)? {
            if forwarder.exchange(gateway, &mut client, unused.take())? != Next::Request {
                break;
            }
        }
        let _ = link.inside.shutdown(Shutdown::Write);
        link.stop_sending();
        // Closing with data unread would reset the connection before the last answer is read.
        io::copy(&mut client, &mut io::sink()).map(drop)
    }

    /// Passes on one request and its response.
    fn exchange(
        self: &Arc<Self>,
        gateway: &Gateway,
        client: &mut impl BufRead,
        unused: Option<Arc<TcpStream>>,
    ) -> io::Result<Next> {
        let request = match message::read_head(client).and_then(|head| self.rewrite(&head)) {
            Ok(request) => request,
            Err(error) => return self.fail("400 Bad Request", &error),
        };
        let connected = match unused {
            Some(outside) => Ok(outside),
            None => self.proxy.connect().map(|stream| self.link.connect(stream)),
        };
        let outside = match connected {
            Ok(outside) => outside,
            Err(error) => return self.fail("502 Bad Gateway", &error),
        };
        outside.set_nodelay(true)?;
        let mut to_proxy = ToProxy { stream: Some(&outside), link: &self.link };
        to_proxy.write_all(&request.head)?;

        // On another thread: the answer may come before the body is sent, or be what it waits for.
        let (done, outcome) = mpsc::sync_channel(1);
        let forwarder = self.clone();
        let from_proxy = outside.clone();
        let wants = request.wants;
        let respond = move || forwarder.respond(&from_proxy, wants, &done);
        gateway.threads.run(respond).ok_or(io::ErrorKind::OutOfMemory)?;
        request.body.copy(client, &mut to_proxy)?;
        if client.fill_buf()?.is_empty() {
            self.link.stop_sending();
        }
        let next = outcome.recv().map_err(io::Error::other)?;
        if next == Next::OtherProtocol {
            io::copy(client, &mut to_proxy)?;
            self.link.stop_sending();
            let _ = outside.shutdown(Shutdown::Write);
            // The other thread hangs up once the server has.
            let _ = outcome.recv();
        }
        Ok(next)
    }

    fn rewrite(&self, head: &[u8]) -> io::Result<Request> {
        Request::rewrite(head, &self.host, self.port, &self.proxy.authorization())
    }

    /// Answers in the proxy's place.
    fn fail(&self, status: &str, error: &io::Error) -> io::Result<Next> {
        let (host, port) = (&self.host, self.port);
        self.journal.note(format!("could not pass on a request to {host}:{port}: {error}"));
        (&self.link.inside).write_all(own_response(status, &error.to_string()).as_bytes())?;
        Ok(Next::Close)
    }
}
