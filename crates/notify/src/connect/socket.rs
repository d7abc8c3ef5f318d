//! Making the caller's sockets, and getting hold of the one that it is connecting.

use super::{Caller, Notifier, errno};
use crate::sys::{Response, Slot, tie_to_loopback};
use crate::table::SOCK_TYPE_MASK;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use stockade_jail::sys::path_of;
use stockade_policy::plan::linux::Intercept;

const MAX_UNUSED: usize = 256;

/// Docker forbids `pidfd_getfd`, so there a copy is kept of each socket that we make, with
/// its inode number. Only until its first use: after that, a copy would keep it from closing.
#[derive(Default)]
pub(crate) struct Unused(VecDeque<(u64, OwnedFd)>);

impl Unused {
    pub(super) fn keep(&mut self, socket: &OwnedFd) -> Result<()> {
        self.0.truncate(MAX_UNUSED - 1);
        self.0.push_front((rustix::fs::fstat(socket)?.st_ino, socket.try_clone().map_err(errno)?));
        Ok(())
    }

    /// The socket that is the call's first argument.
    pub(crate) fn take(&mut self, caller: &Caller) -> Option<OwnedFd> {
        if self.0.is_empty() {
            return None;
        }
        let fd = caller.call.arguments[0] as i32;
        let inode = rustix::fs::stat(caller.proc(format_args!("fd/{fd}"))).ok()?.st_ino;
        let index = self.0.iter().position(|(kept, _)| *kept == inode)?;
        self.0.remove(index).map(|(_, socket)| socket)
    }
}

/// No process has this descriptor, so only the permission is tried.
pub(super) fn cannot_copy_from(caller: &Caller) -> bool {
    is_forbidden(&caller.get_fd(i32::MAX))
}

fn is_forbidden(copied: &Result<OwnedFd>) -> bool {
    matches!(copied, Err(Errno::PERM | Errno::NOSYS))
}

impl Notifier {
    /// For `bind` and `listen`.
    pub(crate) fn remember_socket(&mut self, caller: &Caller) -> Response {
        self.sockets.unused.take(caller);
        self.sockets.own.remember(caller, caller.call.arguments[0] as i32);
        Response::Continue
    }

    /// Beside a protected path, only the supervisor can make a socket's file.
    pub(super) fn bind_file(&mut self, caller: &Caller, path: &Path) -> Result<Response> {
        let name = self.locate_path(&caller.join(libc::AT_FDCWD, path)?, false);
        let Some(name) = name.filter(|it| it.is_beside() && self.intercepts(Intercept::WRITES))
        else {
            return Ok(self.remember_socket(caller));
        };
        let socket = self.socket_of(caller, None)?;
        let (dir, file) = name.split()?;
        // The file gets the socket's mode.
        rustix::fs::fchmod(&socket, self.umasks.apply(caller, 0o777)?)?;
        let address = SocketAddrUnix::new(Path::new(&path_of(&dir)).join(file))?;
        self.journal.on_behalf(|| rustix::net::bind(&socket, &address))?;
        self.remember_socket(caller);
        Ok(Response::Return(Ok(())))
    }

    /// For `socket`.
    pub(crate) fn make_socket(&mut self, caller: &Caller) -> Result<Response> {
        let [family, kind, ..] = caller.call.arguments;
        if kind as i32 & SOCK_TYPE_MASK == libc::SOCK_DGRAM {
            return self.make_datagram_socket(caller);
        }
        let flags = SocketFlags::from_bits_truncate(kind as u32);
        let fd =
            self.new_socket(AddressFamily::from_raw(family as u16), SocketType::STREAM, flags)?;
        // `bind` is a use, and is only seen with this rule.
        if self.intercepts(Intercept::UNIX) && cannot_copy_from(caller) {
            self.sockets.unused.keep(&fd)?;
        }
        Ok(Response::Descriptor { fd, close_on_exec: flags.contains(SocketFlags::CLOEXEC) })
    }

    /// In the host's network, a server of the command's must not be reachable from other machines.
    pub(super) fn new_socket(
        &self,
        family: AddressFamily,
        kind: SocketType,
        flags: SocketFlags,
    ) -> Result<OwnedFd> {
        let socket = self.jail.socket(family, kind, 0)?;
        rustix::io::ioctl_fionbio(&socket, flags.contains(SocketFlags::NONBLOCK))?;
        if self.intercepts(Intercept::IP) && family != AddressFamily::UNIX {
            tie_to_loopback(socket.as_fd())?;
        }
        Ok(socket)
    }

    /// The socket that the caller is connecting. If it is not `held` and cannot be copied, a new
    /// one takes its place, without the options that had been set on it.
    pub(super) fn socket_of(&self, caller: &Caller, held: Option<OwnedFd>) -> Result<OwnedFd> {
        let fd = caller.call.arguments[0] as i32;
        if fd < 0 {
            return Err(Errno::BADF);
        }
        let copied = held.map_or_else(|| caller.get_fd(fd), Ok);
        if !is_forbidden(&copied) {
            return copied;
        }
        let mut protocol = [0; 32];
        let length = rustix::fs::getxattr(
            caller.proc(format_args!("fd/{fd}")),
            "system.sockprotoname",
            &mut protocol,
        )
        .map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { Errno::NOTSOCK })?;
        let (family, kind) = match &protocol[..length] {
            b"TCP\0" => (AddressFamily::INET, SocketType::STREAM),
            b"TCPv6\0" => (AddressFamily::INET6, SocketType::STREAM),
            b"UDP\0" => (AddressFamily::INET, SocketType::DGRAM),
            b"UDPv6\0" => (AddressFamily::INET6, SocketType::DGRAM),
            b"UNIX-STREAM\0" => (AddressFamily::UNIX, SocketType::STREAM),
            b"UNIX\0" => (AddressFamily::UNIX, SocketType::SEQPACKET),
            _ => return Err(Errno::ACCESS),
        };
        let flags =
            SocketFlags::from_bits_truncate(caller.field(&format!("fdinfo/{fd}"), "flags:", 8)?);
        let socket = self.new_socket(family, kind, flags)?;
        self.listener.add_fd(
            &caller.call,
            socket.as_fd(),
            Slot::Replacing(fd),
            flags.contains(SocketFlags::CLOEXEC),
        )?;
        Ok(socket)
    }
}
