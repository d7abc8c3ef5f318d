//! The client's side of SOCKS5 (RFC 1928), with a user name and password (RFC 1929).

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream};
use stockade_policy::profile::Host;

pub(crate) struct Login {
    pub user: Vec<u8>,
    pub password: Vec<u8>,
}

const VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const PASSWORD_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

fn failure(what: &str) -> io::Error {
    io::Error::other(format!("the upstream SOCKS5 proxy {what}"))
}

fn read<const N: usize>(mut proxy: &TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    proxy.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn push_with_length(message: &mut Vec<u8>, field: &[u8]) -> io::Result<()> {
    let length = u8::try_from(field.len());
    message.push(length.map_err(|_| failure("takes no user name or password over 255 bytes"))?);
    message.extend(field);
    Ok(())
}

fn log_in(mut proxy: &TcpStream, login: Option<&Login>) -> io::Result<()> {
    match login {
        Some(_) => proxy.write_all(&[VERSION, 2, NO_LOGIN, PASSWORD])?,
        None => proxy.write_all(&[VERSION, 1, NO_LOGIN])?,
    }
    match (read(proxy)?, login) {
        ([VERSION, NO_LOGIN], _) => Ok(()),
        ([VERSION, PASSWORD], Some(login)) => {
            let mut message = vec![PASSWORD_VERSION];
            push_with_length(&mut message, &login.user)?;
            push_with_length(&mut message, &login.password)?;
            proxy.write_all(&message)?;
            match read(proxy)? {
                [_, 0] => Ok(()),
                _ => Err(failure("refused the user name and password")),
            }
        }
        ([VERSION, _], _) => Err(failure("wants a login that its URL does not give")),
        _ => Err(failure("does not speak SOCKS5")),
    }
}

/// Makes `proxy`, a new connection, lead to `host`.
pub(crate) fn connect(
    mut proxy: &TcpStream,
    login: Option<&Login>,
    host: &Host,
    port: u16,
) -> io::Result<()> {
    log_in(proxy, login)?;
    let mut request = vec![VERSION, CONNECT, 0];
    match host {
        Host::Address(IpAddr::V4(address)) => {
            request.push(IPV4);
            request.extend(address.octets());
        }
        Host::Address(IpAddr::V6(address)) => {
            request.push(IPV6);
            request.extend(address.octets());
        }
        Host::Name(name) => {
            request.push(NAME);
            push_with_length(&mut request, name.as_bytes())?;
        }
    }
    request.extend(port.to_be_bytes());
    proxy.write_all(&request)?;

    let address_length = match read(proxy)? {
        [VERSION, 0, _, IPV4] => 4,
        [VERSION, 0, _, IPV6] => 16,
        [VERSION, 0, _, NAME] => read::<1>(proxy)?[0].into(),
        [VERSION, 2, ..] => return Err(failure("does not allow it")),
        [VERSION, 3 | 4, ..] => return Err(failure("cannot reach it")),
        [VERSION, 5, ..] => return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED)),
        [_, code, ..] => return Err(failure(&format!("answered {code}"))),
    };
    // The proxy's own address and port come before the server's first byte.
    proxy.read_exact(&mut vec![0; address_length + 2])
}
