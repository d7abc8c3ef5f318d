//! From a policy to what the kernel will be told. Nothing here changes the host.

#[cfg(target_os = "linux")]
pub mod bpf;
#[cfg(target_os = "linux")]
mod c_path;
#[cfg(target_os = "linux")]
pub mod filter;
mod job;
#[cfg(target_os = "linux")]
pub mod linux;
#[cfg(target_os = "linux")]
pub mod rights;
#[cfg(target_os = "linux")]
pub mod root;
pub mod seatbelt;
#[cfg(all(test, target_os = "linux"))]
mod snapshots;
#[cfg(target_os = "linux")]
pub mod step;
#[cfg(target_os = "linux")]
pub mod syscalls;
#[cfg(target_os = "linux")]
pub mod traps;

#[cfg(target_os = "linux")]
pub use c_path::{CPath, c_path};
pub use job::{Job, Stream};

use crate::error::{Error, ErrorKind};
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};
use rustix::process::{Resource, Rlimit, getrlimit};
use rustix::termios::{Termios, Winsize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::net::Ipv4Addr;
use std::path::PathBuf;

/// Where a sandbox finds its name server and its proxy.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(127, 77, 0, 1);
/// A Linux sandbox's proxy. Nothing listens here: the supervisor diverts each connection to it.
pub const PROXY_PORT: u16 = 3128;

/// What a sandbox needs beyond its policy.
#[derive(Debug, Clone, Default)]
pub struct Setup {
    /// It is given many commands. Otherwise it ends when its one command does.
    pub is_for_session: bool,
    /// Watch for refused files and system calls.
    pub explain: bool,
    /// The command's arguments. A refused file that they name was not merely probed for.
    pub arguments: Vec<OsString>,
    /// Someone can be asked about hosts that the policy does not list.
    pub can_approve: bool,
    /// The copy-on-write layer over each writable grant.
    pub layers: BTreeMap<PathBuf, Layer>,
    /// Files of the host that the run sees with other contents.
    pub replaced_files: Vec<(PathBuf, Vec<u8>)>,
    /// The name of the command's program, if that is a pinned script.
    pub pinned_script: Option<OsString>,
    /// The device and inode of each standard stream that is a host file which the run may not change.
    pub guarded_streams: Vec<(u64, u64)>,
    /// The modes and size of the private terminal, if there is to be one.
    pub terminal: Option<(Termios, Winsize)>,
}

#[derive(Debug, Clone)]
pub struct Layer {
    /// Holds `upper` and `work`. Absent for a layer that is thrown away.
    pub directory: Option<PathBuf>,
    /// The permissions of the directory under it.
    pub mode: u32,
}

/// The refusal for a guarantee that this host cannot keep.
pub fn cannot_keep(guarantee: Guarantee, cause: impl Display, cure: impl Display) -> Error {
    ErrorKind::Unsupported.because(format!(
        "this host cannot keep the `{guarantee}` guarantee: {cause}.\n\
         To cure it, {cure}. To run anyway, pass --without {guarantee}"
    ))
}

/// The command's resource limits. None is above the caller's own.
pub fn rlimits(policy: &Policy, core: u64, processes: Option<u64>) -> Vec<(Resource, Rlimit)> {
    [
        (Resource::Core, Some(core)),
        (Resource::Nproc, processes),
        (Resource::Fsize, policy.limit(Limit::FileSize)),
        (Resource::Nofile, policy.limit(Limit::OpenFiles)),
        // A backstop for each process; sampling holds the sum.
        (Resource::Cpu, policy.limit(Limit::Cpu).map(|millis| millis / 1000 + 2)),
    ]
    .into_iter()
    .filter_map(|(resource, wanted)| {
        let limit = Some(wanted?.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        Some((resource, Rlimit { current: limit, maximum: limit }))
    })
    .collect()
}
