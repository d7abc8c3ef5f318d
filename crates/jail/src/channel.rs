//! Fixed-size messages, with descriptors, between the supervisor and a sandbox's init.
//! Nothing here allocates.

use rustix::io::{Errno, IoSlice, IoSliceMut, Result, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Serialize, de::DeserializeOwned};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

const FRAME: usize = 96;
pub const MAX_DESCRIPTORS: usize = 7;
pub type Descriptors = [Option<OwnedFd>; MAX_DESCRIPTORS];

#[cfg(target_os = "linux")]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::NOSIGNAL, RecvFlags::CMSG_CLOEXEC);
#[cfg(not(target_os = "linux"))]
const FLAGS: (SendFlags, RecvFlags) = (SendFlags::empty(), RecvFlags::empty());

/// Sends `message`, then `body`. An absent descriptor is absent at the same place on arrival.
pub fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    fds: &[Option<BorrowedFd>],
    body: &[u8],
) -> Result<()> {
    let mut frame = [0; FRAME];
    postcard::to_slice(message, &mut frame[1..]).map_err(|_| Errno::MSGSIZE)?;
    // The first byte says which places have a descriptor.
    let mut present = [socket.as_fd(); MAX_DESCRIPTORS];
    let mut count = 0;
    for (place, fd) in fds.iter().enumerate() {
        if let Some(fd) = fd {
            present[count] = *fd;
            count += 1;
            frame[0] |= 1 << place;
        }
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if count > 0 {
        control.push(SendAncillaryMessage::ScmRights(&present[..count]));
    }
    let mut parts = &mut [IoSlice::new(&frame), IoSlice::new(body)][..];
    while !parts.is_empty() {
        let sent = retry_on_intr(|| sendmsg(&socket, parts, &mut control, FLAGS.0))?;
        IoSlice::advance_slices(&mut parts, sent);
        control.clear();
    }
    Ok(())
}

/// The next message. Fails with EPIPE once the other end has closed.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> Result<(T, Descriptors)> {
    let mut frame = [0; FRAME];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let receive = || recvmsg(&socket, &mut [IoSliceMut::new(&mut frame)], &mut control, FLAGS.1);
    let received = retry_on_intr(receive)?.bytes;
    if received == 0 {
        return Err(Errno::PIPE);
    }
    let mut fds = Descriptors::default();
    let mut places = (0..MAX_DESCRIPTORS).filter(|place| frame[0] & 1 << place != 0);
    if let Some(RecvAncillaryMessage::ScmRights(arrived)) = control.drain().next() {
        for (fd, place) in arrived.zip(&mut places) {
            fds[place] = Some(fd);
        }
    }
    if places.next().is_some() {
        return Err(Errno::MFILE);
    }
    receive_body(&socket, &mut frame[received..])?;
    Ok((postcard::from_bytes(&frame[1..]).map_err(|_| Errno::PROTO)?, fds))
}

pub fn receive_body(socket: impl AsFd, mut body: &mut [u8]) -> Result<()> {
    while !body.is_empty() {
        match retry_on_intr(|| rustix::io::read(&socket, &mut *body))? {
            0 => return Err(Errno::PIPE),
            count => body = &mut body[count..],
        }
    }
    Ok(())
}
