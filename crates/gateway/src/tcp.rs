//! Connecting to the first of several addresses that answers.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
/// For the first try at one of several addresses, so that a dead IPv6 route costs little.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = None;
    let mut slow = None;
    for (index, address) in addresses.iter().enumerate() {
        let is_only_hope = index + 1 == addresses.len() && slow.is_none();
        let timeout = if is_only_hope { TIMEOUT } else { BRIEF_TIMEOUT };
        match TcpStream::connect_timeout(address, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) if error.kind() == io::ErrorKind::TimedOut && !is_only_hope => {
                slow.get_or_insert(address);
            }
            Err(error) => {
                failure.get_or_insert(error);
            }
        }
    }
    match slow {
        Some(address) => TcpStream::connect_timeout(address, TIMEOUT),
        None => Err(failure.unwrap_or(io::ErrorKind::NotFound.into())),
    }
}
