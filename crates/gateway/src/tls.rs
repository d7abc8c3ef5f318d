//! Checking the server name in a TLS hello. One address often serves many sites, so the address
//! alone does not say which of them a connection is for.

use super::relay::read_more;
use std::net::TcpStream;
use stockade_policy::profile::Host;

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
/// hello. Fails, with the reason, if it does and the hello is for a name that is not allowed.
pub fn check_server_name(
    client: &TcpStream,
    first: &mut Vec<u8>,
    is_allowed: impl Fn(&Host) -> bool,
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
                let differs = |name: &&String| !name.parse().is_ok_and(|host| is_allowed(&host));
                let Some(other) = names.iter().find(differs) else { return Ok(()) };
                let shown = format!("{other:.256}");
                return Err(format!("the TLS server name is {shown:?}"));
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

/// Takes from `bytes` a vector whose length is given in its first `width` bytes.
fn vector<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = bytes.split_off(..width)?.iter().fold(0, |sum, &it| sum << 8 | usize::from(it));
    bytes.split_off(..length)
}

/// Reads a ClientHello as RFC 8446 lays it out, and its `server_name` as RFC 6066 does.
fn server_names(handshake: &[u8]) -> Option<Vec<String>> {
    const VERSION_AND_RANDOM: usize = 2 + 32;
    let mut hello = vector(&mut handshake.strip_prefix(&[CLIENT_HELLO])?, 3)?;
    hello.split_off(..VERSION_AND_RANDOM)?;
    // The session's id, the cipher suites and the compression methods.
    for width in [1, 2, 1] {
        vector(&mut hello, width)?;
    }
    let mut extensions = if hello.is_empty() { hello } else { vector(&mut hello, 2)? };
    let mut names = Vec::new();
    while !extensions.is_empty() {
        let kind = extensions.split_off(..2)?;
        let mut data = vector(&mut extensions, 2)?;
        if kind == [0, 0] {
            let mut list = vector(&mut data, 2).filter(|it| !it.is_empty() && data.is_empty())?;
            while let Some(_name_type) = list.split_off_first() {
                names.push(String::from_utf8_lossy(vector(&mut list, 2)?).into_owned());
            }
        }
    }
    hello.is_empty().then_some(names)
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
    fn every_name_is_seen_and_nothing_may_trail() {
        let name = |name: &str| [&[0], &*sized(name.as_bytes(), 2)].concat();
        let listing = |data: &[u8]| [&[0, 0], &*sized(data, 2)].concat();
        let read = |tail: &[u8]| {
            let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], tail].concat();
            server_names(&[&[CLIENT_HELLO], &*sized(&body, 3)].concat())
        };
        let (one, two) = (sized(&name("a"), 2), sized(&[name("b"), name("c")].concat(), 2));
        assert_eq!(read(&[]), Some(vec![]));
        assert_eq!(
            read(&sized(&[listing(&one), listing(&two)].concat(), 2)).unwrap(),
            ["a", "b", "c"]
        );
        for malformed in [
            [sized(&listing(&one), 2), listing(&two)].concat(),
            sized(&listing(&[&*one, &two].concat()), 2),
            sized(&listing(&[0, 0]), 2),
            sized(&listing(&one), 2)[..8].into(),
        ] {
            assert_eq!(read(&malformed), None, "{malformed:?}");
        }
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
