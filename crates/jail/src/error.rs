//! Why a sandbox could not be built. This is a fixed-size record, since init cannot format text.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// What was being done.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Namespaces,
    Process,
    Identity,
    Network,
    Root,
    /// The step of the root that has this index.
    Mount(usize),
    Terminal,
    Landlock,
    /// The Landlock rule that has this index.
    LandlockRule(usize),
    Privileges,
    Seccomp,
    Scratch,
    Cgroup,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Failure {
    pub phase: Phase,
    pub errno: i32,
}

pub(crate) trait During<T> {
    fn during(self, phase: Phase) -> Result<T, Failure>;
}

impl<T> During<T> for Result<T, Errno> {
    fn during(self, phase: Phase) -> Result<T, Failure> {
        self.map_err(|errno| Failure { phase, errno: errno.raw_os_error() })
    }
}
