//! Checking that a request's head says one thing to everyone who reads it.

use base64::engine::{Engine, general_purpose::STANDARD_PAD_INDIFFERENT};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Uri, Version};
use percent_encoding::percent_decode_str;
use stockade_policy::Endpoint;
use stockade_policy::profile::Host;

/// Some servers obey these in place of the method, the path or the host.
const OVERRIDES: [&str; 7] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "x-forwarded-host",
    "x-host",
];
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "transfer-encoding",
    "upgrade",
];

/// The items of a header that is a list, in lower case.
pub fn items(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let values =
        headers.get_all(name).into_iter().flat_map(|it| it.as_bytes().split(|&byte| byte == b','));
    let items = values.map(|item| String::from_utf8_lossy(item.trim_ascii()).to_lowercase());
    items.filter(|item| !item.is_empty()).collect()
}

pub fn has_item(headers: &HeaderMap, name: HeaderName, item: &str) -> bool {
    items(headers, name).iter().any(|it| it == item)
}

/// Whether the body is framed in a way that is not undone here.
pub fn has_other_coding(headers: &HeaderMap) -> bool {
    items(headers, header::TRANSFER_ENCODING).iter().any(|it| it != "chunked")
}

/// Leaves the headers that are meant for the other end, but for those of a WebSocket's upgrade.
pub fn strip_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    for name in items(headers, header::CONNECTION).iter().map(String::as_str).chain(HOP_BY_HOP) {
        if !["host", "te"].contains(&name) {
            headers.remove(name);
        }
    }
    if is_upgrade {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// The user and password of a header's value, if it is for Basic authentication.
pub fn basic_login(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, token) = value.split_at_checked("basic ".len())?;
    let token = scheme.eq_ignore_ascii_case(b"basic ").then_some(token.trim_ascii())?;
    STANDARD_PAD_INDIFFERENT.decode(token).ok()
}

/// Why the request cannot be passed on to `to`, if it cannot.
pub fn objection(head: &Parts, to: &Endpoint, is_restricted: bool) -> Option<String> {
    let hosts = head.headers.get_all(header::HOST).into_iter();
    let hosts = hosts
        .map(|it| it.to_str().unwrap_or("?"))
        .chain(head.uri.authority().map(|it| it.as_str()));
    for named in hosts {
        let is_same = |(host, port): (Host, u16)| {
            // Some clients leave out the port.
            (host == to.host || host.is_loopback() && to.host.is_loopback()) && port == to.port
        };
        if !Host::with_port(named, to.port).is_ok_and(is_same) {
            return Some("it names another host than its connection is to, or a user".into());
        }
    }
    if head.uri.scheme_str().is_some_and(|it| it != if to.is_tls { "https" } else { "http" }) {
        return Some("its URL has another scheme than its connection".into());
    }
    if has_other_coding(&head.headers) {
        return Some("it has a transfer coding other than chunked".into());
    }
    if !is_restricted {
        return None;
    }
    let keys = head
        .uri
        .query()
        .unwrap_or_default()
        .split(['&', ';'])
        .filter_map(|it| it.split('=').next());
    let mut keys = keys.map(|key| percent_decode_str(key).decode_utf8_lossy());
    if keys.any(|key| key == "_method") {
        return Some("_method could make it another request than was judged".into());
    }
    // To CGI and its heirs, an underscore is a hyphen.
    let name =
        head.headers.keys().find(|name| OVERRIDES.contains(&&*name.as_str().replace('_', "-")))?;
    Some(format!("{name} could make it another request than was judged"))
}

/// Makes the head fit to send. Its length is stated again from the body that is really sent.
pub fn prepare(head: &mut Parts, to: &Endpoint, is_upgrade: bool) -> Result<(), crate::Error> {
    let headers = &mut head.headers;
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    strip_hop_by_hop(headers, is_upgrade);
    for name in ["expect", "trailer", "http2-settings"] {
        headers.remove(name);
    }
    // They would compress frames, which could then not be searched.
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    if is_chunked {
        headers.remove(header::CONTENT_LENGTH);
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if head.version != Version::HTTP_2 {
        let given = headers.get(header::HOST).cloned();
        headers.insert(header::HOST, given.map_or_else(|| to.authority().try_into(), Ok)?);
        if head.uri.authority().is_some() {
            head.uri = head.uri.path_and_query().cloned().map_or(Uri::from_static("/"), Uri::from);
        }
    }
    Ok(())
}
