//! Telling the sandbox's own listening sockets from the host's.

use super::caller::Caller;
use rustix::fs::{AtFlags, StatxFlags};
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::OwnedFd;
use stockade_jail::Jail;
use stockade_jail::procfs;
use stockade_jail::unix_diag::{self, Attribute};

const MAX_REMEMBERED: usize = 1 << 18;

/// The inode numbers of the sockets that the sandbox has bound or listened on.
#[derive(Default)]
pub struct OwnSockets(HashSet<u64>);

impl OwnSockets {
    pub fn remember(&mut self, caller: &Caller, fd: i32) {
        let stat = rustix::fs::stat(caller.proc(format_args!("fd/{fd}")))
            .or_else(|_| rustix::fs::fstat(caller.get_fd(fd)?));
        // A file's inode number could be made to equal that of a socket of the host's.
        let socket = stat.ok().filter(|stat| Some(stat.st_dev) == socket_device());
        if self.0.len() < MAX_REMEMBERED {
            self.0.extend(socket.map(|stat| stat.st_ino));
        }
    }

    /// Whether only the sandbox listens on TCP `port`, or nothing if nobody does.
    pub fn owns_port(&self, port: u16) -> Option<bool> {
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
            .into_iter()
            .filter_map(|table| File::open(table).ok());
        let rows = tables.flat_map(|table| {
            let rows = BufReader::new(table).lines().skip(1).map_while(Result::ok);
            // Listeners are listed first.
            rows.map(|row| row.split_whitespace().map(String::from).collect::<Vec<_>>())
                .take_while(|row| row.len() > 9 && row[3] == "0A")
        });
        let suffix = format!(":{port:04X}");
        let listeners = rows.filter(|row| row[1].ends_with(&suffix));
        listeners
            .map(|row| row[9].parse().is_ok_and(|inode| self.0.contains(&inode)))
            .reduce(|a, b| a && b)
    }

    /// Whether the sandbox listens on the abstract `name`, which starts with its NUL.
    pub fn owns_name(&self, jail: &Jail, name: &[u8]) -> bool {
        self.listeners_with(jail, Attribute::Name, name).is_ok_and(|owned| owned)
    }

    /// Whether the sandbox listens on the socket file `file`.
    pub fn owns_file(&self, jail: &Jail, caller: &Caller, file: &OwnedFd) -> bool {
        // The kernel names the file by its filesystem's device, which on btrfs is not what stat says.
        let identity = || {
            let stat = rustix::fs::statx(
                file,
                "",
                AtFlags::EMPTY_PATH,
                StatxFlags::INO | StatxFlags::MNT_ID,
            )
            .ok()?;
            let mounts = procfs::read(caller.call.thread, "mountinfo").ok()??;
            let row = mounts
                .lines()
                .find_map(|row| row.strip_prefix(&format!("{} ", stat.stx_mnt_id)))?;
            let (major, minor) = row.split(' ').nth(1)?.split_once(':')?;
            let device = major.parse::<u32>().ok()? << 20 | minor.parse::<u32>().ok()?;
            Some([(stat.stx_ino as u32).to_ne_bytes(), device.to_ne_bytes()].concat())
        };
        identity().is_some_and(|identity| {
            self.listeners_with(jail, Attribute::File, &identity).is_ok_and(|owned| owned)
        })
    }

    /// Whether some unix listener has this attribute, and all that have it are the sandbox's.
    fn listeners_with(&self, jail: &Jail, attribute: Attribute, value: &[u8]) -> io::Result<bool> {
        let mut listeners = unix_diag::list(jail, unix_diag::LISTENING, attribute)?;
        listeners.retain(|(_, theirs)| theirs == value);
        Ok(!listeners.is_empty() && listeners.iter().all(|(inode, _)| self.0.contains(inode)))
    }
}

fn socket_device() -> Option<u64> {
    static DEVICE: std::sync::OnceLock<Option<u64>> = std::sync::OnceLock::new();
    *DEVICE.get_or_init(|| {
        Some(rustix::fs::fstat(std::os::unix::net::UnixDatagram::unbound().ok()?).ok()?.st_dev)
    })
}
