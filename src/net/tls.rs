//! Checking the server name in a TLS hello. One address often serves many sites, so the address
//! alone does not say which of them a connection is for.

use super::relay::read_more;
use crate::profile::Host;
use std::net::TcpStream;
use tls_parser::{
    TlsExtension, TlsMessage, TlsMessageHandshake, parse_tls_client_hello_extension,
    parse_tls_message_handshake,
};

const MAX_HELLO: usize = 32 << 10;
const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: u8 = 1;

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Incomplete,
    NotTls,
    Malformed,
    /// Every server name in the hello.
    Hello(Vec<String>),
}

/// Reads from `client` into `first` until it is known whether the connection begins with a TLS
/// hello. Fails, with the reason, if it does and the hello is not for `allowed`.
pub fn check_server_name(
    client: &TcpStream,
    first: &mut Vec<u8>,
    allowed: &str,
) -> Result<(), String> {
    loop {
        match classify(first) {
            Opening::NotTls => return Ok(()),
            Opening::Incomplete if read_more(client, first, MAX_HELLO) => {}
            Opening::Incomplete if first.len() <= 5 => return Ok(()),
            Opening::Incomplete | Opening::Malformed => {
                return Err("the TLS hello is malformed".into());
            }
            Opening::Hello(names) => {
                let differs = |name: &&String| name.parse() != Ok(Host::Name(allowed.into()));
                let other = names.iter().find(differs).map(|name| format!("{name:.256}"));
                return other
                    .map_or(Ok(()), |name| Err(format!("the TLS server name is {name:?}")));
            }
        }
    }
}

pub fn classify(mut bytes: &[u8]) -> Opening {
    match *bytes {
        [] | [20..=23] => return Opening::Incomplete,
        // Some servers skip other records before the hello, and some take any version.
        [20..=23, 3, ..] | [HANDSHAKE, _, _, _, _, CLIENT_HELLO, ..] => {}
        [HANDSHAKE, ..] if bytes.len() < 6 => return Opening::Incomplete,
        _ => return Opening::NotTls,
    }
    // A hello may be cut into any number of records.
    let mut handshake = Vec::new();
    while let Some((&[kind, _, _, high, low], rest)) = bytes.split_first_chunk() {
        let Some((fragment, rest)) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())
        else {
            break;
        };
        if kind != HANDSHAKE || fragment.is_empty() {
            return Opening::Malformed;
        }
        handshake.extend(fragment);
        bytes = rest;
        if let [_, a, b, c, ref body @ ..] = handshake[..]
            && body.len() >= u32::from_be_bytes([0, a, b, c]) as usize
        {
            return server_names(&handshake).map_or(Opening::Malformed, Opening::Hello);
        }
    }
    Opening::Incomplete
}

fn server_names(handshake: &[u8]) -> Option<Vec<String>> {
    let (_, message) = parse_tls_message_handshake(handshake).ok()?;
    let TlsMessage::Handshake(TlsMessageHandshake::ClientHello(hello)) = message else {
        return None;
    };
    let (mut extensions, mut names) = (hello.ext.unwrap_or_default(), Vec::new());
    // Only the server name is looked into, so that an extension newer than the parser does no harm.
    while let Some((&[kind_high, kind_low, high, low], _)) = extensions.split_first_chunk() {
        let (extension, rest) =
            extensions.split_at_checked(4 + usize::from(u16::from_be_bytes([high, low])))?;
        if [kind_high, kind_low] == [0, 0] {
            let (_, TlsExtension::SNI(listed)) =
                parse_tls_client_hello_extension(extension).ok()?
            else {
                return None;
            };
            listed.first()?;
            names.extend(listed.iter().map(|(_, name)| String::from_utf8_lossy(name).into_owned()));
        }
        extensions = rest;
    }
    extensions.is_empty().then_some(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sized(body: &[u8], width: usize) -> Vec<u8> {
        [&body.len().to_be_bytes()[8 - width..], body].concat()
    }

    fn hello(name: &str, record_size: usize) -> Vec<u8> {
        let list = sized(&[&[0], &*sized(name.as_bytes(), 2)].concat(), 2);
        let extensions = sized(&[&[0xfe, 0x0d, 0, 1, 9, 0, 0], &*sized(&list, 2)].concat(), 2);
        let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], &extensions].concat();
        let handshake = [&[CLIENT_HELLO], &*sized(&body, 3)].concat();
        handshake
            .chunks(record_size)
            .flat_map(|it| [&[HANDSHAKE, 3, 1], &*sized(it, 2)].concat())
            .collect()
    }

    #[test]
    fn the_name_is_found_however_the_hello_is_cut() {
        for record_size in [1, 3, 50, 1000] {
            let hello = hello("example.com", record_size);
            assert_eq!(classify(&hello), Opening::Hello(vec!["example.com".into()]));
            assert!((0..hello.len()).all(|end| classify(&hello[..end]) == Opening::Incomplete));
        }
    }

    #[test]
    fn a_hello_cannot_hide_behind_another_record_or_version() {
        let mut hello = hello("example.com", 1000);
        assert_eq!(classify(&[&[21, 3, 3, 0, 2, 1, 90], &*hello].concat()), Opening::Malformed);
        hello[1] = 0;
        assert_eq!(classify(&hello), Opening::Hello(vec!["example.com".into()]));
    }

    #[test]
    fn other_protocols_pass_at_their_first_byte() {
        for opening in [&b"G"[..], b"SSH-2.0-", b"\0\0\0\x08", b"\x16\0\0\0\x03SELECT"] {
            assert_eq!(classify(opening), Opening::NotTls);
        }
    }

    #[test]
    fn damaged_hellos_never_panic() {
        let mut random = fastrand::Rng::with_seed(2);
        let malformed = (0..20_000).filter(|_| {
            let mut hello = hello("example.com", random.usize(1..100));
            let at = random.usize(..hello.len());
            hello[at] = random.u8(..);
            classify(&hello) == Opening::Malformed
        });
        assert!(malformed.count() > 1000);
    }
}
