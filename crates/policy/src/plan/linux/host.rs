//! What a Linux host offers.

use rustix::process::{getegid, geteuid, getgroups, getuid};

pub(crate) const ENABLE_NAMESPACES: &str = "allow user namespaces (`stockade doctor` says how)";
pub const ENABLE_LANDLOCK: &str =
    "use Linux 5.19 or later with landlock in the lsm= boot parameter";
pub const GET_A_LISTENER: &str = "run stockade outside any sandbox that holds the only one; \
    on WSL2, set networkingMode=nat in .wslconfig; gVisor has none at all";

/// What a group that a namespace cannot name looks like in it.
pub const OVERFLOW_GID: u32 = 65534;

/// The Landlock ABI that first had each feature.
pub const ABI_TRUNCATE: u8 = 3;
pub(crate) const ABI_SCOPES: u8 = 6;
pub(crate) const ABI_UNIX_PATHS: u8 = 9;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Host {
    /// Why namespaces cannot be used, once that has been found out.
    pub no_namespaces: Option<String>,
    /// Zero for none, and for ABI 1, which would forbid every rename across directories.
    pub landlock: u8,
    /// The kernel has no seccomp listeners, or another program holds the one that a process can have.
    pub no_listener: bool,
    /// The kernel has refused to hold back signals from a call that the supervisor has received.
    pub no_killable_wait: bool,
    /// The kernel has refused so low a `pid_max`. It wants eight ids for each processor.
    pub no_pid_max: bool,
    /// A cgroup has been tried, and could not be made.
    pub no_cgroup: bool,
    /// A copy of `/etc` has been tried, and could not be made or mounted.
    pub no_etc_copy: bool,
    /// It has groups that its own namespace cannot name.
    pub has_other_groups: bool,
    pub release: (u32, u32),
    pub is_root: bool,
}

impl Host {
    /// This host, as far as can be told without trying.
    pub fn current() -> Self {
        let name = rustix::system::uname();
        let release = name.release().to_string_lossy();
        let mut numbers =
            release.split(|c: char| !c.is_ascii_digit()).map(|it| it.parse().unwrap_or(0));
        let abi = stockade_jail::sys::landlock_abi();
        Self {
            landlock: if abi > 1 { abi } else { 0 },
            release: (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)),
            is_root: getuid().is_root() || geteuid().is_root(),
            has_other_groups: getegid().as_raw() != OVERFLOW_GID
                && getgroups().is_ok_and(|all| all.iter().any(|it| *it != getegid())),
            ..Self::default()
        }
    }

    pub fn has_namespaces(&self) -> bool {
        self.no_namespaces.is_none()
    }
}
