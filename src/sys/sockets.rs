//! Socket calls that rustix lacks.

use super::check;
use rustix::io::Result;
use std::ffi::CStr;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

fn configure(
    socket: BorrowedFd,
    request: libc::c_ulong,
    interface: &CStr,
    value: &[u8],
) -> Result<()> {
    // `struct ifreq`: a name, then a union.
    let mut ifreq = [0u8; size_of::<libc::ifreq>()];
    ifreq[..interface.count_bytes()].copy_from_slice(interface.to_bytes());
    ifreq[libc::IFNAMSIZ..][..value.len()].copy_from_slice(value);
    // SAFETY: the requests used here read one ifreq.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request as libc::Ioctl, ifreq.as_mut_ptr()) })
        .map(drop)
}

pub fn bring_up_loopback(socket: BorrowedFd) -> Result<()> {
    configure(socket, libc::SIOCSIFFLAGS, c"lo", &(libc::IFF_UP as i16).to_ne_bytes())
}

pub fn add_loopback_address(socket: BorrowedFd, address: Ipv4Addr) -> Result<()> {
    let ([low, high], [a, b, c, d]) = ((libc::AF_INET as u16).to_ne_bytes(), address.octets());
    configure(socket, libc::SIOCSIFADDR, c"lo:1", &[low, high, 0, 0, a, b, c, d])
}

/// connect(2) to an address exactly as a process gave it.
pub fn connect_raw(socket: BorrowedFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel copies `address.len()` bytes and checks them itself.
    check(unsafe {
        libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32)
    })
    .map(drop)
}

/// Ties `socket` to the loopback interface. Undoing that takes CAP_NET_RAW.
pub fn tie_to_loopback(socket: BorrowedFd) -> Result<()> {
    // SAFETY: the value is three bytes, the length given.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_BINDTODEVICE,
            c"lo".as_ptr().cast(),
            3,
        )
    })
    .map(drop)
}

/// How many bytes `socket` has been given that its peer has not yet acknowledged.
pub fn unsent(socket: impl AsFd) -> Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int.
    check(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) })?;
    Ok(bytes as u64)
}
