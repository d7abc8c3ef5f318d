//! What the supervisor and a sandbox's init say to each other.

use crate::plan::CPath;
use crate::sys::wire::{Descriptors, Reach};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use std::os::fd::OwnedFd;

/// A command's program, directory, arguments and environment together. The kernel takes 6 MiB.
pub const MAX_BODY: usize = 8 << 20;

/// All that init needs in order to raise the walls. The first message gives its length, and comes
/// with the Landlock ruleset and the supervisor's `stat` file.
#[derive(Debug, Serialize, Deserialize)]
pub struct Walls<'a> {
    /// The [`Step`](crate::plan::step::Step)s of the root, as a [`list`].
    pub steps: &'a [u8],
    /// The size and the number of files of the tmpfs, as its options spell them.
    #[serde(borrow)]
    pub capacity: [CPath<'a>; 2],
    pub pid_max: Option<&'a str>,
    pub has_gateway: bool,
    pub has_terminal: bool,
    pub measures_memory: bool,
    pub landlock: Option<super::landlock::Handled>,
    /// The [`Grant`](crate::plan::rights::Grant)s, as a [`list`].
    pub grants: &'a [u8],
    pub filter: &'a [u8],
    /// Present if the filter traps calls: whether only a fatal signal may interrupt one.
    pub traps_killably: Option<bool>,
    pub command_filter: Option<&'a [u8]>,
    /// The number of each resource and its limit, as a [`list`].
    pub rlimits: &'a [u8],
    pub is_for_one_command: bool,
}

/// Encodes `items` for [`items`] to read one at a time, with no allocation.
pub fn list(items: impl IntoIterator<Item = impl Serialize>) -> Vec<u8> {
    let append = |bytes, item| postcard::to_extend(&item, bytes).expect("a vector has room");
    items.into_iter().fold(Vec::new(), append)
}

pub fn items<'a, T: Deserialize<'a>>(mut list: &'a [u8]) -> impl Iterator<Item = Result<T, Errno>> {
    std::iter::from_fn(move || {
        let item =
            (!list.is_empty()).then(|| postcard::take_from_bytes(std::mem::take(&mut list)))?;
        Some(item.map_err(|_| Errno::PROTO).map(|(item, rest)| {
            list = rest;
            item
        }))
    })
}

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
    pub listener: Option<OwnedFd>,
    pub resolver: Option<OwnedFd>,
    pub terminal: Option<OwnedFd>,
    pub scratch: Option<OwnedFd>,
    /// `/proc/sysvipc/shm`, which shows the namespace of whoever opened it.
    pub shared_memory: Option<OwnedFd>,
    /// Init's own `stat` and `children` in the host's `/proc`, which may hide them from others.
    pub stat: Option<OwnedFd>,
    pub children: Option<OwnedFd>,
}

impl Handles {
    pub fn into_descriptors(self) -> Descriptors {
        let Self { listener, resolver, terminal, scratch, shared_memory, stat, children } = self;
        [listener, resolver, terminal, scratch, shared_memory, stat, children]
    }

    pub fn from_descriptors(descriptors: Descriptors) -> Self {
        let [listener, resolver, terminal, scratch, shared_memory, stat, children] = descriptors;
        Self { listener, resolver, terminal, scratch, shared_memory, stat, children }
    }
}

pub trait At<T> {
    fn at(self, stage: Stage) -> Result<T, Failure>;
}

impl<T> At<T> for Result<T, Errno> {
    fn at(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|errno| Failure { stage, errno: errno.raw_os_error() })
    }
}
