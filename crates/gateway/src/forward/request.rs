//! Rewriting a client's request for the caller's proxy.

use crate::message::{self, Body, MAX_HEADERS, has_item, malformed};
use std::io;
use stockade_policy::profile::Host;

pub(crate) struct Request {
    pub head: Vec<u8>,
    pub body: Body,
    pub wants: Wants,
}

/// What a request says about its response.
#[derive(Clone, Copy)]
pub(crate) struct Wants {
    pub head_only: bool,
    pub keep_alive: bool,
    pub upgrade: bool,
    /// It waits for `100 Continue` before it sends its body.
    pub go_ahead: bool,
}

impl Request {
    /// `authorization` is the header line for the proxy, or empty.
    pub(crate) fn rewrite(
        received: &[u8],
        host: &Host,
        port: u16,
        authorization: &str,
    ) -> io::Result<Self> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        request.parse(received).map_err(malformed)?;
        let (Some(method), Some(target), Some(version)) =
            (request.method, request.path, request.version)
        else {
            return Err(malformed("the request is cut short"));
        };
        let is = |name: &str| method.eq_ignore_ascii_case(name);
        // The answer to TRACE is the request, with the proxy's credentials in it.
        if is("CONNECT") || !authorization.is_empty() && (is("TRACE") || is("TRACK")) {
            return Err(malformed(format!("{method} is not sent to the upstream proxy")));
        }
        let body = Body::of(request.headers)?;
        if body == Body::Chunked && version == 0 {
            return Err(malformed("HTTP/1.0 has no chunks"));
        }
        let wants = Wants {
            head_only: method == "HEAD",
            keep_alive: version == 1 && !has_item(request.headers, "connection", "close"),
            // HTTP/2 could name other hosts to the proxy itself.
            upgrade: matches!(body, Body::Absent | Body::Length(0))
                && message::items(request.headers, "upgrade") == ["websocket"],
            go_ahead: has_item(request.headers, "expect", "100-continue"),
        };

        let path = path_of(target, host, port)?;
        let authority = if port == 80 { host.to_string() } else { format!("{host}:{port}") };
        let line = format!("{method} http://{authority}{path} HTTP/1.{version}");
        let mut head = format!("{line}\r\nHost: {authority}\r\n{authorization}").into_bytes();
        message::write_end_to_end(&mut head, request.headers);
        body.write_header(&mut head);
        if wants.upgrade {
            message::write_upgrade(&mut head, request.headers);
        } else {
            head.extend(b"Connection: close\r\n");
        }
        head.extend(b"\r\n");
        Ok(Self { head, body, wants })
    }
}

/// What follows the host in the URL. It starts with a slash, so it cannot become part of the host.
fn path_of<'a>(target: &'a str, host: &Host, port: u16) -> io::Result<&'a str> {
    if target.starts_with('/') {
        return Ok(target);
    }
    if target == "*" {
        return Ok("");
    }
    let url = target.strip_prefix("http://").unwrap_or_default();
    let (authority, path) = url.find('/').map_or((url, "/"), |slash| url.split_at(slash));
    if Host::with_port(authority, 80) != Ok((host.clone(), port)) {
        return Err(malformed(format!("this connection leads only to {host}:{port}")));
    }
    Ok(path)
}
