//! All that decides how a process is confined. Two equal specs give the same walls.

mod c_path;
mod root;
mod rule;

pub use c_path::{CPath, c_path};
pub use root::{Mode, NEW_ROOT, Source, Step};
pub use rule::{Action, Rule, Test};

use rustix::process::Resource;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

pub const HOSTNAME: &str = "stockade";

/// Whatever it says, a sandbox has no capabilities, has `no_new_privs`, and ends with its supervisor.
#[derive(Debug, Clone, PartialEq)]
pub struct Spec {
    /// New user, PID, mount, IPC, UTS and cgroup namespaces. Absent where the host refuses them.
    pub namespaces: Option<Namespaces>,
    pub landlock: Option<Landlock>,
    pub seccomp: Seccomp,
    /// The soft and hard limits of each command.
    pub rlimits: Vec<(Resource, u64)>,
    pub cgroup: Option<Cgroup>,
    /// A directory to make on the host, and to remove with all in it when the sandbox ends.
    pub scratch_directory: Option<PathBuf>,
    /// Open a private pseudo-terminal.
    pub has_terminal: bool,
    /// The supervisor will sample memory, so turn huge pages off and show it System V segments.
    pub measures_memory: bool,
    /// The sandbox ends with its first command. Otherwise it takes many.
    pub is_for_one_command: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Namespaces {
    /// How to build the root on an empty tmpfs. Nothing else of the host's is left after `pivot_root`.
    pub root: Vec<Step<'static>>,
    /// The `size` and `nr_inodes` of that tmpfs. Zero means no limit.
    pub tmpfs_bytes: u64,
    pub tmpfs_inodes: u64,
    pub network: Network,
    /// How many process ids the sandbox has. Only for Linux 6.14 and later: before that, `pid_max`
    /// is the whole machine's.
    pub process_ids: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Network {
    Host,
    /// A network namespace that has only a loopback interface.
    Private,
    /// The same, with an address besides 127.0.0.1: without one, getaddrinfo gives no IPv4 answers.
    PrivateWithAddress,
}

/// A cgroup to make for the sandbox, and to remove when it ends.
#[derive(Debug, Clone, PartialEq)]
pub struct Cgroup {
    pub parent: PathBuf,
    pub memory_bytes: Option<u64>,
    pub tasks: Option<u64>,
}

/// A ruleset that handles every filesystem right of its ABI, so what no rule allows is refused.
#[derive(Debug, Clone, PartialEq)]
pub struct Landlock {
    pub abi: u8,
    /// Refuse to connect to a unix socket's path without [`Rights::CONNECT`].
    pub handles_unix_paths: bool,
    /// Refuse to reach abstract sockets, or to signal processes, outside the sandbox.
    pub scopes_abstract_sockets: bool,
    pub scopes_signals: bool,
    /// The rules besides those that come with a [`Step::Mount`].
    pub rules: Vec<PathRule<'static>>,
}

bitflags::bitflags! {
    /// What Landlock allows at and below a path.
    #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Rights: u8 {
        const LIST = 1;
        const READ = 1 << 1;
        const EXECUTE = 1 << 2;
        const WRITE = 1 << 3;
        const IOCTL = 1 << 4;
        const CONNECT = 1 << 5;
    }
}

/// One Landlock rule. It is left out if its path has gone, or has a link in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathRule<'a> {
    #[serde(borrow)]
    pub path: CPath<'a>,
    pub rights: Rights,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Seccomp {
    /// Allow every call that no rule catches, rather than only those on the allow-list.
    pub waives_allow_list: bool,
    /// The numbers of calls to add to the allow-list, with any arguments.
    pub allow: Vec<u32>,
    /// The numbers of calls that fail with `EPERM`, unless the allow-list is waived.
    pub deny: Vec<u32>,
    /// These hold whatever is allowed.
    pub rules: Vec<Rule>,
    /// Send refused calls to the supervisor too. It must then refuse them itself.
    pub notifies_refusals: bool,
    /// Only a fatal signal interrupts a call that the supervisor has received. It needs Linux 5.19.
    pub waits_killably: bool,
}

impl Spec {
    pub fn has_own_network(&self) -> bool {
        self.namespaces.as_ref().is_some_and(|it| it.network != Network::Host)
    }
}

impl PathRule<'_> {
    pub fn new(path: impl AsRef<Path>, rights: Rights) -> Self {
        Self { path: c_path(path), rights }
    }
}
