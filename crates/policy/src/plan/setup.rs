//! What planning a sandbox takes and gives on every system.

use crate::error::{Error, ErrorKind};
use crate::policy::Policy;
use crate::profile::{Guarantee, Limit};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

/// A Linux sandbox's proxy. Nothing listens here: the supervisor diverts each connection to it.
pub const PROXY_PORT: u16 = 3128;

/// The trust file that has every certificate.
pub const BUNDLE: &str = "bundle.pem";

/// What a sandbox needs beyond its policy.
#[derive(Debug, Clone, Default, PartialEq)]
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
    pub overlays: BTreeMap<PathBuf, Overlay>,
    /// Files of the host that the run sees with other contents, if its home has the usual path.
    pub replaced_files: Vec<(PathBuf, Vec<u8>)>,
    /// The name of the command's program, if that is a pinned script.
    pub pinned_script: Option<OsString>,
    /// The device and inode of each standard stream that is a host file which the run may not change.
    pub guarded_streams: Vec<(u64, u64)>,
    /// The command is given a terminal.
    pub has_terminal: bool,
    /// The name and contents of each file by which the run trusts its inspector.
    pub trust_files: Vec<(&'static str, Vec<u8>)>,
    /// The path of the system's certificates, where the run then finds the one called [`BUNDLE`].
    pub system_bundle: Option<PathBuf>,
}

/// The copy-on-write layer over one writable grant.
#[derive(Debug, Clone, PartialEq)]
pub struct Overlay {
    /// Holds `upper` and `work`. Absent for a layer that is thrown away.
    pub directory: Option<PathBuf>,
    /// The permissions of the directory under it.
    pub mode: u32,
}

/// What holds a limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Enforcer {
    /// Counted exactly by stockade.
    Supervisor,
    /// Measured by stockade at intervals, so it can be overshot for a moment.
    Sampling,
    /// A cgroup of the run's own.
    Cgroup,
    /// A resource limit of each process.
    Rlimit,
    /// The number of ids in the run's PID namespace.
    PidMax,
    /// The size of the filesystem that holds scratch.
    Tmpfs,
}

impl Enforcer {
    /// It as a phrase, such as "a cgroup".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Supervisor => "the supervisor",
            Self::Sampling => "sampling",
            Self::Cgroup => "a cgroup",
            Self::Rlimit => "an rlimit",
            Self::PidMax => "pid_max",
            Self::Tmpfs => "the size of a tmpfs",
        }
    }

    /// What holds `limit` where the kernel offers nothing better.
    #[doc(hidden)]
    pub fn portable(limit: Limit) -> Self {
        match limit {
            Limit::Timeout | Limit::Output | Limit::Connections | Limit::Requests => {
                Self::Supervisor
            }
            Limit::FileSize | Limit::OpenFiles => Self::Rlimit,
            Limit::Memory | Limit::Processes | Limit::ScratchSize | Limit::Cpu => Self::Sampling,
        }
    }
}

/// The refusal for a guarantee that this host cannot keep.
pub fn cannot_keep(guarantee: Guarantee, cause: impl Display, fix: impl Display) -> Error {
    ErrorKind::Unsupported
        .because(format!("this host cannot keep the `{guarantee}` guarantee: {cause}."))
        .with_fix(format!("{fix}. To run anyway, pass --without {guarantee}"))
        .about(guarantee.name())
}

/// The command's resource limits. None is above the caller's own.
pub fn rlimits(policy: &Policy, core: u64, processes: Option<u64>) -> Vec<(Resource, u64)> {
    let wanted = [
        (Resource::Core, Some(core)),
        (Resource::Nproc, processes),
        (Resource::Fsize, policy.limit(Limit::FileSize)),
        (Resource::Nofile, policy.limit(Limit::OpenFiles)),
        // A backstop for each process; sampling holds the sum.
        (Resource::Cpu, policy.limit(Limit::Cpu).map(|millis| millis / 1000 + 2)),
    ];
    let mut rlimits = Vec::new();
    for (resource, limit) in wanted {
        if let Some(limit) = limit {
            rlimits.push((resource, limit.min(getrlimit(resource).maximum.unwrap_or(u64::MAX))));
        }
    }
    rlimits
}
