//! Listing the unix sockets of a sandbox's network namespace, through netlink.

use crate::jail::Jail;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType};
use std::io;

/// From linux/sock_diag.h and linux/unix_diag.h.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
pub const LISTENING: u32 = 1 << 10;
pub const ANY_STATE: u32 = u32::MAX;

#[derive(Debug, Clone, Copy)]
pub enum Attribute {
    Name = 0,
    /// The inode and device of the file that it is bound to.
    File = 1,
    /// The bytes waiting to be read, and those sent that have not been read.
    Queues = 4,
}

/// The inode number and the value of `attribute` for each socket in `states` that has one.
pub fn list(jail: &Jail, states: u32, attribute: Attribute) -> io::Result<Vec<(u64, Vec<u8>)>> {
    let protocol = libc::NETLINK_SOCK_DIAG as u32;
    let netlink = jail.socket(AddressFamily::NETLINK, SocketType::DGRAM, protocol)?;
    let kind =
        u32::from(SOCK_DIAG_BY_FAMILY) | ((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u32) << 16;
    // A `struct nlmsghdr` of 40 bytes in all, and then a `struct unix_diag_req`.
    let request = [40, kind, 0, 0, libc::AF_UNIX as u32, states, 0, 1 << attribute as u32, 0, 0];
    rustix::net::send(&netlink, request.map(u32::to_le_bytes).as_flattened(), SendFlags::empty())?;
    let mut buffer = vec![0; 32 << 10];
    let mut found = Vec::new();
    loop {
        let (length, _) = rustix::net::recv(&netlink, &mut buffer[..], RecvFlags::empty())?;
        for (kind, message) in records::<4>(&buffer[..length]) {
            if i32::from(kind) == libc::NLMSG_DONE {
                return Ok(found);
            }
            let (SOCK_DIAG_BY_FAMILY, Some(&[a, b, c, d]), Some(attributes)) =
                (kind, message.get(20..24), message.get(32..))
            else {
                return Err(io::Error::other("the kernel has no unix_diag"));
            };
            if let Some((_, value)) = records::<2>(attributes).find(|it| it.0 == attribute as u16) {
                found.push((u32::from_le_bytes([a, b, c, d]).into(), value[4..].to_vec()));
            }
        }
    }
}

/// Netlink's records: a length of `WIDTH` bytes, a type of two, and padding to four.
fn records<const WIDTH: usize>(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length =
            bytes.get(..WIDTH)?.iter().rfold(0, |length, &byte| length << 8 | usize::from(byte));
        let record = bytes.get(..length)?;
        let kind = u16::from_le_bytes(*record.get(WIDTH..)?.first_chunk()?);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, record))
    })
}
