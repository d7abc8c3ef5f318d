//! Telling the sandbox's own listening sockets from the host's.

use super::caller::Caller;
use rustix::fs::{AtFlags, StatxFlags};
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::OnceLock;
use stockade_jail::unix_diag::{self, Attribute};
use stockade_jail::{Jail, procfs};

const MAX_REMEMBERED: usize = 1 << 18;

/// Who listens on a TCP port.
pub(crate) enum PortOwner {
    Nobody,
    Sandbox,
    /// At least one of the listeners is not the sandbox's.
    Host,
}

/// The inode numbers of the sockets that the sandbox has bound or listened on.
#[derive(Default)]
pub(crate) struct OwnSockets(HashSet<u64>);

impl OwnSockets {
    pub(crate) fn remember(&mut self, caller: &Caller, fd: i32) {
        let stat = rustix::fs::stat(caller.proc(format_args!("fd/{fd}")))
            .or_else(|_| rustix::fs::fstat(caller.get_fd(fd)?));
        // A file's inode number could be made to equal that of a socket of the host's.
        let socket = stat.ok().filter(|stat| Some(stat.st_dev) == socket_device());
        if self.0.len() < MAX_REMEMBERED {
            self.0.extend(socket.map(|stat| stat.st_ino));
        }
    }

    pub(crate) fn port_owner(&self, port: u16) -> PortOwner {
        let listeners = tcp_listeners("/proc/net", port);
        if listeners.is_empty() {
            PortOwner::Nobody
        } else if listeners.iter().all(|inode| self.0.contains(inode)) {
            PortOwner::Sandbox
        } else {
            PortOwner::Host
        }
    }

    /// Whether the sandbox listens on the abstract `name`, which starts with its NUL.
    pub(crate) fn owns_name(&self, jail: &Jail, name: &[u8]) -> bool {
        self.listeners_with(jail, Attribute::Name, name).unwrap_or(false)
    }

    /// Whether the sandbox listens on the socket file `file`.
    pub(crate) fn owns_file(&self, jail: &Jail, caller: &Caller, file: &OwnedFd) -> bool {
        let Some(identity) = diag_identity(caller, file) else { return false };
        self.listeners_with(jail, Attribute::File, &identity).unwrap_or(false)
    }

    /// Whether some unix listener has this attribute, and all that have it are the sandbox's.
    fn listeners_with(&self, jail: &Jail, attribute: Attribute, value: &[u8]) -> io::Result<bool> {
        let mut listeners = unix_diag::list(jail, unix_diag::LISTENING, attribute)?;
        listeners.retain(|(_, theirs)| theirs == value);
        Ok(!listeners.is_empty() && listeners.iter().all(|(inode, _)| self.0.contains(inode)))
    }
}

/// The inodes of the sockets that listen on `port`. `net` is a network's directory in `/proc`.
pub(crate) fn tcp_listeners(net: &str, port: u16) -> Vec<u64> {
    let suffix = format!(":{port:04X}");
    let mut inodes = Vec::new();
    for table in ["tcp", "tcp6"] {
        let Ok(table) = File::open(format!("{net}/{table}")) else { continue };
        for row in BufReader::new(table).lines().skip(1).map_while(Result::ok) {
            let fields: Vec<&str> = row.split_whitespace().collect();
            // Listeners, whose state is 0A, are listed first.
            let [_, local, _, "0A", _, _, _, _, _, inode, ..] = fields[..] else { break };
            if local.ends_with(&suffix) {
                inodes.push(inode.parse().unwrap_or(0));
            }
        }
    }
    inodes
}

/// The inode and device of `file` as `unix_diag` gives them. That device is the filesystem's, which
/// on btrfs is not what stat says.
fn diag_identity(caller: &Caller, file: &OwnedFd) -> Option<Vec<u8>> {
    let wanted = StatxFlags::INO | StatxFlags::MNT_ID;
    let stat = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, wanted).ok()?;
    let mounts = procfs::read(caller.call.thread, "mountinfo").ok()??;
    let mount_id = format!("{} ", stat.stx_mnt_id);
    let row = mounts.lines().find_map(|row| row.strip_prefix(&mount_id))?;
    let (major, minor) = row.split(' ').nth(1)?.split_once(':')?;
    let device = major.parse::<u32>().ok()? << 20 | minor.parse::<u32>().ok()?;
    Some([(stat.stx_ino as u32).to_ne_bytes(), device.to_ne_bytes()].concat())
}

fn socket_device() -> Option<u64> {
    static DEVICE: OnceLock<Option<u64>> = OnceLock::new();
    *DEVICE.get_or_init(|| {
        let socket = UnixDatagram::unbound().ok()?;
        Some(rustix::fs::fstat(socket).ok()?.st_dev)
    })
}
