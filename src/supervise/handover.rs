//! What to do with a descriptor that the caller gives as a standard stream. A descriptor can do
//! more than carry bytes one way, so the command holds it only if the rest is harmless or walled off.

use super::input::InputKind;
use rustix::fs::{FileType, Stat};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use stockade_policy::{Access, Policy};

pub enum Handover {
    Direct,
    /// Direct, and the supervisor refuses changes to its mode, owner, times and attributes.
    Guarded,
    /// Direct, since the command may need to seek in it. Its metadata is put back at the end.
    WritableFile,
    /// The sandbox's private terminal takes its place.
    Terminal,
    /// The sandbox's own `/dev/null` does.
    Null,
    /// The command gets one end of a private pipe or socket pair.
    RelayInput(InputKind),
    RelayOutput,
}

/// Where the descriptor is going.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub policy: &'a Policy,
    pub is_input: bool,
    /// The sandbox was built before its streams were known, so Landlock has no rule for them.
    pub is_for_session: bool,
    /// All that the command writes is counted or scrubbed.
    pub filters_output: bool,
}

pub fn has_own_null(policy: &Policy) -> bool {
    policy.files.rules.get(Path::new("/dev/null")).is_some_and(|rule| rule.access == Access::Device)
}

pub fn decide(fd: &OwnedFd, stat: &Stat, slot: Slot) -> io::Result<Handover> {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Err(io::Error::other("a directory would lead out of the sandbox")),
        FileType::CharacterDevice if rustix::termios::isatty(fd) => Ok(Handover::Terminal),
        FileType::CharacterDevice
            if has_own_null(slot.policy)
                && rustix::fs::stat("/dev/null")?.st_rdev == stat.st_rdev =>
        {
            Ok(Handover::Null)
        }
        #[cfg(target_os = "linux")]
        kind => linux::decide(fd, stat, kind, slot),
        // Seatbelt judges each use of a descriptor, wherever it came from.
        #[cfg(not(target_os = "linux"))]
        _ => Ok(Handover::Direct),
    }
}

#[cfg(target_os = "linux")]
mod linux {
    use super::*;
    use crate::supervise::input::is_ready;
    use rustix::event::PollFlags;
    use rustix::fs::{OFlags, SealFlags};
    use rustix::net::{AddressFamily, SocketType, sockopt};
    use stockade_policy::plan::linux::{ABI_TRUNCATE, Host};
    use stockade_policy::profile::Guarantee;

    pub fn decide(fd: &OwnedFd, stat: &Stat, kind: FileType, slot: Slot) -> io::Result<Handover> {
        let flags = rustix::fs::fcntl_getfl(fd)?;
        match kind {
            _ if flags.contains(OFlags::PATH) => {
                Err(io::Error::other("one was opened with O_PATH, and so carries no data"))
            }
            // Through /proc/self/fd, either end of a pipe can be opened as the other, and Landlock
            // does not judge that. Under `curl | sh` the command could write the shell's next line.
            FileType::Fifo if slot.is_input => Ok(Handover::RelayInput(InputKind::Pipe)),
            FileType::Fifo => Ok(Handover::RelayOutput),
            FileType::Socket => socket(fd, slot),
            FileType::RegularFile => file(fd, stat, flags, slot),
            FileType::CharacterDevice | FileType::BlockDevice => Ok(Handover::Guarded),
            _ => Err(io::Error::other("one is not a file, a pipe, a socket or a device")),
        }
    }

    /// A socket stays in the network that it was made in, and most can be turned to a new peer.
    fn socket(fd: &OwnedFd, slot: Slot) -> io::Result<Handover> {
        let family = sockopt::socket_domain(fd)?;
        let kind = sockopt::socket_type(fd)?;
        let is_internet = [AddressFamily::INET, AddressFamily::INET6].contains(&family);
        if is_internet && slot.policy.waives(Guarantee::Network) && !slot.filters_output {
            return Ok(Handover::Direct);
        }
        let has_peer = family != AddressFamily::NETLINK && rustix::net::getpeername(fd).is_ok();
        // A connection that its peer has reset has no peer any more, but may still hold data.
        let was_connected =
            is_internet && kind == SocketType::STREAM && is_ready(fd, PollFlags::RDHUP);
        if !has_peer && !was_connected {
            return Err(io::Error::other(
                "one is a socket with no peer, which would lead out of the sandbox; connect it \
                 first, or have the command listen and use --publish",
            ));
        }
        let is_tied_to_peer = family == AddressFamily::UNIX && kind != SocketType::DGRAM;
        Ok(match kind {
            _ if is_tied_to_peer && !slot.filters_output => Handover::Direct,
            _ if !slot.is_input => Handover::RelayOutput,
            SocketType::STREAM => Handover::RelayInput(InputKind::Stream),
            _ => Handover::RelayInput(InputKind::Datagrams),
        })
    }

    fn file(fd: &OwnedFd, stat: &Stat, flags: OFlags, slot: Slot) -> io::Result<Handover> {
        let path = std::fs::read_link(stockade_jail::sys::path_of(fd))?;
        if path.is_relative() {
            return Err(io::Error::other("one is a handle on a process or a namespace"));
        }
        let files = &slot.policy.files;
        let has_name = stat.st_nlink > 0;
        if has_name && files.is_writable(&path) && !slot.policy.is_staged {
            return Ok(Handover::Direct);
        }
        let is_writable = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        // Whoever can write to a file can empty it, even one that was opened to be appended to.
        let has_more_to_lose = stat.st_size > 0 || flags.contains(OFlags::APPEND);
        if is_writable && !has_name {
            return Ok(Handover::Direct);
        }
        if is_writable && (slot.is_input || !has_more_to_lose) {
            return Ok(Handover::WritableFile);
        }
        if !slot.is_input {
            return Ok(Handover::RelayOutput);
        }
        // /dev/stdin leads past the sandbox's mounts, to where only Landlock holds.
        let can_be_reopened = Host::current().landlock < ABI_TRUNCATE
            || files.writable_roots().any(|root| path.starts_with(root));
        Ok(match rustix::fs::fcntl_get_seals(fd) {
            Ok(seals) if seals.contains(SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW) => {
                Handover::Direct
            }
            // Landlock does not judge a memfd.
            Ok(_) if !has_name => Handover::RelayInput(InputKind::File),
            _ if can_be_reopened || has_name && slot.is_for_session => {
                Handover::RelayInput(InputKind::File)
            }
            _ if has_name => Handover::Guarded,
            _ => Handover::Direct,
        })
    }
}
