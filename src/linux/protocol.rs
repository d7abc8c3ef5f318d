//! What the supervisor and a sandbox's init say to each other.

use crate::sys::wire::Reach;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// A command's program, directory, arguments and environment together. The kernel takes 6 MiB.
pub const MAX_BODY: usize = 8 << 20;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Order {
    /// Comes with the events socket and the three streams, and is followed by its body.
    Spawn(Spawn),
    Signal {
        id: u64,
        signal: i32,
        reach: Reach,
    },
    /// Give the terminal to the command, or take it back, and continue the command.
    Resume {
        id: u64,
        has_terminal: bool,
    },
    /// Make a socket in the sandbox's network, and send it on the socket that comes with this.
    Socket {
        family: u16,
        kind: u32,
        protocol: u32,
    },
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Spawn {
    pub id: u64,
    /// Strings that end in NUL: the program, the path to execute (empty for "by descriptor"), the
    /// working directory, the arguments, the environment.
    pub body_length: usize,
    pub argument_count: usize,
    /// The device, inode and ctime that the program must have.
    pub identity: Option<(u64, u64, i64)>,
    /// The program's descriptor stays open for its interpreter.
    pub keeps_descriptor: bool,
    /// Of the streams that come with no descriptor, which are the terminal rather than null.
    pub on_terminal: [bool; 3],
    pub has_terminal: bool,
    pub is_last: bool,
}

/// The steps of building a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Namespaces,
    Process,
    Identity,
    Network,
    Root,
    /// The root's step with this index.
    Mount(usize),
    Terminal,
    Landlock,
    /// The Landlock grant with this index.
    Grant(usize),
    Privileges,
    Seccomp,
    Scratch,
    Cgroup,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Failure {
    pub stage: Stage,
    pub errno: i32,
}

/// Init's first message. Success comes with the descriptors of [`Handles`], in their order.
pub type Ready = Result<(), Failure>;

/// What the supervisor holds of a sandbox's inside.
#[derive(Debug, Default)]
pub struct Handles {
    pub listener: Option<std::os::fd::OwnedFd>,
    pub resolver: Option<std::os::fd::OwnedFd>,
    pub terminal: Option<std::os::fd::OwnedFd>,
    pub scratch: Option<std::os::fd::OwnedFd>,
    /// `/proc/sysvipc/shm`, which shows the namespace of whoever opened it.
    pub shared_memory: Option<std::os::fd::OwnedFd>,
}

pub trait At<T> {
    fn at(self, stage: Stage) -> Result<T, Failure>;
}

impl<T> At<T> for Result<T, Errno> {
    fn at(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|errno| Failure { stage, errno: errno.raw_os_error() })
    }
}
